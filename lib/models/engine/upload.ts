// The host's numbers as a step's inputs.
import * as ft from '../..';
import type { Sequence, Unread } from './runner';

/** Rows of ints, padded. Each width needs a trace, so the widths are powers of 4. */
export function tableOf(rows: readonly ArrayLike<number>[], device: ft.Device): ft.Tensor {
  let width = 16;
  while (rows.some(({ length }) => length > width)) width *= 4;
  const table = new Int32Array(rows.length * width);
  rows.forEach((row, i) => table.set(row, i * width));
  return ft.tensor(table, { shape: [rows.length, width], device });
}

export const columnOf = (
  values: number[],
  dtype: 'int32' | 'float32',
  device: ft.Device,
): ft.Tensor => ft.tensor(values, { shape: [values.length, 1], dtype, device });

/** With the token that the host has yet to read. */
export const lengthOf = (sequence: Sequence, unread?: Unread): number =>
  sequence.tokens.length + (unread?.rows.has(sequence) ? 1 : 0);

/** Each sequence's last token, `[sequences, 1]`, whether the host or only the device has it. */
export function lastTokensOf(
  sequences: readonly Sequence[],
  unread: Unread | undefined,
  device: ft.Device,
): ft.Tensor {
  const column = (pick: (sequence: Sequence) => number): ft.Tensor =>
    columnOf(sequences.map(pick), 'int32', device);
  const known = column(({ tokens }) => tokens[tokens.length - 1]);
  if (!unread) return known;
  const rows = column((sequence) => unread.rows.get(sequence) ?? -1);
  return ft.where(rows.lt(0), known, unread.tokens.to(device).at(rows.maximum(0)));
}
