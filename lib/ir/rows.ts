// The part of the language that only a fused kernel on a GPU has. Its points are [rows, columns], and
// a team of threads holds each row in registers.
import type { View } from '../backend/view';
import type { Combine } from './expr';
import { float, note, slotOf, type Scalar } from './trace';

/** The sum, maximum or minimum of `value` over the point's row. */
export function alongRow(combine: Combine, value: Scalar): Scalar {
  return note({ kind: 'alongRow', combine }, false, [float(value)]);
}

/** 1 / sqrt(the mean of the row's squares + `eps`), even where the squares leave float32's range. */
export function inverseRootMeanSquare(value: Scalar, eps: number): Scalar {
  return note({ kind: 'inverseRootMeanSquare', eps }, false, [float(value)]);
}

/** `a * b + c`, with one rounding. */
export function multiplyAdd(a: Scalar, b: Scalar, c: Scalar): Scalar {
  return note({ kind: 'multiplyAdd' }, false, [a, b, c].map(float));
}

/** As the Dropout kernel gives it, from the same `state`. */
export function dropped(value: Scalar, state: View, p: number): Scalar {
  return note({ kind: 'dropout', tensor: slotOf(state), p }, false, [float(value)]);
}

/** Adds `value` to a sum of each column, or of everything, which a second kernel finishes. */
export function accumulate(of: 'columns' | 'all', value: Scalar): void {
  note({ kind: 'accumulate', of }, false, [float(value)]);
}
