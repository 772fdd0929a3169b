// An expression as the CPU's launch, which native/cpu/kernels/interpreted.h runs.
import type { Launch } from '../backend/kernels/launch';
import type { Expression } from './expr';

/** With `ordered`, the points write in row-major order, on one thread. */
export function programOf(expression: Expression, ordered = false): Launch {
  return { kernel: 'Interpreted', ...expression, ordered };
}
