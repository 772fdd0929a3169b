// The errors for a graph that does not fit, which say what holds its memory and which budget would do.
import { FlashtraceError } from '../backend/errors';
import type { Storage } from '../backend/storage';
import type { Work } from './candidates';
import { peakOf } from './packing';
import { usesByStorage } from './uses';

type Tasks = readonly (Work & { readonly name: string })[];
type StorageTest = (storage: Storage) => boolean;

const MOST_NAMED = 4;

function formatBytes(bytes: number): string {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${Number((bytes / 1024 ** power).toPrecision(4))} ${['bytes', 'KiB', 'MiB', 'GiB', 'TiB'][power]}`;
}

/** The kernels whose results take the most memory at the peak, such as `3 GiB from linear`. */
function describePeak(tasks: Tasks, isTemporary: StorageTest): string {
  const lives = [...usesByStorage(tasks)]
    .filter(([storage]) => isTemporary(storage))
    .map(([{ bytes }, places]) => ({ bytes, first: places[0], last: places[places.length - 1] }));
  const peak = peakOf(lives);
  const held = new Map<string, number>();
  for (const { bytes, first, last } of lives) {
    const { name } = tasks[first];
    if (first <= peak && peak <= last) held.set(name, (held.get(name) ?? 0) + bytes);
  }
  const largest = [...held].sort((a, b) => b[1] - a[1]).slice(0, MOST_NAMED);
  return largest.map(([name, bytes]) => `${formatBytes(bytes)} from ${name}`).join(', ');
}

/** `tasks` are the schedule that takes the `least` bytes. */
export function budgetTooSmall(
  budget: number,
  least: number,
  tasks: Tasks,
  isTemporary: StorageTest,
): FlashtraceError {
  return new FlashtraceError(
    'OUT_OF_MEMORY',
    `compile: memoryBudget must be at least ${least} (${formatBytes(least)}) for this graph, but got ${budget}. With that much, its temporaries at their peak include ${describePeak(tasks, isTemporary)}`,
  );
}

/** Adds to the `error` of an allocation, which was made with `free` bytes left. */
export function withAdvice(
  error: FlashtraceError,
  { least, free }: { least: number; free: number },
  tasks: Tasks,
  isTemporary: StorageTest,
): FlashtraceError {
  const remedy =
    least <= free
      ? `A memoryBudget from ${least} to about ${free} would fit`
      : `No memoryBudget would fit, since the least is ${formatBytes(least)}`;
  return new FlashtraceError(
    error.code,
    `${error.message}. With nothing computed twice, this graph's temporaries at their peak include ${describePeak(tasks, isTemporary)}. ${remedy}`,
  );
}
