// An expression as the CPU's launch, which native/binding/decode_interpreted.cc reads.
import type { Launch } from '../backend/launch';
import type { Expression } from './expr';

/** In the order of `Interpreted::Kind` in native/common/interpreted.h. */
const STEP_KINDS = [
  ...['coordinate', 'constant', 'apply', 'convert', 'check', 'load', 'store', 'update'],
  ...['variable', 'assign', 'loop', 'end'],
];

/** With `ordered`, the points write in row-major order, on one thread. */
export function programOf({ shape, tensors, steps }: Expression, ordered: boolean): Launch {
  const numbers: (number | boolean | string)[] = [ordered, shape.length, ...shape, steps.length];
  for (const { operation, exact, operands } of steps) {
    numbers.push(STEP_KINDS.indexOf(operation.kind), exact);
    if ('dim' in operation) numbers.push(operation.dim);
    if ('value' in operation) numbers.push(operation.value);
    if ('count' in operation) numbers.push(operation.count);
    if ('fn' in operation) numbers.push(operation.fn);
    // A tensor stands before its indices, which are the last operands.
    const rank = 'tensor' in operation ? tensors[operation.tensor].shape.length : 0;
    numbers.push(...operands.slice(0, operands.length - rank));
    if ('tensor' in operation) numbers.push(operation.tensor, ...operands.slice(-rank));
  }
  return { kernel: 'Interpreted', tensors, numbers };
}
