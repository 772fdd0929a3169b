import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { ROOT, runNode } from './process.mjs';

export const samplesIn = (page) =>
  Array.from(
    readFileSync(join(ROOT, 'docs', page), 'utf8').matchAll(/```js\n(.*?)```/gs),
    ([, code]) => code,
  );

export function printedBy(program) {
  const { status, stdout, stderr } = runNode(['--input-type=module', '--eval', program]);
  assert.equal(status, 0, stderr);
  return stdout;
}
