// Views that step through memory: slices, diagonals and sliding windows.
import { badArgument } from '../../backend/errors';
import type { Shape } from '../../backend/view';
import { expect, KINDS } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import type { Spec } from '../../core/dispatch/registry';
import { temporaries } from '../../core/scope';
import { axis, countOf } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { float, fold, load, select } from '../../ir/trace';
import { arange } from '../creation';
import { where } from '../pointwise/binary';
import { numbered } from '../sharding/labels';
import { alongDim, byDims } from '../sharding/rules';
import { registerBody } from '../shared/bodies';
import { expectLayout } from '../shared/operands';
import { padDim } from './padding';

/** An empty view must not point past the storage. */
function stridedSpec(x: Tensor, shape: Shape, strides: Shape, skipped: number): Spec {
  return { dtype: x.dtype, shape, strides, offset: x.offset + (countOf(shape) > 0 ? skipped : 0) };
}

interface Slice {
  readonly dim: number;
  readonly start: number;
  readonly step: number;
}

/** A tensor with `size` along the slice's dim: `part` where the slice lies, and zeros elsewhere. */
function unsliced(part: Tensor, { dim, start, step }: Slice, size: number): Tensor {
  const length = part.shape[dim];
  if (step === 1 || length <= 1) return padDim(part, dim, start, size - start - length);
  const spaced = padDim(part.unsqueeze(dim + 1), dim + 1, 0, step - 1).flatten(dim, dim + 1);
  return padDim(spaced, dim, start, size - start - length * step);
}

const slice = register({
  name: 'slice',
  schema: { x: 'tensor', dim: 'size', start: 'size', length: 'size', step: 'count' },
  aliases: 'x',
  meta({ x, dim, start, length, step }) {
    const size = x.shape[axis('slice', 'dim', dim, x.ndim)];
    if (length === 0 ? start > size : start + (length - 1) * step >= size)
      throw badArgument('slice', '[start, length]', `within the ${size} of dim ${dim}`, [
        start,
        length,
      ]);
    const strides = x.strides.with(dim, x.strides[dim] * (length > 1 ? step : 1));
    return stridedSpec(x, x.shape.with(dim, length), strides, start * x.strides[dim]);
  },
  sharding: alongDim,
  backward: (grad, args) => ({ x: unsliced(grad, args, args.x.shape[args.dim]) }),
});

/** Of the last two dims. */
const diagonal = register({
  name: 'diagonal',
  schema: { x: 'tensor', offset: 'int' },
  aliases: 'x',
  meta({ x, offset }) {
    expectLayout('diagonal', 'x', x, x.ndim >= 2, 'of rank 2 or more');
    const [[rows, columns], [down, across]] = [x.shape.slice(-2), x.strides.slice(-2)];
    const [row, column] = [Math.max(-offset, 0), Math.max(offset, 0)];
    const length = Math.max(Math.min(rows - row, columns - column), 0);
    const [shape, strides] = [
      x.shape.toSpliced(-2, 2, length),
      x.strides.toSpliced(-2, 2, down + across),
    ];
    return stridedSpec(x, shape, strides, row * down + column * across);
  },
  sharding: byDims(({ x }) => {
    const labels = numbered(x.shape, -2, -1);
    return { args: { x: labels }, out: labels };
  }),
  backward(grad, { x, offset }) {
    const [rows, columns] = x.shape.slice(-2);
    const [dim, first] = [grad.ndim - 1, Math.min(Math.max(-offset, 0), rows)];
    const byRow = padDim(grad, dim, first, rows - first - grad.shape[dim]);
    return {
      x: where(
        diagonalsOf(x).eq(Math.max(Math.min(offset, columns), -rows)),
        byRow.unsqueeze(-1),
        0,
      ),
    };
  },
});

/** int32 `[rows, columns]`: the diagonal that each element of the last two dims is on. */
export function diagonalsOf({ shape, device }: Pick<Tensor, 'shape' | 'device'>): Tensor {
  const [rows, columns] = shape.slice(-2).map((size) => arange(size, { device }));
  return columns.sub(rows.unsqueeze(1));
}

const WINDOWS = { x: 'tensor', dim: 'size', step: 'count', dilation: 'count' } as const;

export const spanOfWindow = (size: number, dilation: number): number =>
  size > 0 ? (size - 1) * dilation + 1 : 0;

/** The count of windows takes the place of `dim`, and their elements are a new last dim. */
export const unfold = register({
  name: 'unfold',
  schema: { ...WINDOWS, size: 'size' },
  aliases: 'x',
  meta({ x, dim, step, dilation, size }) {
    const length = x.shape[axis('unfold', 'dim', dim, x.ndim)];
    const room = length - spanOfWindow(size, dilation);
    if (room < 0) throw badArgument('unfold', 'size', `within the ${length} of dim ${dim}`, size);
    const [count, stride] = [Math.floor(room / step) + 1, x.strides[dim]];
    const strides = [...x.strides.with(dim, stride * Math.min(step, length)), stride * dilation];
    return stridedSpec(x, [...x.shape.with(dim, count), size], strides, 0);
  },
  sharding: alongDim,
  backward: (grad, { x, dim, step, dilation }): { x: Tensor } => ({
    x: sumWindows({
      x: grad,
      dim,
      step: Math.min(step, x.shape[dim] + 1),
      dilation,
      length: x.shape[dim],
    }),
  }),
});

/** The transpose of `unfold`: each element is the sum over the windows that hold it. */
const sumWindows = registerBody({
  name: 'sumWindows',
  schema: { ...WINDOWS, length: 'size' },
  meta({ x, dim, step, dilation, length }) {
    const count = x.shape[axis('sumWindows', 'dim', dim, x.ndim - 1)];
    const room = length - spanOfWindow(x.shape[x.ndim - 1], dilation);
    const fits = room >= 0 && count === Math.floor(room / step) + 1;
    expectLayout('sumWindows', 'x', x, fits, `the windows of a dim of ${length}`);
    return { shape: x.shape.slice(0, -1).with(dim, length), dtype: x.dtype };
  },
  body({ x, dim, step, dilation }, at) {
    const span = spanOfWindow(x.shape[x.shape.length - 1], dilation);
    const last = at[dim].truncDiv(step);
    return fold(Math.ceil(span / step), [float(0)], (back, sum) => {
      const window = last.sub(back);
      const distance = at[dim].sub(window.mul(step));
      const place = distance.truncDiv(dilation);
      const term = load(x, [...at.with(dim, window), place]);
      return [sum.add(select(place.mul(dilation).eq(distance), term, 0))];
    })[0];
  },
  backward: (grad, { x, dim, step, dilation }): { x: Tensor } => ({
    x: unfold({ x: grad, dim, step, dilation, size: x.shape[x.ndim - 1] }),
  }),
});

declare module '../../core/tensor' {
  interface Tensor {
    /** A view from `start` up to, but not including, `end`. They count from the end if negative, and are clamped. Gradients follow a change to it in place. */
    slice(dim: number, start?: number | null, end?: number | null, step?: number): Tensor;
    /** A view without `dim1` (0) and `dim2` (1), and with their diagonal as its last dim. A positive `offset` is above the main one. */
    diagonal(offset?: number, dim1?: number, dim2?: number): Tensor;
    /** A view of the windows of `size`, `step` apart, along `dim`. Their elements are a new last dim. */
    unfold(dim: number, size: number, step: number): Tensor;
  }
}

defineMethods({
  slice(given, from, to, step = 1) {
    const dim = axis('slice', 'dim', given, this.ndim);
    const size = this.shape[dim];
    const [start, end] = Object.entries({ start: from ?? 0, end: to ?? size }).map(([name, at]) => {
      expect('slice', name, at, KINDS.int);
      return Math.min(Math.max(at < 0 ? at + size : at, 0), size);
    });
    const length = Math.max(
      Math.ceil((end - start) / expect('slice', 'step', step, KINDS.count)),
      0,
    );
    return slice({ x: this, dim, start, length, step });
  },
  diagonal(offset = 0, dim1 = 0, dim2 = 1) {
    const dims = [
      axis('diagonal', 'dim1', dim1, this.ndim),
      axis('diagonal', 'dim2', dim2, this.ndim),
    ];
    if (dims[0] === dims[1]) throw badArgument('diagonal', 'dim2', 'other than dim1', dim2);
    return temporaries(() => diagonal({ x: this.movedim(dims, [-2, -1]), offset }));
  },
  unfold(dim, size, step) {
    return unfold({ x: this, dim: axis('unfold', 'dim', dim, this.ndim), size, step, dilation: 1 });
  },
});
