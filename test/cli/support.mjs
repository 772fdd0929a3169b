import assert from 'node:assert/strict';
import { join } from 'node:path';
import { ROOT, runNode } from '../support/process.mjs';

export const TEXT = 'the quick brown fox\njumps över the 🦊\n'.repeat(40);
export const TINY = '--layers 1 --heads 1 --width 32 --context 16 --batch 8'.split(' ');
export const BRIEF = [...TINY, ...'--device cpu --steps 3 --sample 10'.split(' ')];

export const MAIN = join(ROOT, 'dist/cli/main.js');
const flashtrace = (args, options) => runNode([MAIN, ...args], options);

export function succeeds(args, options) {
  const { status, stdout, stderr } = flashtrace(args, options);
  assert.deepEqual({ status, stderr }, { status: 0, stderr: '' });
  return stdout;
}

export function fails(args, expectedStatus, pattern) {
  const { status, stderr } = flashtrace(args);
  assert.equal(status, expectedStatus, stderr);
  assert.match(stderr, pattern);
  assert.doesNotMatch(stderr, /^\s+at /m);
}
