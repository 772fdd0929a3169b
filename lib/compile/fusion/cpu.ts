// Fusion on the CPU, where a run of pointwise ops is interpreted a block at a time, so that only its
// results leave the cache. It computes with the functions that eager mode does, and keeps its bits.
import { viewsOf } from '../../backend/kernels/launch';
import { fitsInt32 } from '../../core/dtype';
import { countOf } from '../../core/shape';
import { isFallible, viewsBy, type Expression } from '../../ir/expr';
import { isElementwise } from '../../ir/launch';
import { memberOf, type Member } from '../../ir/member';
import { programOf } from '../../ir/program';
import { soleLaunch, taskOf, type StorageTest, type Task } from '../passes/task';
import { compose } from './compose';
import { schedule, wantedOutside } from './schedule';

/** Smaller tensors stay in the cache between ops anyway. */
const LEAST_ELEMENTS = 1 << 16;
/** Shorter rows cost more to find than to compute. */
const LEAST_COLUMNS = 128;

function pointwiseMember(task: Task): Member | undefined {
  const isPointwise = soleLaunch(task, 'Pointwise') ?? task.launches.some(isElementwise);
  const isLarge = isPointwise && countOf(viewsOf(task.launches)[0].shape) >= LEAST_ELEMENTS;
  return isLarge ? memberOf(task.launches) : undefined;
}

/** An op's own kernel is quicker on a transposed tensor, and reports a fault before a later op writes. */
function suitsInterpreter({ shape, tensors, steps }: Expression): boolean {
  return (
    shape.every(fitsInt32) &&
    shape[shape.length - 1] >= LEAST_COLUMNS &&
    tensors.every(({ strides }) => strides[strides.length - 1] <= 1) &&
    !steps.some(isFallible)
  );
}

/** `isLocal` says which storages nothing but these tasks looks at. */
export function fusedOnCpu(given: readonly Task[], isLocal: StorageTest): Task[] {
  const units = schedule(given, pointwiseMember);
  const isWanted = wantedOutside(units, isLocal);
  return units.flatMap(({ tasks, group }) => {
    if (!group || tasks.length === 1) return tasks;
    const expression = compose(group, isWanted);
    if (!suitsInterpreter(expression)) return tasks;
    const written = viewsBy(expression, 'write').map(({ storage }) => storage);
    return [taskOf(group.name, 'cpu', [programOf(expression)], written)];
  });
}
