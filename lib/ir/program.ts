// An expression as the CPU's launch, which native/cpu/kernels/interpreted.h runs.
import { ENUMS } from '../backend/kernels/enums';
import type { Fields, Launch } from '../backend/kernels/launch';
import { noForm, type Expression, type Step } from './expr';

const KINDS = new Set<string>(ENUMS.StepKind);

/** Each step is a pass over a block, so those that round a value to its own type are left out. */
function interpreted(given: readonly Step[]): Fields<'Step'>[] {
  const steps: Fields<'Step'>[] = [];
  const places: number[] = [];
  for (const step of given) {
    if (!KINDS.has(step.kind)) throw noForm(step);
    const operands = step.operands.map((operand) => places[operand]);
    const isIdle =
      step.kind === 'round' && step.dtype === (steps[operands[0]].exact ? 'int32' : 'float32');
    places.push(isIdle ? operands[0] : steps.push({ ...step, operands } as Fields<'Step'>) - 1);
  }
  return steps;
}

/** With `ordered`, the points write in row-major order, on one thread. */
export function programOf({ shape, tensors, steps }: Expression, ordered = false): Launch {
  return { kernel: 'Interpreted', shape, tensors, steps: interpreted(steps), ordered };
}
