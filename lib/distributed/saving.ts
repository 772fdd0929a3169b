// What saving and loading do differently in a job of several ranks.
import { backendOf } from '../backend/device';
import { FlashtraceError } from '../backend/errors';
import { job } from '../backend/world/world';
import type { RngState } from '../ops/random/generator';
import { exchange } from './exchange';

/** Runs collectives that are a save's own. */
export function asPartOfSave<T>(fn: () => T): T {
  const { saving } = job;
  job.saving = undefined;
  try {
    return fn();
  } finally {
    job.saving = saving;
  }
}

let lastSave: Promise<unknown> = Promise.resolve();

/**
 * Rank 0 calls `write`. Then every rank calls `catchUp`, for the collectives that it has not yet
 * joined, and all learn how the write went. Saves take turns, so that those come in one order.
 */
export function writeOnce(
  where: string,
  write: () => Promise<void>,
  catchUp: () => Promise<void> | void,
): Promise<void> {
  const { world } = job;
  if (!world || world.size === 1) return write();
  const done = lastSave.then(async () => {
    job.saving = where;
    const outcomes = [
      ...(await Promise.allSettled([world.rank === 0 && write()])),
      ...(await Promise.allSettled([Promise.resolve().then(catchUp)])),
    ];
    job.saving = undefined;
    const rejected = outcomes.find((outcome) => outcome.status === 'rejected');
    const [failed] = exchange(Int32Array.of(rejected ? 1 : 0));
    if (rejected) throw rejected.reason;
    if (failed)
      throw new FlashtraceError('DISTRIBUTED', `${where}: rank 0 could not write the file`);
  });
  lastSave = done.catch(() => undefined);
  return done;
}

/** Rank 0's state names its own GPU, and this rank's must go on from the same offset. */
export function forThisRank(state: RngState): RngState {
  const { world } = job;
  if (!world || world.size === 1 || world.device in state.offsets) return state;
  const saved = Object.entries(state.offsets).find(([device]) =>
    device.startsWith(backendOf(world.device)),
  );
  return saved ? { ...state, offsets: { ...state.offsets, [world.device]: saved[1] } } : state;
}
