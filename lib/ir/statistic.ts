// An RMS norm's statistic as part of a product's epilogue. No tile has whole rows, so each measures its
// own part of them, and a small kernel finishes the statistic.
import { viewOf, type View } from '../backend/view';
import { countOf, denseStrides, sameShape } from '../core/shape';
import type { Expression, Step } from './expr';
import { pruned } from './recompute';

export interface Statistic {
  /** Float32, with an element for each row. */
  readonly rstd: View;
  readonly eps: number;
}

/**
 * Where the expression only stores a statistic and uses it no further: the same with a `measure` step of the
 * statistic's operand in its place.
 */
export function measuring(from: Expression): [Expression, Statistic?] {
  const { steps, tensors, shape } = from;
  const number = steps.findIndex(({ kind }) => kind === 'inverseRootMeanSquare');
  const step = steps[number] as Step | undefined;
  const store = steps.find(
    ({ kind, operands: [value] }) =>
      kind === 'write' && steps[value].kind === 'round' && steps[value].operands[0] === number,
  );
  if (step?.kind !== 'inverseRootMeanSquare' || store?.kind !== 'write') return [from];
  const [view, rows] = [tensors[store.tensor], shape.slice(0, -1)];
  const rest = pruned(
    { ...from, steps: steps.with(number, { ...step, kind: 'measure' }) },
    (storage) => storage !== view.storage,
  );
  const measure = rest.steps.findIndex(({ kind }) => kind === 'measure');
  const isUsed = rest.steps.some(({ operands }) => operands.includes(measure));
  const isDense = view.dtype === 'float32' && sameShape(view.strides, [...denseStrides(rows), 0]);
  if (isUsed || !isDense) return [from];
  return [rest, { rstd: viewOf(view, { shape: [countOf(rows)], strides: [1] }), eps: step.eps }];
}
