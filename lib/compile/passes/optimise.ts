// From a graph's nodes to the tasks that run.
import { backendOf } from '../../backend/device';
import { exactness } from '../../core/mode';
import { usesByStorage } from '../../memory/uses';
import { fusedOnCpu } from '../fusion/cpu';
import { fused } from '../fusion/fuse';
import type { GraphNode } from '../graph/node';
import { withOverlap } from './overlap';
import { withTableSums } from './table-sums';
import { lower, type StorageTest, type Task } from './task';
import type { Temporaries } from './temporaries';

/** Each segment is one call into an addon, or one TypeScript kernel. */
export function segmentsOf(tasks: readonly Task[]): Task[][] {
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
): Task[] {
  const segments = segmentsOf(withOverlap(nodes).flatMap(lower));
  // Generated code sums in another order, and another compiler's may round otherwise.
  if (exactness() > 0) return segments.flat();

  const users = usesByStorage(
    segments.map((segment) => ({ uses: segment.flatMap(({ uses }) => uses) })),
  );
  const isLocal: StorageTest = (storage) => temporaries.has(storage) && !users.get(storage)?.[1];
  return segments.flatMap((given) => {
    const [{ typeScriptNode, device }] = given;
    if (typeScriptNode) return given;
    const segment = withTableSums(given, isLocal);
    if (backendOf(device) === 'cpu') return fusedOnCpu(segment, isLocal);
    return fused(segment, temporaries, isLocal, specialised);
  });
}
