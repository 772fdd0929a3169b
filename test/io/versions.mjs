// Numbered versions of a file, and savers of them in other processes and threads.
import assert from 'node:assert/strict';
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import * as ft from 'flashtrace';

const NAMES = ['a', 'b', 'c'];

/** Every element is `version`. An index gets a shard for each tensor. */
export function saveVersion({ path, version, size = 4 }) {
  return ft.scope(() => {
    const state = Object.fromEntries(NAMES.map((name) => [name, ft.full([size], version)]));
    if (path.endsWith('.json')) return ft.save(path, state, { maxShardBytes: 1 });
    return path.endsWith('run') ? ft.saveCheckpoint(path, { state }) : ft.save(path, state);
  });
}

/** Fails unless the file is one whole version. */
export function loadVersion(path) {
  return ft.scope(async () => {
    const tensors = Object.values(await ft.load(path));
    const values = new Set(tensors.flatMap((tensor) => [tensor.min().item(), tensor.max().item()]));
    assert.deepEqual([tensors.length, values.size], [NAMES.length, 1], `${[...values]}`);
    return [...values][0];
  });
}

/** `kind` is 'process' or 'thread'. */
export async function startSaver(kind) {
  const file = new URL('saver.mjs', import.meta.url);
  const env = { ...process.env, FLASHTRACE_THREADS: '1' };
  const other = kind === 'thread' ? new Worker(file) : fork(file, { env, execArgv: [] });
  const exited = once(other, 'exit');
  await once(other, 'message');
  const awaiting = (test) =>
    new Promise((resolve) => {
      const listener = (message) =>
        test(message) && (other.off('message', listener), resolve(message));
      other.on('message', listener);
    });
  other.setMaxListeners(0);
  return {
    /** Resolves once the save has been called. `ended` then says whether it returned before a kill. */
    async begin(order) {
      const outcome = Promise.race([awaiting(({ ended }) => ended === order.version), exited]);
      const begun = awaiting((message) => message.begun === order.version);
      other[kind === 'thread' ? 'postMessage' : 'send'](order);
      await begun;
      return {
        ended: outcome.then(({ ended, error }) => (assert.ifError(error), ended !== undefined)),
      };
    },
    async kill() {
      await (kind === 'thread' ? other.terminate() : other.kill('SIGKILL'));
      await exited;
    },
  };
}
