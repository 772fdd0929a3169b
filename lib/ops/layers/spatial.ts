// What the ops on tensors of the form [batch, channels, ...spatial] share: their options and windows.
import { formatShape } from '../../backend/errors';
import { check, KINDS, type Check } from '../../core/checks';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { padDim } from '../layout/padding';
import { spanOfWindow, unfold } from '../layout/windows';
import { expectLayout, floatOperand } from '../shared/operands';

/** One number for all the spatial dims, or one for each. */
export type Extent = number | readonly number[];

/** An option of a layer or function with `rank` spatial dims. */
export function extentOf(rank: number, kind: Check<number>): Check<Extent> {
  return check(`${kind.expected}, or an array of ${rank} of them`, (value) =>
    KINDS.ints.test(value)
      ? value.length === rank && value.every((n) => kind.test(n))
      : kind.test(value),
  );
}

export function eachDim(rank: number, extent: Extent): readonly number[] {
  return typeof extent === 'number' ? new Array<number>(rank).fill(extent) : extent;
}

export interface Window {
  readonly size: number;
  readonly step: number;
  readonly dilation: number;
  readonly before: number;
  readonly after: number;
}

/** From `[batch, channels, ...spatial]` to `[batch, channels, ...places, ...window]`, padded with `value`. */
export function windowsOf(name: string, x: Tensor, windows: readonly Window[], value = 0): Tensor {
  const least = windows.map((w) => spanOfWindow(w.size, w.dilation) - w.before - w.after);
  const fits = least.every((size, i) => size <= x.shape[2 + i]);
  expectLayout(
    name,
    'x',
    x,
    fits,
    `at least ${formatShape(least)} in its last dims, to hold a window`,
  );
  const padded = windows.reduce(
    (y, { before, after }, i) => padDim(y, 2 + i, before, after, value),
    x,
  );
  return windows.reduce(
    (y, { size, step, dilation }, i) => unfold({ x: y, dim: 2 + i, size, step, dilation }),
    padded,
  );
}

/** Calls `compute` on `x` with a batch dim, which it may lack. */
export function batched(
  name: string,
  x: Tensor,
  rank: number,
  compute: (x: Tensor) => Tensor,
): Tensor {
  const expected = `[batch, channels, ${rank > 1 ? 'height, width' : 'length'}], or that without the batch`;
  expectLayout(
    name,
    'x',
    x,
    [rank + 1, rank + 2].includes(floatOperand(name, 'x', x).ndim),
    expected,
  );
  return temporaries(() =>
    (x.ndim > rank + 1 ? compute(x) : compute(x.unsqueeze(0)).squeeze(0)).contiguous(),
  );
}
