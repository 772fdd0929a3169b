import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';

describe("the README's example", () => {
  it('runs, and its loss falls', () => {
    const root = new URL('../..', import.meta.url);
    const [, input] = /```js\n(.*?)```/s.exec(readFileSync(new URL('README.md', root), 'utf8'));
    const printed = execFileSync(process.execPath, ['--input-type=module'], {
      cwd: root,
      input,
      encoding: 'utf8',
    });
    const losses = printed.trim().split('\n').map(Number);
    assert.equal(losses.length, 20);
    assert.ok(losses[19] < 0.8 * losses[0], printed);
  });
});
