// Running sums, products and maxima along one dim, and `prod`, whose derivative is made of them.
import { badArgument } from '../../backend/errors';
import type { DType, View } from '../../backend/view';
import { expectShape, KINDS, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { isFloating } from '../../core/dtype';
import { temporaries } from '../../core/scope';
import { defineMethods, type Tensor } from '../../core/tensor';
import { eachLine } from '../../ir/launch';
import { fold, int, like, load, select, store } from '../../ir/trace';
import { pad } from '../layout/padding';
import { numbered } from '../sharding/labels';
import { alongDim, byDims } from '../sharding/rules';
import { registerBody } from '../shared/bodies';
import { expectHeld } from '../shared/elementwise';
import { lines, prepareLines } from '../shared/lines';
import { dimOf } from '../shared/operands';
import { widened } from '../shared/precision';
import { reduce, type Dims, type ReduceOptions } from './reduce';

const productDtype = ({ dtype }: View): DType => (isFloating(dtype) ? widened(dtype) : 'int32');

/** Moves each element one place on along `dim`, or back, and puts `first` in the gap. */
function shifted(x: Tensor, dim: number, reverse: boolean, first: number): Tensor {
  const ends = reverse ? [0, 1] : [1, 0];
  const longer = pad(x, [...new Array<number>(2 * (x.ndim - 1 - dim)).fill(0), ...ends], {
    value: first,
  });
  return longer.narrow(dim, ends[1], x.shape[dim]);
}

/** `out[i] = x[i] * out[i - 1] + terms[i]`, from `start`. Its derivative is another, run the other way. */
const recurrence = register({
  name: 'recurrence',
  schema: { x: 'tensor', dim: 'size', start: 'number', reverse: 'boolean', terms: 'tensor?' },
  meta({ x, dim, start, terms }) {
    dimOf('recurrence', x, dim);
    expectHeld('recurrence', 'start', start, productDtype(x));
    if (terms) expectShape('recurrence', 'terms', terms, x.shape, 'like x');
    return { shape: x.shape, dtype: productDtype(x) };
  },
  sharding: byDims(({ x, dim }) => {
    const labels = numbered(x.shape, dim);
    return { args: { x: labels, terms: labels }, out: labels };
  }),
  launches: ({ x, dim, start, reverse, terms }, out) =>
    eachLine(x.shape, dim, (line) =>
      fold(x.shape[dim], [like(out, start)], (turn, last) => {
        const at = line.with(dim, reverse ? int(x.shape[dim] - 1).sub(turn) : turn);
        const product = last.mul(load(x, at));
        const next = terms ? product.add(load(terms, at)) : product;
        store(out, at, next);
        return [next];
      }),
    ),
  saves: ['x', 'out'],
  backward(grad, { x, dim, start, reverse, out }): { x: Tensor; terms: Tensor } {
    const later = shifted(x, dim, !reverse, 0);
    const terms = recurrence({ x: later, dim, start: 0, reverse: !reverse, terms: grad });
    return { x: terms.mul(shifted(out, dim, reverse, start)), terms };
  },
});

const prod = registerBody({
  name: 'prod',
  schema: { x: 'tensor', dim: 'size' },
  meta: ({ x, dim }) => ({
    shape: x.shape.toSpliced(dimOf('prod', x, dim), 1),
    dtype: productDtype(x),
  }),
  sharding: byDims(({ x, dim }) => {
    const labels = numbered(x.shape, dim);
    return { args: { x: labels }, out: labels.toSpliced(dim, 1) };
  }),
  body: ({ x, dim }, at) =>
    fold(x.shape[dim], [like(x, 1)], (i, product) => [
      product.mul(load(x, at.toSpliced(dim, 0, i))),
    ])[0],
  saves: ['x'],
  // The product of the others, with no division, since an element may be 0.
  backward(grad, { x, dim }) {
    const [before, after] = [false, true].map((reverse) =>
      recurrence({ x: shifted(x, dim, reverse, 1), dim, start: 1, reverse }),
    );
    return { x: before.mul(after).mul(grad.unsqueeze(dim)) };
  },
});

/** One thread multiplies at most this many floats. */
const LONGEST = 1024;

/** int32 goes in one line, since a part's product could overflow where the whole is 0. */
function productInParts(x: Tensor, dim: number): Tensor {
  const length = x.shape[dim];
  if (length <= LONGEST || !isFloating(x.dtype)) return prod({ x, dim });
  const parts = Math.ceil(length / LONGEST);
  const lines = pad(x.movedim(dim, -1).to('float32'), [0, parts * LONGEST - length], { value: 1 });
  const products = prod({ x: lines.reshape([lines.numel() / LONGEST, LONGEST]), dim: 1 });
  const shape = lines.shape.with(-1, parts);
  return productInParts(products.view(shape), shape.length - 1).to(productDtype(x));
}

const cummaxIndices = register({
  name: 'cummaxIndices',
  schema: { x: 'tensor', dim: 'size' },
  meta: ({ x, dim }) => (dimOf('cummax', x, dim), { shape: x.shape, dtype: 'int32' }),
  sharding: alongDim,
  launches: ({ x, dim }, out) =>
    eachLine(x.shape, dim, (line) =>
      fold(x.shape[dim], [load(x, line), int(0)], (i, best, place) => {
        const value = load(x, line.with(dim, i));
        const wins = value.ge(best).logicalOr(value.ne(value));
        const winner = select(wins, i, place);
        store(out, line.with(dim, i), winner);
        return [select(wins, value, best), winner];
      }),
    ),
});

const cumsum = register({
  name: 'cumsum',
  schema: { x: 'tensor', dim: 'int', reverse: 'boolean?' },
  prepare: prepareLines('cumsum'),
  meta: ({ x }) => ({ shape: x.shape, dtype: isFloating(x.dtype) ? x.dtype : 'int32' }),
  sharding: alongDim,
  launches: ({ x, dim, reverse = false }, out) => ({
    kernel: 'Cumsum',
    x: lines(x, dim),
    out,
    reverse,
  }),
  backward: (grad, { dim, reverse }): { x: Tensor } => ({
    x: cumsum({ x: grad, dim, reverse: !reverse }),
  }),
});

declare module '../../core/tensor' {
  interface Tensor {
    /** Over all dims unless told which. An int32 overflow is an error. */
    prod(dim?: Dims, options?: ReduceOptions): Tensor;
    /** The running product along a dim. It uses one thread for each line. */
    cumprod(dim: number): Tensor;
    /**
     * The largest value so far, and the last position at which it stood. It uses one thread for
     * each line.
     */
    cummax(dim: number): { values: Tensor; indices: Tensor };
    /** With `dtype`, the input is first cast to that. */
    cumsum(dim: number, options?: { dtype?: DType }): Tensor;
  }
}

defineMethods({
  prod(dims, options) {
    const { keepdim } = readOptions('prod', options, { keepdim: KINDS.boolean });
    return temporaries(() => reduce('prod', this, dims, keepdim, productInParts));
  },
  cumprod(dim) {
    return recurrence({ x: this, dim: dimOf('cumprod', this, dim), start: 1, reverse: false });
  },
  cummax(given) {
    const dim = dimOf('cummax', this, given);
    const indices = cummaxIndices({ x: this, dim });
    return { values: this.gather(dim, indices), indices };
  },
  cumsum(dim, options) {
    const { dtype } = readOptions('cumsum', options, { dtype: KINDS.dtype });
    if (dtype === 'bool')
      throw badArgument('cumsum', 'dtype', 'a number type', dtype, 'DTYPE_MISMATCH');
    return dtype
      ? temporaries(() => cumsum({ x: this.to(dtype), dim }).to(dtype))
      : cumsum({ x: this, dim });
  },
});
