// What autocast does to each family of ops.
import type { DType } from '../../backend/view';
import { isFloating } from '../../core/dtype';
import { mode } from '../../core/mode';
import type { Tensor } from '../../core/tensor';

/** An operand of a matrix product. */
export function lowered<T extends Tensor | undefined>(x: T): T {
  return mode.autocast && x && isFloating(x.dtype) && x.dtype !== mode.autocast
    ? (x.to(mode.autocast) as T)
    : x;
}

/** The result's dtype for an op that needs the range: sums, softmax, norms, exp, log and powers. */
export function widened(dtype: DType): DType {
  return mode.autocast && isFloating(dtype) ? 'float32' : dtype;
}
