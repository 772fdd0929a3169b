// Views: ops that give another layout of the same memory. They launch nothing, and leave no node in a graph.
import { badArgument, FlashtraceError, formatShape } from '../../backend/errors';
import { MAX_RANK, type Layout, type Shape } from '../../backend/view';
import { check, expect, KINDS } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import type { Spec } from '../../core/dispatch/registry';
import { copiedBy } from '../../core/guards/lost-writes';
import { temporaries } from '../../core/scope';
import { axis, broadcastsTo, broadcastView, countOf, viewStrides } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { broadcasting, numbered, type Labels } from '../sharding/labels';
import { alongDim, byDims, type Dims } from '../sharding/rules';
import { cat } from './joins';

function viewSpec(
  x: Tensor,
  { shape, strides = x.strides, offset = x.offset }: Partial<Layout> & { shape: Shape },
): Spec {
  return { dtype: x.dtype, shape, strides, offset };
}

const SIZES = check<Shape>(
  `an array of at most ${MAX_RANK} whole numbers, each -1 or more`,
  (value) =>
    KINDS.ints.test(value) && value.length <= MAX_RANK && value.every((size) => size >= -1),
);

/** Fills in a size of -1. */
function resolve(where: string, x: Tensor, shape: Shape): Shape {
  const inferred = x.numel() / countOf(shape.filter((size) => size !== -1));
  const unknown = shape.indexOf(-1);
  const full = unknown >= 0 && Number.isInteger(inferred) ? shape.with(unknown, inferred) : shape;
  if (!full.includes(-1) && countOf(full) === x.numel()) return full;
  const expected = `one for the ${x.numel()} elements of ${formatShape(x.shape)}, with at most one -1`;
  throw badArgument(where, 'shape', expected, shape, 'SHAPE_MISMATCH');
}

/** For an op that gives `x` the `shape` that its argument of that name stands for. */
function reshaping(shape: Shape, labels: Labels, out: Labels): Dims<{ x: Tensor; shape: Shape }> {
  return {
    args: { x: labels },
    out,
    run: ({ call, splitOf }) =>
      call({ shape: shape.map((size, dim) => size / (splitOf(out[dim])?.ranks.length ?? 1)) }),
  };
}

/** The dim of `shape` that inherits a split of `dim`: it has as many elements before it, and divides evenly. */
function splitDimAfter(x: Tensor, dim: number, shape: Shape): number | undefined {
  const before = countOf(x.shape.slice(0, dim));
  const starts = [...shape.keys()].filter((at) => countOf(shape.slice(0, at)) === before);
  const successor = x.shape[dim] === 1 ? starts.at(0) : starts.at(-1);
  const parts = x.sharding?.[dim]?.ranks.length;
  return successor !== undefined && parts && shape[successor] % parts === 0 ? successor : undefined;
}

const view = register({
  name: 'view',
  schema: { x: 'tensor', shape: SIZES },
  aliases: 'x',
  meta({ x, shape: given }) {
    const shape = resolve('view', x, given);
    const strides = viewStrides(x, shape);
    if (strides) return viewSpec(x, { shape, strides });
    throw new FlashtraceError(
      'SHAPE_MISMATCH',
      `view: ${formatShape(x.shape)} with strides ${formatShape(x.strides)} cannot be seen as ${formatShape(shape)} without a copy. Use reshape(), or contiguous() first`,
    );
  },
  sharding: byDims(({ x, shape: given }) => {
    const shape = resolve('view', x, given);
    const successors = x.shape.map((_, dim) => splitDimAfter(x, dim, shape));
    return reshaping(shape, successors, numbered(shape));
  }),
  backward: (grad, { x }) => ({ x: grad.reshape(x.shape) }),
});

const permute = register({
  name: 'permute',
  schema: { x: 'tensor', dims: 'ints' },
  aliases: 'x',
  meta({ x, dims: given }) {
    const dims = given.map((dim) => axis('permute', 'each of dims', dim, x.ndim));
    if (dims.length !== x.ndim || new Set(dims).size !== x.ndim) {
      throw badArgument('permute', 'dims', `each of the tensor's ${x.ndim} dims once`, given);
    }
    return viewSpec(x, {
      shape: dims.map((dim) => x.shape[dim]),
      strides: dims.map((dim) => x.strides[dim]),
    });
  },
  sharding: byDims(({ x, dims }) => {
    const labels = numbered(x.shape);
    return { args: { x: labels }, out: dims.map((dim) => labels.at(dim)) };
  }),
  backward: (grad, { dims }) => ({
    x: grad.permute(
      dims.map((_, place) => dims.findIndex((dim) => dim === place || dim === place - dims.length)),
    ),
  }),
});

function expandedShape(x: Tensor, given: Shape): Shape {
  return given.map((size, dim) =>
    size === -1 ? (x.shape[dim - given.length + x.ndim] ?? -1) : size,
  );
}

const expand = register({
  name: 'expand',
  schema: { x: 'tensor', shape: SIZES },
  aliases: 'x',
  meta({ x, shape: given }) {
    const shape = expandedShape(x, given);
    if (broadcastsTo(x.shape, shape) && !shape.includes(-1))
      return viewSpec(x, broadcastView(x, shape));
    throw badArgument(
      'expand',
      'shape',
      `one that ${formatShape(x.shape)} broadcasts to`,
      given,
      'SHAPE_MISMATCH',
    );
  },
  sharding: byDims(({ x, shape: given }) => {
    const shape = expandedShape(x, given);
    return reshaping(shape, broadcasting(x.shape, shape), numbered(shape));
  }),
  backward: (grad) => ({ x: grad }),
});

function part(x: Tensor, dim: number, start: number, length: number): Spec {
  const shape = x.shape.with(dim, length);
  // An empty part must not point past the storage.
  return viewSpec(x, {
    shape,
    offset: x.offset + (countOf(shape) === 0 ? 0 : start * x.strides[dim]),
  });
}

const narrow = register({
  name: 'narrow',
  schema: { x: 'tensor', dim: 'int', start: 'int', length: 'size' },
  aliases: 'x',
  meta({ x, dim: given, start, length }) {
    const dim = axis('narrow', 'dim', given, x.ndim);
    const size = x.shape[dim];
    const first = start < 0 ? start + size : start;
    if (first >= 0 && first + length <= size) return part(x, dim, first, length);
    throw badArgument(
      'narrow',
      '[start, length]',
      `within the ${size} of dim ${dim}`,
      [start, length],
      'SHAPE_MISMATCH',
    );
  },
  sharding: alongDim,
  backward(grad, { x, dim, start, length }): { x: Tensor } {
    if (grad.requiresGrad) {
      // A history cannot follow a write to a view.
      const size = x.shape.at(dim) ?? 0;
      const before = start < 0 ? start + size : start;
      const zeros = (count: number): Tensor => grad.newFull([], 0).expand(x.shape.with(dim, count));
      return { x: cat([zeros(before), grad, zeros(size - before - length)], dim) };
    }
    const whole = grad.newFull(x.shape, 0);
    whole.narrow(dim, start, length).copy_(grad);
    return { x: whole };
  },
});

/** Each part is an object on JavaScript's heap, and running out of that ends the process. */
function partCount(where: string, count: number): number {
  if (count <= 2 ** 20) return count;
  throw badArgument(where, 'the number of parts', 'at most 2^20 (use narrow())', count);
}

// One node for all the parts, so that the gradient is one join and not a padded sum for each.
const split = register({
  name: 'split',
  schema: { x: 'tensor', sizes: 'ints', dim: 'int' },
  aliases: 'x',
  meta({ x, sizes, dim: given }) {
    const dim = axis('split', 'dim', given, x.ndim);
    let end = 0;
    const parts = sizes.map((size) => part(x, dim, (end += size) - size, size));
    if (end === x.shape[dim] && sizes.every((size) => size >= 0)) return parts;
    throw badArgument(
      'split',
      'sizes',
      `sizes that add up to the ${x.shape[dim]} of dim ${dim}`,
      sizes,
      'SHAPE_MISMATCH',
    );
  },
  sharding: alongDim,
  backward: (grads, { out, dim }) => ({
    x: cat(
      grads.map(
        (grad, i) => grad ?? (grads.find(Boolean) ?? out[i]).newFull([], 0).expand(out[i].shape),
      ),
      dim,
    ),
  }),
});

declare module '../../core/tensor' {
  interface Tensor {
    /** Never copies. One size may be -1. */
    view(shape: Shape): Tensor;
    /**
     * Returns a view where one exists, and otherwise a copy, which `fill_`, `zero_` and `copy_`
     * refuse.
     */
    reshape(shape: Shape): Tensor;
    flatten(startDim?: number, endDim?: number): Tensor;
    transpose(a: number, b: number): Tensor;
    permute(dims: readonly number[]): Tensor;
    /** Repeats dims of size 1, and adds leading ones. A size of -1 stays as it is. */
    expand(shape: Shape): Tensor;
    narrow(dim: number, start: number, length: number): Tensor;
    /** One index of a dim, without that dim. */
    select(dim: number, index: number): Tensor;
    /**
     * Views of one size (the last may be shorter), or of each of several sizes. There may be up to
     * 2²⁰.
     */
    split(sizes: number | readonly number[], dim?: number): Tensor[];
    /** A view for each index of `dim` (0), without that dim. There may be up to 2²⁰. */
    unbind(dim?: number): Tensor[];
    /** Drops `dim` if its size is 1; with no `dim`, every such dim. */
    squeeze(dim?: number): Tensor;
    unsqueeze(dim: number): Tensor;
  }
}

defineMethods({
  view(shape) {
    return view({ x: this, shape });
  },
  reshape(given) {
    const shape = resolve('reshape', this, expect('reshape', 'shape', given, SIZES));
    // The strides are a shard's, and say nothing of the whole shape.
    const isViewable = this.sharding ? this.isContiguous() : viewStrides(this, shape);
    return isViewable
      ? this.view(shape)
      : copiedBy(
          'reshape or flatten',
          temporaries(() => this.clone().view(shape)),
        );
  },
  flatten(startDim = 0, endDim = -1) {
    const rank = Math.max(this.ndim, 1);
    const [start, end] = [
      axis('flatten', 'startDim', startDim, rank),
      axis('flatten', 'endDim', endDim, rank) + 1,
    ];
    if (end <= start)
      throw badArgument('flatten', 'endDim', `no less than startDim, ${startDim}`, endDim);
    return this.reshape(
      this.shape.toSpliced(start, end - start, countOf(this.shape.slice(start, end))),
    );
  },
  transpose(a, b) {
    const [first, second] = [
      axis('transpose', 'a', a, this.ndim),
      axis('transpose', 'b', b, this.ndim),
    ];
    return this.permute(
      this.shape.map((_, dim) => (dim === first ? second : dim === second ? first : dim)),
    );
  },
  permute(dims) {
    return permute({ x: this, dims });
  },
  expand(shape) {
    return expand({ x: this, shape });
  },
  narrow(dim, start, length) {
    return narrow({ x: this, dim, start, length });
  },
  select(dim, index) {
    const size = this.shape[axis('select', 'dim', dim, this.ndim)];
    if (expect('select', 'index', index, KINDS.int) < -size || index >= size) {
      const expected = `within the ${size} of dim ${dim}`;
      throw badArgument('select', 'index', expected, index, 'INDEX_OUT_OF_RANGE');
    }
    return temporaries(() => this.narrow(dim, index, 1).squeeze(dim));
  },
  split(sizes, dim = 0) {
    if (typeof sizes !== 'number') return split({ x: this, sizes, dim });
    const total = this.shape[axis('split', 'dim', dim, this.ndim)];
    const length = Math.max(Math.ceil(total / expect('split', 'size', sizes, KINDS.count)), 1);
    return this.split(
      Array.from({ length: partCount('split', length) }, (_, i) =>
        Math.min(sizes, total - i * sizes),
      ),
      dim,
    );
  },
  unbind(dim = 0) {
    const count = partCount('unbind', this.shape[axis('unbind', 'dim', dim, this.ndim)]);
    const ones = new Array<number>(count).fill(1);
    return temporaries(() => this.split(ones, dim).map((slice) => slice.squeeze(dim)));
  },
  squeeze(given) {
    const only = given === undefined ? undefined : axis('squeeze', 'dim', given, this.ndim);
    return this.view(this.shape.filter((size, dim) => size !== 1 || dim !== (only ?? dim)));
  },
  unsqueeze(dim) {
    return this.view(this.shape.toSpliced(axis('unsqueeze', 'dim', dim, this.ndim + 1), 0, 1));
  },
});
