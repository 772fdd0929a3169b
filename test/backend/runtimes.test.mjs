import assert from 'node:assert/strict';
import { spawnSync } from 'node:child_process';
import { inChild, ROOT } from '../support/process.mjs';

const LOOP = `const ft = require('flashtrace');
  const x = ft.ones([1 << 20]);
  for (let i = 0; i < 200; i++) x.add(1);
  process.stdout.write(String(ft.memoryStats('cpu').peakBytes))`;

describe('other runtimes', () => {
  it('refuse Deno by name, before any tensor is made', () => {
    const [code, message] = inChild((ft) => {
      Object.defineProperty(process.versions, 'deno', { value: '2.8.0' });
      try {
        return ft.ones([1]).toArray();
      } catch ({ code, message }) {
        return [code, message];
      }
    });
    assert.equal(code, 'NOT_SUPPORTED');
    assert.match(message, /under Deno \(this is 2\.8\.0\)/);
  });

  it("bound a loop's memory under Bun", function () {
    const bun = process.env.FLASHTRACE_BUN;
    if (!bun) this.skip();
    const { status, stdout, stderr } = spawnSync(bun, ['-e', LOOP], {
      cwd: ROOT,
      encoding: 'utf8',
    });
    assert.equal(status, 0, stderr);
    assert.ok(Number(stdout) < 256 << 20, stdout);
  });
});
