// From a graph's nodes to the tasks that run, in segments that are each one call into an addon.
import { backendOf } from '../../backend/device';
import { exactness } from '../../core/mode';
import { fusedOnCpu } from '../fusion/cpu';
import { fused } from '../fusion/fuse';
import type { GraphNode } from '../graph/node';
import { withOverlap } from './overlap';
import { lower, usesByStorage, type StorageTest, type Task } from './task';
import type { Temporaries } from './temporaries';

/** A TypeScript kernel is a segment of its own. */
function segmentsOf(tasks: readonly Task[]): Task[][] {
  const segments: Task[][] = [];
  tasks.forEach((task, i) => {
    const previous = tasks[i - 1] as Task | undefined;
    if (!task.typeScriptNode && !previous?.typeScriptNode && previous?.device === task.device)
      segments[segments.length - 1].push(task);
    else segments.push([task]);
  });
  return segments;
}

export function optimise(
  nodes: readonly GraphNode[],
  temporaries: Temporaries,
  specialised: boolean,
): (readonly Task[])[] {
  const segments = segmentsOf(withOverlap(nodes).flatMap(lower));
  // Generated code sums in another order, and another compiler's may round otherwise.
  if (exactness() > 0) return segments;

  const users = usesByStorage(
    segments.map((segment) => ({ uses: segment.flatMap(({ uses }) => uses) })),
  );
  const isLocal: StorageTest = (storage) => temporaries.has(storage) && !users.get(storage)?.[1];
  return segments.map((segment) => {
    const [{ typeScriptNode, device }] = segment;
    if (typeScriptNode) return segment;
    if (backendOf(device) === 'cpu') return fusedOnCpu(segment, isLocal);
    return fused(segment, temporaries, isLocal, specialised);
  });
}
