// Lets Adam write the 16-bit copy of each weight that the next step would otherwise cast.
import type { Launch } from '../../backend/kernels/launch';
import type { Storage } from '../../backend/storage';
import { BYTES, viewOf, type View } from '../../backend/view';
import { usesByStorage, writesByStorage } from '../../memory/uses';
import type { CopyPool, KeptCast } from '../run/weight-copies';
import {
  isWhole,
  pointwiseViews,
  redirected,
  soleLaunch,
  taskOf,
  type StorageTest,
  type Task,
} from './task';

/** By the weight's storage: the place and the result of a cast that only Adam's pass makes stale. */
function castsIn(
  tasks: readonly Task[],
  isTemporary: StorageTest,
): Map<Storage, { place: number; out: View }> {
  const uses = usesByStorage(tasks);
  const writers = writesByStorage(tasks);
  const updates = new Map<Storage, number>();
  tasks.forEach((task, place) => {
    const weights = soleLaunch(task, 'Adam')?.tensors.map(({ weight }) => weight) ?? [];
    for (const { storage } of weights.filter((each) => each.dtype === 'float32' && isWhole(each)))
      if (writers.get(storage)?.length === 1) updates.set(storage, place);
  });
  const casts = new Map<Storage, { place: number; out: View }>();
  tasks.forEach((task, place) => {
    const [out, weight] = (task.name === 'cast' && pointwiseViews(task)) || [];
    if (!out || weight?.dtype !== 'float32' || BYTES[out.dtype] !== 2) return;
    const isPlain = isWhole(out) && isWhole(weight) && writers.get(out.storage)?.length === 1;
    const lastUse = uses.get(out.storage)?.at(-1) as number;
    if (isPlain && isTemporary(out.storage) && lastUse < (updates.get(weight.storage) ?? -1))
      casts.set(weight.storage, { place, out });
  });
  return casts;
}

export function withWeightCopies(
  given: readonly Task[],
  isTemporary: StorageTest,
  pool: CopyPool,
): { tasks: readonly Task[]; casts: readonly KeptCast[] } {
  if (!given.some((task) => soleLaunch(task, 'Adam'))) return { tasks: given, casts: [] };
  const [found, deal] = [castsIn(given, isTemporary), pool.dealer()];
  const copies = new Map([...found.values()].map(({ out }) => [out.storage, deal(out)]));
  const swap = (storage: Storage): Storage => copies.get(storage)?.storage ?? storage;
  const tasks = given.map((task): Task | undefined => {
    const adam = soleLaunch(task, 'Adam');
    if (!adam) return task.uses.some((used) => copies.has(used)) ? redirected(task, swap) : task;
    const tensors = adam.tensors.map((each) => {
      const out = found.get(each.weight.storage)?.out;
      return { ...each, copy: out && { ...viewOf(out), storage: swap(out.storage) } };
    });
    const writes = [...task.writes, ...tensors.flatMap(({ copy }) => copy?.storage ?? [])];
    const launch: Launch = { ...adam, tensors };
    return taskOf(task.name, task.device, [launch], writes);
  });
  const casts = [...found].map(([{ slot }, { place, out }]): KeptCast => {
    const { launches } = tasks[place] as Task;
    tasks[place] = undefined;
    return { slot, copy: copies.get(out.storage) as KeptCast['copy'], launches };
  });
  return { tasks: tasks.filter((task) => task !== undefined), casts };
}
