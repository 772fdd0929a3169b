// Cross-entropy's gradient as an expression, for a kernel that goes on to round it to float8.
import type { Launch } from '../backend/kernels/launch';
import { viewOf, type View } from '../backend/view';
import { countOf } from '../core/shape';
import type { Expression } from './expr';
import { column } from './rows';
import { float, read, rounded, select, traceElements, write } from './trace';

export function crossEntropyGradient(launch: Launch<'CrossEntropyBackward'>): Expression {
  const { logits, targets, lse, residuals, dLosses, dLogits, ignoreIndex } = launch;
  const shape = [countOf(targets.shape), logits.shape[logits.shape.length - 1]];
  const matrix = (view: View): View => viewOf(view, { shape, strides: [shape[1], 1] });
  return traceElements(shape, () => {
    const [target, large, small, grad] = [targets, lse, residuals, dLosses].map((view) =>
      read(viewOf(view, { shape, strides: [1, 0] })),
    );
    const weight = read(matrix(logits)).sub(large).sub(small).exp();
    const gradient = grad.mul(weight.sub(float(column().eq(target))));
    write(matrix(dLogits), rounded(dLogits.dtype, select(target.ne(ignoreIndex), gradient, 0)));
  });
}
