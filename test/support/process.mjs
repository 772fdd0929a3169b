import assert from 'node:assert/strict';
import { spawnSync } from 'node:child_process';
import { fileURLToPath } from 'node:url';

export const ROOT = fileURLToPath(new URL('../..', import.meta.url));

export function runNode(args, { env, cwd = ROOT } = {}) {
  const options = {
    cwd,
    env: { ...process.env, ...env },
    encoding: 'utf8',
    timeout: 100_000,
    maxBuffer: 1 << 26,
  };
  return spawnSync(process.execPath, args, options);
}

/**
 * Calls `fn(ft, ...args)` in a new process, which must exit cleanly, and gives its result. Both
 * travel as JSON, and `fn` as source text, so it can use nothing from around it but `require`.
 */
export function inChild(fn, args = [], options = {}) {
  const source = `Promise.resolve((${fn})(require('flashtrace'), ...${JSON.stringify(args)}))
    .then((result) => console.log(JSON.stringify(result ?? null)))`;
  const { status, signal, stdout, stderr } = runNode(['-e', source], options);
  assert.deepEqual({ status, signal }, { status: 0, signal: null }, stderr);
  return JSON.parse(stdout);
}
