// Folds the pointwise op that follows a matrix product or a sum into that kernel, as its epilogue.
import { backendOf } from '../../backend/device';
import type { Launch } from '../../backend/kernels/launch';
import { viewOf, type View } from '../../backend/view';
import { isFloating } from '../../core/dtype';
import { memberOf } from '../../ir/member';
import type { Hopper } from '../../ir/product';
import { usesByStorage } from '../../memory/uses';
import { summingOf } from './product-sums';
import { isWhole, pointwiseViews, soleLaunch, taskOf, type StorageTest, type Task } from './task';

const KERNELS = ['Matmul', 'Float8Matmul', 'GroupedMatmul', 'Reduce'] as const;

/** A launch that writes `out` as `op` would, and with `keeps` its own result as well. */
function withEpilogue(
  launch: Launch<(typeof KERNELS)[number]>,
  op: string,
  out: View,
  keeps: boolean,
): Launch | undefined {
  const result = launch.out;
  const retargeted = { ...launch, out: viewOf(out, result) };
  const widens = op === 'cast' && out.dtype === 'float32' && isFloating(result.dtype) && !keeps;
  if (retargeted.kernel === 'Reduce')
    return widens && retargeted.kind === 'sum' ? retargeted : undefined;
  if (retargeted.kernel === 'Float8Matmul')
    return widens && !retargeted.bias ? retargeted : undefined;
  // Only the weights' gradients have a matrix for each group.
  if (retargeted.kernel === 'GroupedMatmul')
    return widens && result.shape.length === 3 ? retargeted : undefined;

  const [batch, , columns] = result.shape;
  const fits = {
    cast: widens && !retargeted.bias,
    relu: !keeps,
    // cuBLASLt's tanh is the hardware's, which is good to 11 bits.
    geluTanh: out.dtype === 'bfloat16' && batch === 1 && columns % 8 === 0,
  }[op];
  if (!fits || retargeted.a.shape[2] === 0) return undefined;
  const activation = op === 'relu' || op === 'geluTanh' ? op : 'none';
  return {
    kernel: 'FusedMatmul',
    product: retargeted,
    activation,
    before: keeps ? result : undefined,
  };
}

/** `isLocal` says which storages nothing but these tasks looks at. */
export function withEpilogues(given: readonly Task[], isLocal: StorageTest, chip?: Hopper): Task[] {
  const tasks: (Task | undefined)[] = [...given];
  const uses = usesByStorage(given);
  given.forEach((task, place) => {
    const first = KERNELS.map((kernel) => soleLaunch(task, kernel)).find(Boolean);
    if (!first || !isWhole(first.out)) return;
    const { storage } = first.out;
    const [, next, ...later] = uses.get(storage) ?? [];
    const follower = tasks[next];
    const [out, input] = (follower && pointwiseViews(follower)) ?? [];
    if (!follower || !out || input?.storage !== storage || !isWhole(input) || !isWhole(out)) return;
    // rocBLAS can widen its result, and has no activations.
    if (backendOf(task.device) === 'hip' && follower.name !== 'cast') return;
    // The library's GELU is no faster than a kernel of its own, and Hopper's own product hides it.
    if (chip && follower.name === 'geluTanh' && summingOf(task, chip)) return;
    // A cast that can join the kernel after it moves half the bytes.
    const reader = given[uses.get(out.storage)?.[1] ?? -1] as Task | undefined;
    const castJoins = follower.name === 'cast' && isLocal(out.storage) && reader;
    const isProduct = first.kernel === 'Matmul' || first.kernel === 'Float8Matmul';
    if (castJoins && isProduct && memberOf(reader.launches)) return;
    const keeps = later.length > 0 || !isLocal(storage);
    const launch = withEpilogue(first, follower.name, out, keeps);
    if (!launch) return;
    const writes = keeps ? [out.storage, storage] : [out.storage];
    tasks[place] = taskOf(`${task.name}+${follower.name}`, task.device, [launch], writes);
    tasks[next] = undefined;
  });
  return tasks.filter((task) => task !== undefined);
}
