// Reading and writing along one dim, at an index for each element.
import { backendOf } from '../../backend/device';
import { formatShape } from '../../backend/errors';
import type { Launch } from '../../backend/kernels/launch';
import { BYTES, viewOf, type DType, type View } from '../../backend/view';
import { expect, expectDtype, KINDS, oneOf, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import type { Spec } from '../../core/dispatch/registry';
import { isFloating, isInteger, RANGES } from '../../core/dtype';
import { expectNotCopy } from '../../core/guards/lost-writes';
import { withMode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { axis, countOf, isContiguous, sameShape, spanOf } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { described } from '../../ir/bundle';
import { eachPoint, scatterLaunch } from '../../ir/launch';
import { fusible, pickingMember, placingMember } from '../../ir/member';
import { checked, load, store, trace, update, type Point } from '../../ir/trace';
import { constantLike } from '../creation';
import { where } from '../pointwise/binary';
import { expectWritable, isTracked, replaceWith } from '../pointwise/in-place';
import { numbered } from '../sharding/labels';
import { byDims } from '../sharding/rules';
import { copy, expectHeld, type Operand } from '../shared/elementwise';
import { dimOf, expectLayout, indexOperand, operand } from '../shared/operands';

interface Indexing<T> {
  readonly x: T;
  readonly dim: number;
  readonly index: T;
}

function expectIndex(name: string, { x, dim, index }: Indexing<Tensor>): void {
  const along = axis(name, 'dim', dim, x.ndim);
  indexOperand(name, 'index', index, x);
  const fits =
    index.ndim === x.ndim && index.shape.every((size, d) => d === along || size <= x.shape[d]);
  const expected = (): string =>
    `of rank ${x.ndim}, and no larger than ${formatShape(x.shape)} but along dim ${along}`;
  expectLayout(name, 'index', index, fits, expected);
}

/** The point of `x` that the index's point `at` names. */
function indexedPoint({ x, dim, index }: Indexing<View>, at: Point): Point {
  return at.with(dim, checked(load(index, at), x.shape.at(dim) as number));
}

/** A dim can be split where the index covers it. */
const indexSharding = byDims<Indexing<Tensor> & { src?: Tensor }>(({ x, dim, index }) => {
  const partial = [...x.shape.keys()].filter((d) => x.shape[d] !== index.shape[d]);
  const labels = numbered(x.shape, dim, ...partial);
  return { args: { x: labels, index: labels, src: labels }, out: labels };
});

/** With one index for each whole row of floats, as for a token's log-probability, the op can fuse. */
function isByRow({ x, dim, index }: Indexing<View>): boolean {
  const isLast = dim === -1 || dim === x.shape.length - 1;
  return isLast && isFloating(x.dtype) && sameShape(index.shape, x.shape.with(-1, 1));
}

const takeAlong = register({
  name: 'takeAlong',
  schema: { x: 'tensor', dim: 'int', index: 'tensor' },
  meta: (args) => (expectIndex('gather', args), { shape: args.index.shape, dtype: args.x.dtype }),
  sharding: indexSharding,
  launches(args, out) {
    const own = eachPoint(out.shape, (at) => store(out, at, load(args.x, indexedPoint(args, at))));
    return isByRow(args) ? fusible(own, () => pickingMember(args.x, args.index, out)) : own;
  },
  saves: ['index'],
  backward(grad, { x, dim, index }): { x: Tensor } {
    const zeros = constantLike(grad, 0, x.shape);
    // One index for each line cannot repeat, so no float32 copy is needed to add in.
    const method = index.shape.at(dim) === 1 ? 'scatter' : 'scatterAdd';
    return { x: zeros[method](dim, index, grad) };
  },
});

const SCATTER = { x: 'tensor', dim: 'int', index: 'tensor', src: 'tensor' } as const;

function scatterSpec(name: string, args: Indexing<Tensor> & { src: Tensor }): Spec {
  const { x, index, src } = args;
  expectIndex(name, args);
  expectDtype(name, 'src', operand(name, 'src', src, x), x.dtype, 'the tensor');
  const covers = src.ndim === x.ndim && index.shape.every((size, d) => size <= src.shape[d]);
  expectLayout(
    name,
    'src',
    src,
    covers,
    () => `no smaller than index, ${formatShape(index.shape)}`,
  );
  return { shape: x.shape, dtype: x.dtype };
}

/** The part of `src` that `index` covers. */
function covered(src: Tensor, { shape }: Tensor): Tensor {
  return shape.reduce(
    (part, size, d) => (size < src.shape[d] ? part.narrow(d, 0, size) : part),
    src,
  );
}

/** The ops take a `src` of just the index's shape. */
function exactScatterSpec(name: string, args: Indexing<Tensor> & { src: Tensor }): Spec {
  const spec = scatterSpec(name, args);
  expectLayout(name, 'src', args.src, args.src.numel() === args.index.numel(), 'shaped like index');
  return spec;
}

type Scattering = Indexing<View> & { src: View };

const writer =
  (args: Scattering, out: View, fn?: string) =>
  (at: Point): void => {
    const [target, value] = [indexedPoint(args, at), load(args.src, at)];
    if (fn) update(out, target, fn, value);
    else store(out, target, value);
  };

/** Stores `src` in `out`, or with `fn` combines the two. */
function writeLaunches(args: Scattering, out: View, fn?: string): Launch[] {
  const { x, dim, index } = args;
  return scatterLaunch(index, dim < 0 ? dim + x.shape.length : dim, writer(args, out, fn));
}

/** One token's write to a cache has a kernel of its own, which the product before it can take on. */
function storeRowLaunch(args: Scattering): Launch | undefined {
  const { x, dim, index, src } = args;
  const [along, width] = [dim < 0 ? dim + x.shape.length : dim, countOf(src.shape)];
  const row = viewOf(x, { shape: x.shape.with(along, 1) });
  const isOneRow = sameShape(row.shape, src.shape) && spanOf(index.shape, index.strides) === 1;
  const suits = backendOf(x.storage.device) === 'cuda' && BYTES[x.dtype] === 2 && width > 1;
  if (!suits || !isOneRow || !isContiguous(row) || !isContiguous(src)) return undefined;
  const table = viewOf(x, { shape: [x.shape[along], width], strides: [x.strides[along], 1] });
  const launch = {
    kernel: 'StoreRow',
    row: src,
    index: viewOf(index, { shape: [1], strides: [1] }),
    table,
  } as const;
  return described(launch, (tensors) => {
    const [from, at, to] = [src, index, x].map(({ shape, strides }, i) =>
      viewOf(tensors[i], { shape, strides }),
    );
    return trace(from.shape, writer({ x: to, dim, index: at, src: from }, to));
  });
}

function scatterLaunches(args: Scattering, out: View, fn?: string): Launch[] {
  return [copy(out, args.x), ...writeLaunches(args, out, fn)];
}

/** For a change that autograd need not follow. It touches only the elements that the index names. */
const scatterInPlace = register({
  name: 'scatter_',
  schema: SCATTER,
  mutates: ['x'],
  meta(args) {
    exactScatterSpec('scatter_', args);
    expectWritable('scatter_', args.x);
    return [];
  },
  launches: (args) => storeRowLaunch(args) ?? writeLaunches(args, args.x),
});

const scatter = register({
  name: 'scatter',
  schema: SCATTER,
  meta: (args) => exactScatterSpec('scatter', args),
  sharding: indexSharding,
  launches(args, out) {
    const [{ x, index, src }, own] = [args, scatterLaunches(args, out)];
    return isByRow(args) ? fusible(own, () => placingMember(x, index, src, out)) : own;
  },
  saves: ['index'],
  backward: (grad, { dim, index }, needs) => ({
    x: needs.x && grad.scatter(dim, index, 0),
    src: needs.src && grad.gather(dim, index),
  }),
});

const SCALAR_FUNCTIONS = { prod: 'mul', amax: 'maximum', amin: 'minimum' } as const;

/** What leaves any value of `dtype` as it is. */
function neutralOf(reduce: Exclude<Reduction, 'mean'>, dtype: DType): number {
  const [least, largest] = isInteger(dtype)
    ? RANGES[dtype]
    : dtype === 'bool'
      ? [0, 1]
      : [-Infinity, Infinity];
  return { sum: 0, prod: 1, amax: least, amin: largest }[reduce];
}

const accumulatorOf = (dtype: DType): DType => (isFloating(dtype) ? 'float32' : 'int32');

/** Like `scatterReduce` below, it gives float32 or int32, which it accumulates in. */
const scatterAdd = register({
  name: 'scatterAdd',
  schema: SCATTER,
  meta: (args) => ({
    shape: exactScatterSpec('scatterAdd', args).shape,
    dtype: accumulatorOf(args.x.dtype),
  }),
  sharding: indexSharding,
  launches: (args, out) => scatterLaunches(args, out, 'add'),
  saves: ['index'],
  backward: (grad, { dim, index }, needs) => ({
    x: grad,
    src: needs.src && grad.gather(dim, index),
  }),
});

const scatterReduce = register({
  name: 'scatterReduce',
  schema: { ...SCATTER, reduce: oneOf('prod', 'amax', 'amin') },
  meta: (args) => ({
    shape: exactScatterSpec('scatterReduce', args).shape,
    dtype: accumulatorOf(args.x.dtype),
  }),
  sharding: indexSharding,
  launches: (args, out) => scatterLaunches(args, out, SCALAR_FUNCTIONS[args.reduce]),
  saves: ['x', 'index', 'src', 'out'],
  backward(grad, { x, dim, index, src, reduce, out }): { x: Tensor; src: Tensor } {
    const read = (tensor: Tensor): Tensor => tensor.gather(dim, index);
    const count = (start: Tensor, flags: Tensor): Tensor =>
      scatterAdd({ x: start, dim, index, src: flags });
    if (reduce === 'prod') {
      // Each factor gets the product of the others, which a zero must not be divided out of.
      const [isZero, ones] = [src.eq(0), constantLike(src, 1, x.shape)];
      const factors = where(isZero, 1, src);
      const zeros = count(constantLike(isZero, 0, x.shape), isZero);
      const scaled = grad.mul(scatterReduce({ x: ones, dim, index, src: factors, reduce }));
      return {
        x: where(zeros.gt(0), 0, scaled),
        src: where(read(zeros).gt(isZero), 0, read(scaled.mul(x)).div(factors)),
      };
    }
    // Equal winners share the gradient.
    const [stays, wins] = [x.eq(out), src.eq(read(out))];
    const share = grad.div(count(stays, wins));
    return { x: where(stays, share, 0), src: where(wins, read(share), 0) };
  },
});

export type Reduction = 'sum' | 'prod' | 'mean' | 'amax' | 'amin';

export interface ScatterReduceOptions {
  /** With false, an element that gets any value does not count its own. */
  includeSelf?: boolean;
}

function reduceInto(
  name: string,
  given: Indexing<Tensor> & { src: Tensor },
  reduce: Reduction,
  includeSelf: boolean,
): Tensor {
  const { x, dim, index } = given;
  dimOf(name, x, dim);
  scatterSpec(name, given);
  const combine = reduce === 'mean' ? 'sum' : reduce;
  return temporaries(() => {
    const src = covered(given.src, index);
    const start = includeSelf ? x : x.scatter(dim, index, neutralOf(combine, x.dtype));
    const args = { x: start, dim, index, src };
    const total =
      combine === 'sum' ? scatterAdd(args) : scatterReduce({ ...args, reduce: combine });
    if (reduce !== 'mean') return total.to(x.dtype);
    const own = constantLike(index, Number(includeSelf), x.shape);
    const counts = own.scatterAdd(dim, index, constantLike(index, 1)).clamp(1);
    return (isFloating(x.dtype) ? total.div(counts) : total.floorDiv(counts)).to(x.dtype);
  });
}

function operandsOf(
  name: string,
  given: Indexing<Tensor> & { src: Operand },
): Indexing<Tensor> & { src: Tensor } {
  const { x, dim, index } = given;
  dimOf(name, x, dim);
  expectIndex(name, given);
  expectHeld(name, 'src', expect(name, 'src', given.src, KINDS.operand), x.dtype);
  const src = typeof given.src === 'number' ? constantLike(x, given.src, index.shape) : given.src;
  scatterSpec(name, { x, dim, index, src });
  return { x, dim, index, src: covered(src, index) };
}

/** `scatter_`, with the name that its errors have. */
export function scatterAs(
  name: string,
  x: Tensor,
  dim: number,
  index: Tensor,
  src: Operand,
): Tensor {
  temporaries(() => {
    const args = operandsOf(name, { x, dim, index, src });
    const overlaps = [index, args.src].some(({ storage }) => storage.serial === x.storage.serial);
    if (overlaps || x.sharding || isTracked(name, x, src))
      return void replaceWith(name, x, [src], (before) => scatter({ ...args, x: before }));
    expectNotCopy(name, x);
    expectWritable(name, x);
    withMode({ grad: false }, () => scatterInPlace(args));
  });
  return x;
}

function readReduction(name: string, reduce: unknown, options: unknown): [Reduction, boolean] {
  const { includeSelf = true } = readOptions(name, options, { includeSelf: KINDS.boolean });
  return [
    expect(name, 'reduce', reduce, oneOf('sum', 'prod', 'mean', 'amax', 'amin')),
    includeSelf,
  ];
}

declare module '../../core/tensor' {
  interface Tensor {
    /** For dim 1, `out[i][j] = this[i][index[i][j]]`. */
    gather(dim: number, index: Tensor): Tensor;
    /** A copy in which, for dim 1, `out[i][index[i][j]] = src[i][j]`. Among repeated indices the last wins on the CPU and under `setDeterministic`, and otherwise any. */
    scatter(dim: number, index: Tensor, src: Operand): Tensor;
    scatter_(dim: number, index: Tensor, src: Operand): this;
    /**
     * A `scatter` that adds, in float32 for floats. A GPU adds in any order, unless
     * `setDeterministic` is on, when it uses one thread for each line. On the CPU, every scatter
     * uses one thread.
     */
    scatterAdd(dim: number, index: Tensor, src: Tensor): Tensor;
    scatterAdd_(dim: number, index: Tensor, src: Tensor): this;
    scatterReduce(
      dim: number,
      index: Tensor,
      src: Tensor,
      reduce: Reduction,
      options?: ScatterReduceOptions,
    ): Tensor;
    scatterReduce_(
      dim: number,
      index: Tensor,
      src: Tensor,
      reduce: Reduction,
      options?: ScatterReduceOptions,
    ): this;
  }
}

defineMethods({
  gather(dim, index) {
    return takeAlong({ x: this, dim, index: indexOperand('gather', 'index', index, this) });
  },
  scatter(dim, index, src) {
    return temporaries(() => scatter(operandsOf('scatter', { x: this, dim, index, src })));
  },
  scatter_(dim, index, src) {
    return scatterAs('scatter_', this, dim, index, src);
  },
  scatterAdd(dim, index, src) {
    return reduceInto('scatterAdd', { x: this, dim, index, src }, 'sum', true);
  },
  scatterAdd_(dim, index, src) {
    return replaceWith('scatterAdd_', this, [src], (x) =>
      reduceInto('scatterAdd_', { x, dim, index, src }, 'sum', true),
    );
  },
  scatterReduce(dim, index, src, reduce, options) {
    const how = readReduction('scatterReduce', reduce, options);
    return reduceInto('scatterReduce', { x: this, dim, index, src }, ...how);
  },
  scatterReduce_(dim, index, src, reduce, options) {
    const how = readReduction('scatterReduce_', reduce, options);
    return replaceWith('scatterReduce_', this, [src], (x) =>
      reduceInto('scatterReduce_', { x, dim, index, src }, ...how),
    );
  },
});
