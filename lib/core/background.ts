import { translated } from '../backend/addon';
import { runtimeOf } from '../backend/device';
import { callSync } from './mode';

let isHolding = false;

/**
 * Calls `fn`, which must be synchronous, and runs its CPU kernels on another thread, so that a server
 * can answer meanwhile. It resolves to the result of `fn` once they have ended, and rejects if one
 * fails. A GPU's kernels never hold the event loop, and are queued as always.
 *
 * The tensors that `fn` uses keep their memory until then, though a temporary that it frees leaves
 * its memory to a later one of the same size. Reading a value in `fn` runs the kernels so far at once.
 * Any other op on the CPU waits for these, and holds the event loop while it does.
 */
export async function inBackground<T>(fn: () => T): Promise<T> {
  if (isHolding) return callSync('inBackground', fn);
  const { addon, ordinal } = runtimeOf('cpu');
  addon.holdWork();
  isHolding = true;
  try {
    return callSync('inBackground', fn);
  } finally {
    isHolding = false;
    await addon.startHeldWork(ordinal)?.catch((error: unknown) => {
      throw translated(error);
    });
  }
}
