// From a graph's nodes to the tasks that run, in stretches that are each one call into an addon.
import { backendOf } from '../../backend/device';
import { mode } from '../../core/mode';
import { fused } from '../fusion/fuse';
import type { GraphNode } from '../graph/node';
import type { Temporaries } from './temporaries';
import { lower, usesByStorage, type StorageTest, type Task } from './task';

/** A TypeScript kernel is a stretch of its own. */
function stretchesOf(tasks: readonly Task[]): Task[][] {
  const stretches: Task[][] = [];
  tasks.forEach((task, i) => {
    const previous = tasks[i - 1] as Task | undefined;
    if (!task.hosted && !previous?.hosted && previous?.device === task.device)
      stretches[stretches.length - 1].push(task);
    else stretches.push([task]);
  });
  return stretches;
}

export function optimise(
  nodes: readonly GraphNode[],
  temporaries: Temporaries,
  specialised: boolean,
): (readonly Task[])[] {
  const stretches = stretchesOf(nodes.flatMap(lower));
  // Generated code sums in another order, and another compiler's may round otherwise.
  if (mode.deterministic) return stretches;

  const users = usesByStorage(
    stretches.map((stretch) => ({ uses: stretch.flatMap(({ uses }) => uses) })),
  );
  const isShared: StorageTest = (storage) => (users.get(storage)?.length ?? 0) > 1;
  const isLocal: StorageTest = (storage) => temporaries.has(storage) && !isShared(storage);
  return stretches.map((stretch) => {
    const [{ hosted, device }] = stretch;
    if (hosted || backendOf(device) === 'cpu') return stretch;
    return fused(stretch, temporaries, isLocal, specialised);
  });
}
