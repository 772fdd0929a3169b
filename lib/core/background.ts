import { setImmediate as nextTurn } from 'node:timers/promises';
import { loadedGpuAddons, translated } from '../backend/addon';
import type { Addon } from '../backend/addon-types';
import { runtimeOf } from '../backend/device';
import { callSync } from './mode';

/** How long a GPU's kernels are queued for, before the event loop gets a turn. */
const TURN_MILLISECONDS = 2;

let isHolding = false;

async function queueByTurns(addon: Addon): Promise<void> {
  const issue = addon.leaveHeldWork();
  if (!issue) return;
  do await nextTurn();
  while (issue(TURN_MILLISECONDS));
}

/**
 * Calls `fn`, which must be synchronous, and keeps its kernels from holding the event loop, so that a
 * server can answer meanwhile. The CPU's run on another thread. A GPU's are queued as always for 2 ms,
 * and the rest for 2 ms in each turn of the loop. It resolves to the result of `fn` once the CPU's have
 * ended and a GPU has all of its own, and rejects if one fails.
 *
 * The tensors that `fn` uses keep their memory until then, though a temporary that it frees leaves
 * its memory to a later one of the same size. Reading a value in `fn` runs the kernels so far at once.
 * Any other op on the device comes after these, and holds the event loop until it can.
 */
export async function inBackground<T>(fn: () => T): Promise<T> {
  if (isHolding) return callSync('inBackground', fn);
  const [{ addon, ordinal }, gpus] = [runtimeOf('cpu'), loadedGpuAddons()];
  addon.holdWork(0);
  for (const gpu of gpus) gpu.holdWork(TURN_MILLISECONDS);
  isHolding = true;
  try {
    return callSync('inBackground', fn);
  } finally {
    isHolding = false;
    const work = [addon.startHeldWork(ordinal), ...gpus.map(queueByTurns)];
    await Promise.all(work.filter((each) => each !== undefined)).catch((error: unknown) => {
      throw translated(error);
    });
  }
}
