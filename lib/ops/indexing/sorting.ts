// Sorting, top-k and searching. NaN counts as larger than every number.
import { badArgument, formatShape } from '../../backend/errors';
import { expectShape, KINDS, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { fitsInt32, isFloating } from '../../core/dtype';
import { temporaries } from '../../core/scope';
import { axis, sameShape } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { eachPoint } from '../../ir/launch';
import { apply, fold, int, load, select, store, type Scalar, type Term } from '../../ir/trace';
import { arange, full } from '../creation';
import { numbered } from '../sharding/labels';
import { alongDim, byDims } from '../sharding/rules';
import { registerBody } from '../shared/bodies';
import type { Operand } from '../shared/elementwise';
import { aroundDim, lines, prepareLines } from '../shared/lines';
import { dimOf, expectLayout, indexOperand, operand } from '../shared/operands';
import { scatterSum } from './lookup';

function isBelow(a: Scalar, b: Scalar): Scalar {
  return a.exact && b.exact ? a.lt(b) : a.lt(b).logicalOr(b.ne(b).logicalAnd(a.eq(a)));
}

/** How many of the places up to `length`, which is at most `most`, come before the first that fails. */
function bisect(length: Term, most: number, holds: (place: Scalar) => Scalar): Scalar {
  const bits = 32 - Math.clz32(most);
  const top = int(2 ** Math.max(bits - 1, 0));
  const [count] = fold(bits, [int(0)], (turn, found) => {
    const more = found.add(apply('bitwiseRightShift', top, turn));
    return [select(more.le(length).logicalAnd(int(holds(more.sub(1)))), more, found)];
  });
  return count;
}

/** Merges each pair of sorted runs of `width`. An element finds its place by bisecting the other run. */
const mergeRuns = register({
  name: 'mergeRuns',
  schema: { keys: 'tensor', indices: 'tensor', dim: 'size', width: 'count', descending: 'boolean' },
  meta({ keys, indices, dim, width }) {
    expectShape('mergeRuns', 'indices', indexOperand('mergeRuns', 'indices', indices), keys.shape);
    if (width >= keys.shape[axis('mergeRuns', 'dim', dim, keys.ndim)])
      throw badArgument('mergeRuns', 'width', "less than the dim's size", width);
    return [keys, indices].map(({ shape, dtype }) => ({ shape, dtype }));
  },
  sharding: byDims(({ keys, dim }) => {
    const labels = numbered(keys.shape, dim);
    return { args: { keys: labels, indices: labels }, out: labels };
  }),
  launches: ({ keys, indices, dim, width, descending }, [sorted, order]) =>
    eachPoint(keys.shape, (at) => {
      const key = load(keys, at);
      const run = at[dim].truncDiv(width);
      const isSecond = apply('bitwiseAnd', run, 1);
      const start = apply('bitwiseXor', run, 1).mul(width);
      const length = int(keys.shape[dim]).sub(start).minimum(width);
      const before = bisect(length, width, (place) => {
        const other = load(keys, at.with(dim, start.add(place)));
        const [low, high] = descending ? [key, other] : [other, key];
        // Among equals, those of the first run go first.
        return select(isSecond, isBelow(high, low).eq(0), isBelow(low, high));
      });
      const place = at.with(dim, at[dim].sub(isSecond.mul(width)).add(before));
      store(sorted, place, key);
      store(order, place, load(indices, at));
    }),
});

/** `argsort` in passes that each have a thread for every element. */
export function mergeSorted(x: Tensor, dim: number, descending: boolean): Tensor {
  const { shape, device } = x;
  const places = arange(shape[dim], { device }).view(
    shape.map((size, d) => (d === dim ? size : 1)),
  );
  let [keys, indices] = [x.detach(), places.expand(shape)];
  for (let width = 1; width < shape[dim]; width *= 2) {
    const spent = [keys, indices];
    [keys, indices] = mergeRuns({ keys, indices, dim, width, descending });
    for (const tensor of spent) tensor.dispose();
  }
  return indices.contiguous();
}

/** The CPU's `topk` is a stable, descending sort, and does less work in all. */
function rankSorted(x: Tensor, dim: number, descending: boolean): Tensor {
  const length = x.shape[dim];
  if (descending) return x.detach().topk(length, { dim }).indices;
  return rankSorted(x.detach().flip(dim), dim, true)
    .flip(dim)
    .neg()
    .add(length - 1);
}

export interface SortOptions {
  descending?: boolean;
  /** Changes nothing, since every sort is stable. */
  stable?: boolean;
}

function argsort(name: string, x: Tensor, given: number, options: unknown): Tensor {
  const { descending = false } = readOptions(name, options, {
    descending: KINDS.boolean,
    stable: KINDS.boolean,
  });
  const dim = dimOf(name, x, given);
  return temporaries(() => (x.device === 'cpu' ? rankSorted : mergeSorted)(x, dim, descending));
}

const searchOp = registerBody({
  name: 'searchsorted',
  schema: { sorted: 'tensor', values: 'tensor', right: 'boolean' },
  meta({ sorted, values }) {
    const rows = sorted.shape.slice(0, -1);
    const fits =
      sorted.ndim === 1 || (sorted.ndim > 1 && sameShape(rows, values.shape.slice(0, -1)));
    const expected = `a vector, or of shape ${formatShape(values.shape)} but for the last dim`;
    expectLayout('searchsorted', 'sorted', sorted, fits, expected);
    return { shape: values.shape, dtype: 'int32' };
  },
  sharding: byDims(({ sorted, values }) => ({
    args: { sorted: numbered(sorted.shape, -1), values: numbered(values.shape) },
    out: numbered(values.shape),
  })),
  body({ sorted, values, right }, at) {
    const [row, length] = [at.slice(0, sorted.shape.length - 1), sorted.shape.at(-1) as number];
    const value = load(values, at);
    return bisect(length, length, (place) => {
      const entry = load(sorted, [...row, place]);
      return right ? isBelow(value, entry).eq(0) : isBelow(entry, value);
    });
  },
});

/** For each value, the first place along the last dim of `sorted` that keeps its order; with `right`, the last. */
export function searchsorted(
  sorted: Tensor,
  values: Operand,
  options?: { right?: boolean },
): Tensor {
  const { right = false } = readOptions('searchsorted', options, { right: KINDS.boolean });
  const { device } = operand('searchsorted', 'sorted', sorted);
  if (typeof values !== 'number') return searchOp({ sorted, values, right });
  const dtype = isFloating(sorted.dtype) ? sorted.dtype : fitsInt32(values) ? 'int32' : 'float32';
  return temporaries(() =>
    searchOp({ sorted, values: full([], values, { dtype, device }), right }),
  );
}

const topk = register({
  name: 'topk',
  schema: { x: 'tensor', k: 'size', dim: 'int' },
  prepare: prepareLines('topk'),
  meta({ x, k, dim }) {
    const [, length] = aroundDim(x, dim);
    if (k > length) throw badArgument('topk', 'k', `at most the dim's size, ${length}`, k);
    const shape = x.shape.with(dim, k);
    return [
      { shape, dtype: x.dtype },
      { shape, dtype: 'int32' as const },
    ];
  },
  sharding: alongDim,
  launches: ({ x, k, dim }, [values, indices]) => ({
    kernel: 'TopK',
    x: lines(x, dim),
    values,
    indices,
    k,
  }),
  saves: ['out'],
  backward([grad], { x, k, dim, out: [, chosen] }) {
    const [outer, length, inner] = aroundDim(x, dim);
    const { device } = x;
    const shape = [outer, k, inner];
    const indices = [
      arange(outer, { device }).view([outer, 1, 1]),
      chosen.view(shape),
      arange(inner, { device }),
    ];
    const places = { indices, shape: [outer, length, inner], distinct: true };
    return { x: grad && scatterSum({ rows: grad.reshape(shape), ...places }).view(x.shape) };
  },
});

declare module '../../core/tensor' {
  interface Tensor {
    /** Along `dim` (the last). It is stable, and NaN counts as the largest. */
    sort(dim?: number, options?: SortOptions): { values: Tensor; indices: Tensor };
    argsort(dim?: number, options?: SortOptions): Tensor;
    /** The `k` largest along `dim` (the last), largest first. */
    topk(k: number, options?: { dim?: number }): { values: Tensor; indices: Tensor };
  }
}

defineMethods({
  sort(dim = -1, options) {
    return temporaries(() => {
      const indices = argsort('sort', this, dim, options);
      return { values: this.gather(dim, indices), indices };
    });
  },
  argsort(dim = -1, options) {
    return argsort('argsort', this, dim, options);
  },
  topk(k, options) {
    const { dim = -1 } = readOptions('topk', options, { dim: KINDS.int });
    const [values, indices] = topk({ x: this, k, dim });
    return { values, indices };
  },
});
