// What autocast does to each family of ops.
import type { DType } from '../../backend/view';
import { isFloating } from '../../core/dtype';
import { mode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { isTransposed } from './operands';

/** An operand of a matrix product. A transposed one stays so, since a cast that also moves it is slow. */
export function lowered<T extends Tensor | undefined>(x: T): T {
  const dtype = mode.autocast;
  if (!dtype || !x || !isFloating(x.dtype) || x.dtype === dtype) return x;
  if (x.sharding || !isTransposed(x)) return x.to(dtype) as T;
  return temporaries(() => x.transpose(-1, -2).to(dtype).transpose(-1, -2)) as T;
}

/** The result's dtype for an op that needs the range: sums, softmax, norms, exp, log and powers. */
export function widened(dtype: DType): DType {
  return mode.autocast && isFloating(dtype) ? 'float32' : dtype;
}
