// A kernel as a list of typed steps, run once for each point of a shape.
import type { Enum } from '../backend/kernels/enums';
import type { DType, Shape, View } from '../backend/view';
import { FALLIBLE_IN_INT32 } from '../core/faults';

export type Operation =
  /** The point's place along `dim`. */
  | { readonly kind: 'coordinate'; readonly dim: number }
  /** A constant is a parameter of the code, and a literal is a small whole number within it. */
  | { readonly kind: 'constant' | 'literal'; readonly value: number }
  /** A function of native/common/scalar.h, whose operands have the step's type. */
  | { readonly kind: 'apply'; readonly fn: string }
  /** From the other type. */
  | { readonly kind: 'convert' }
  /** What storing its operand as `dtype` and loading it again would give. */
  | { readonly kind: 'round'; readonly dtype: DType }
  /** Of the point's own element, in a tensor of the expression's shape. */
  | { readonly kind: 'read' | 'write'; readonly tensor: number }
  /** Its first operand, and a fault unless that is from 0 to below its second. */
  | { readonly kind: 'check' }
  /** The operands index the tensor. */
  | { readonly kind: 'load'; readonly tensor: number }
  /** Writes its first operand where the others index the tensor. */
  | { readonly kind: 'store'; readonly tensor: number }
  /** Likewise, but writes `fn` of what is there and that operand. */
  | { readonly kind: 'update'; readonly fn: string; readonly tensor: number }
  /** A variable starts as its operand. An assignment sets its first operand to its second. */
  | { readonly kind: 'variable' | 'assign' }
  /** Counts from 0 to below `count`, and runs the steps up to the `end` each time. */
  | { readonly kind: 'loop'; readonly count: number }
  | { readonly kind: 'end' };

export type Combine = 'Sum' | 'Max' | 'Min';

/** The functions of ./rows.ts say what these do. */
export type RowOperation =
  | { readonly kind: 'alongRow'; readonly combine: Combine }
  | { readonly kind: 'inverseRootMeanSquare'; readonly eps: number }
  | { readonly kind: 'column' | 'atColumn' | 'sumOfExponentials' | 'multiplyAdd' }
  | { readonly kind: 'dropout'; readonly tensor: number; readonly p: number }
  | { readonly kind: 'gatherRow'; readonly tensor: number }
  | { readonly kind: 'accumulate'; readonly of: 'columns' | 'all' };

/** What only a product's epilogue has. The functions of ./rotation.ts and ./statistic.ts say what these do. */
export type ProductOperation =
  | { readonly kind: 'rotateHalf'; readonly pairs: number }
  | { readonly kind: 'readTiled'; readonly tensor: number }
  | { readonly kind: 'measure' };

/** What only a mod has, whose points are attention's scores. */
export type ModOperation =
  | { readonly kind: 'input'; readonly input: Enum<'ModInput'> }
  /** Like a load, but a negative index counts from the end, and one out of range is a fault. */
  | { readonly kind: 'lookup'; readonly tensor: number };

export type Step = (Operation | RowOperation | ProductOperation | ModOperation) & {
  /** Whether its value is int32, or else float32. */
  readonly exact: boolean;
  /** The numbers of earlier steps. */
  readonly operands: readonly number[];
};

export interface Expression {
  /** Like each of `tensors`, it has at least one dim. */
  readonly shape: Shape;
  readonly tensors: readonly View[];
  readonly steps: readonly Step[];
}

/** Whether it is int32 arithmetic whose result can be wrong, which is a fault. */
export function isFallible(step: Step): boolean {
  return step.kind === 'apply' && step.exact && FALLIBLE_IN_INT32.has(step.fn);
}

/** Whether it gives each row one value, from all of that row's. */
export const reducesRow = ({ kind }: Step): boolean =>
  ['alongRow', 'inverseRootMeanSquare', 'atColumn', 'sumOfExponentials'].includes(kind);

/** For each step of a fused kernel, whether its value or its effect is the same all along a row. */
export function perRowSteps({ shape, tensors, steps }: Expression): boolean[] {
  const isPerRow: boolean[] = [];
  const last = shape.length - 1;
  for (const step of steps) {
    if (step.kind === 'read' || step.kind === 'write')
      isPerRow.push(shape[last] === 1 || tensors[step.tensor].strides[last] === 0);
    else if (['column', 'dropout', 'gatherRow', 'accumulate'].includes(step.kind))
      isPerRow.push(false);
    else isPerRow.push(reducesRow(step) || step.operands.every((operand) => isPerRow[operand]));
  }
  return isPerRow;
}

/** The numbers of `roots` and of all that they need. Steps that `areKnown` are left out. */
export function stepsBehind(
  steps: readonly Pick<Step, 'operands'>[],
  roots: Iterable<number>,
  areKnown: (number: number) => boolean = () => false,
): Set<number> {
  const needed = new Set([...roots].filter((number) => !areKnown(number)));
  for (const number of needed)
    for (const operand of steps[number].operands) if (!areKnown(operand)) needed.add(operand);
  return needed;
}

/** The same, in order. */
export function neededSteps(
  { steps }: Expression,
  roots: Iterable<number>,
  areKnown?: (number: number) => boolean,
): number[] {
  return [...stepsBehind(steps, roots, areKnown)].sort((a, b) => a - b);
}

export const viewsBy = (
  { tensors, steps }: Expression,
  kind: 'read' | 'readTiled' | 'write',
): View[] => steps.flatMap((step) => (step.kind === kind ? [tensors[step.tensor]] : []));

/** Whether it changes memory, or may report a fault. */
export const hasEffect = (step: Step): boolean =>
  ['write', 'accumulate', 'measure', 'check'].includes(step.kind) || isFallible(step);

export function noForm({ kind }: Step): Error {
  return new Error(`a step of the kind ${kind} cannot be part of this kernel`);
}
