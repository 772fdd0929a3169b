// The part of the language that only a fused kernel on a GPU has. Its points are [rows, columns], and
// a team of threads shares each row.
import type { View } from '../backend/view';
import { holdsFloats } from '../core/dtype';
import type { Combine } from './expr';
import { checked, float, int, note, slotOf, type Scalar } from './trace';

/** The sum, maximum or minimum of `value` over the point's row. */
export function alongRow(combine: Combine, value: Scalar): Scalar {
  return note({ kind: 'alongRow', combine }, false, [float(value)]);
}

/** 1 / sqrt(the mean of the row's squares + `eps`), even where the squares leave float32's range. */
export function inverseRootMeanSquare(value: Scalar, eps: number): Scalar {
  return note({ kind: 'inverseRootMeanSquare', eps }, false, [float(value)]);
}

/** The sum over the point's row of `exp(value - peak)`. It needs no pass of its own to find `peak`. */
export function sumOfExponentials(value: Scalar, peak: Scalar): Scalar {
  return note({ kind: 'sumOfExponentials' }, false, [float(value), peak]);
}

/** The point's place along its row. */
export function column(): Scalar {
  return note({ kind: 'column' }, true);
}

/** What `value` is in the point's row at `index`, which is the same all along that. */
export function atColumn(value: Scalar, index: Scalar): Scalar {
  return note({ kind: 'atColumn' }, false, [float(value), index]);
}

/** The point's column of row `index` of the dense matrix `table`, or 0 if it has no such row. */
export function gatherRow(table: View, index: Scalar): Scalar {
  const row = checked(index, table.shape[0]);
  const operands = [row, int(table.shape[0])];
  return note({ kind: 'gatherRow', tensor: slotOf(table) }, !holdsFloats(table.dtype), operands);
}

/** `a * b + c`, with one rounding. */
export function multiplyAdd(a: Scalar, b: Scalar, c: Scalar): Scalar {
  return note({ kind: 'multiplyAdd' }, false, [a, b, c].map(float));
}

/** As the Dropout kernel gives it, from the same `state`. */
export function dropped(value: Scalar, state: View, p: number): Scalar {
  return note({ kind: 'dropout', tensor: slotOf(state), p }, false, [float(value)]);
}

/** A sum that a second kernel may finish: of everything, or of each column over each batch of rows. */
export interface Sum {
  readonly out: View;
  readonly of: 'columns' | 'all';
  readonly batches: number;
  readonly scale: number;
}

/** A kernel's sums have one count of batches, or 1. */
export const batchesOf = (sums: readonly Sum[]): number =>
  Math.max(1, ...sums.map(({ batches }) => batches));

/** Adds `value` to the kernel's next `Sum`. */
export function accumulate(of: 'columns' | 'all', value: Scalar): void {
  note({ kind: 'accumulate', of }, false, [float(value)]);
}
