// Rearranging and repeating elements.
import { badArgument, formatShape } from '../../backend/errors';
import type { Shape } from '../../backend/view';
import { expect, expectTensor, KINDS, oneOf, readOptions } from '../../core/checks';
import { listOf } from '../../core/dispatch/arguments';
import { temporaries } from '../../core/scope';
import { axis, countOf } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { int, load } from '../../ir/trace';
import { arange } from '../creation';
import { checkedBelow } from '../shared/bounds';
import { searchsorted } from '../indexing/sorting';
import { numbered } from '../sharding/labels';
import { byDims } from '../sharding/rules';
import { registerBody } from '../shared/bodies';
import { type Operand } from '../shared/elementwise';
import { dimOf, dimsOf, expectLayout, indexOperand, operand } from '../shared/operands';
import { unshared } from './copies';
import { cat } from './joins';
import { diagonalsOf } from './windows';

const flip = registerBody({
  name: 'flip',
  schema: { x: 'tensor', dims: 'ints' },
  meta: ({ x, dims }) => (dimsOf('flip', 'dims', dims, x.ndim), { shape: x.shape, dtype: x.dtype }),
  sharding: byDims(({ x, dims }) => {
    const labels = numbered(x.shape, ...dims);
    return { args: { x: labels }, out: labels };
  }),
  body({ x, dims }, at) {
    const flipped = dimsOf('flip', 'dims', dims, at.length);
    return load(
      x,
      at.map((i, dim) => (flipped.includes(dim) ? int(x.shape[dim] - 1).sub(i) : i)),
    );
  },
  backward: (grad, { dims }): { x: Tensor } => ({ x: flip({ x: grad, dims }) }),
});

/** `times` copies of `dim`: one after another if `at` is `dim`, and interleaved if it is the next. */
function repeated(x: Tensor, dim: number, at: number, times: number): Tensor {
  if (times === 1) return x;
  const [outer, inner] = [x.shape.slice(0, at), x.shape.slice(at)].map(countOf);
  const copies = x.reshape([outer, 1, inner]).expand([outer, times, inner]).clone();
  return copies.view(x.shape.with(dim, x.shape[dim] * times));
}

function interleaved(x: Tensor, dim: number, repeats: Tensor, outputSize?: number): Tensor {
  const size = x.shape[dim];
  const fits = repeats.ndim <= 1 && [1, size].includes(repeats.numel());
  expectLayout('repeatInterleave', 'repeats', repeats, fits, `a count for each of the ${size}`);
  const ends = checkedBelow(repeats, 2 ** 31 - 1)
    .expand([size])
    .cumsum(0);
  const total = outputSize ?? (size > 0 ? Number(ends.select(0, -1).item()) : 0);
  // Too large an `outputSize` is an index past the end, and too small a one an end past it.
  const bounded = checkedBelow(ends, total + 1);
  return x.indexSelect(
    dim,
    searchsorted(bounded, arange(total, { device: x.device }), { right: true }),
  );
}

function triangle(name: string, x: Tensor, diagonal: number, hides: 'gt' | 'lt'): Tensor {
  expectLayout(
    name,
    'the tensor',
    x,
    operand(name, 'the tensor', x).ndim >= 2,
    'of rank 2 or more',
  );
  const [rows, columns] = x.shape.slice(-2);
  const edge = Math.max(Math.min(expect(name, 'diagonal', diagonal, KINDS.int), columns), -rows);
  return temporaries(() => x.maskedFill(diagonalsOf(x)[hides](edge), 0));
}

/** Views of the vectors that all have one shape, with a dim for each. With 'xy' the first two dims swap. */
export function meshgrid(
  tensors: readonly Tensor[],
  options?: { indexing?: 'ij' | 'xy' },
): Tensor[] {
  const { indexing } = readOptions('meshgrid', options, { indexing: oneOf('ij', 'xy') });
  const shape = expect('meshgrid', 'tensors', tensors, KINDS.tensors).map((tensor, i) => {
    expectLayout('meshgrid', `tensors[${i}]`, tensor, tensor.ndim <= 1, 'a vector');
    return tensor.numel();
  });
  return temporaries(() =>
    tensors.map((tensor, i) => {
      const grid = tensor.view(shape.map((size, dim) => (dim === i ? size : 1))).expand(shape);
      return indexing === 'xy' && shape.length > 1 ? grid.transpose(0, 1) : grid;
    }),
  );
}

type OneOrMore = number | readonly number[];

declare module '../../core/tensor' {
  interface Tensor {
    /** At most `chunks` views of one size along `dim` (0). The last may be shorter. */
    chunk(chunks: number, dim?: number): Tensor[];
    /** A view with `dim` split into `sizes`, of which one may be -1. */
    unflatten(dim: number, sizes: Shape): Tensor;
    /** A view with these dims in other places, and the rest in their order. */
    movedim(source: OneOrMore, destination: OneOrMore): Tensor;
    /** A copy, tiled so many times along each dim. Extra counts add leading dims. */
    repeat(repeats: Shape): Tensor;
    /** Repeats each slice of `dim`, or each element. With a tensor of counts it breaks a graph, unless told the `outputSize`. */
    repeatInterleave(
      repeats: Operand,
      dim?: number | null,
      options?: { outputSize?: number },
    ): Tensor;
    flip(dims: OneOrMore): Tensor;
    /** Moves elements on, and those past the end to the start; with no `dims`, in the flattened tensor. */
    roll(shifts: OneOrMore, dims?: OneOrMore): Tensor;
    /** Zeroes what lies above a diagonal (0) of the last two dims. */
    tril(diagonal?: number): Tensor;
    /** Zeroes what lies below it. */
    triu(diagonal?: number): Tensor;
  }
}

defineMethods({
  chunk(chunks, dim = 0) {
    const size = this.shape[axis('chunk', 'dim', dim, this.ndim)];
    expect('chunk', 'chunks', chunks, KINDS.count);
    if (size > 0) return this.split(Math.ceil(size / chunks), dim);
    if (chunks > 2 ** 20) throw badArgument('chunk', 'chunks', 'at most 2^20', chunks);
    return this.split(new Array<number>(chunks).fill(0), dim);
  },
  unflatten(given, sizes) {
    const dim = axis('unflatten', 'dim', given, this.ndim);
    const size = this.shape[dim];
    const known = countOf(expect('unflatten', 'sizes', sizes, KINDS.ints).filter((n) => n !== -1));
    const parts = sizes.map((n, i) => (i === sizes.indexOf(-1) ? size / known : n));
    if (parts.length > 0 && KINDS.shape.test(parts) && countOf(parts) === size)
      return this.view(this.shape.toSpliced(dim, 1, ...parts));
    const expected = `sizes that multiply to the ${size} of dim ${dim}, with at most one -1`;
    throw badArgument('unflatten', 'sizes', expected, sizes, 'SHAPE_MISMATCH');
  },
  movedim(source, destination) {
    const from = dimsOf('movedim', 'source', source, this.ndim);
    const to = dimsOf('movedim', 'destination', destination, this.ndim);
    if (from.length !== to.length)
      throw badArgument('movedim', 'destination', 'a dim for each of source', destination);
    const rest = [...this.shape.keys()].filter((dim) => !from.includes(dim));
    let next = 0;
    return this.permute(this.shape.map((_, place) => from[to.indexOf(place)] ?? rest[next++]));
  },
  repeat(repeats) {
    const added = expect('repeat', 'repeats', repeats, KINDS.shape).length - this.ndim;
    if (added < 0)
      throw badArgument(
        'repeat',
        'repeats',
        `a count for each dim of ${formatShape(this.shape)}`,
        repeats,
      );
    return temporaries(() => {
      const x = this.expand([...new Array<number>(added).fill(1), ...this.shape]);
      return unshared(
        repeats.reduceRight((tiled, times, dim) => repeated(tiled, dim, dim, times), x),
        this,
      );
    });
  },
  repeatInterleave(repeats, given, options) {
    const name = 'repeatInterleave';
    const { outputSize } = readOptions(name, options, { outputSize: KINDS.size });
    return temporaries(() => {
      const x = given === undefined || given === null ? this.flatten() : this;
      const dim = dimOf(name, x, given ?? 0);
      if (typeof repeats !== 'number')
        return interleaved(x, dim, indexOperand(name, 'repeats', repeats, x), outputSize);
      const total = x.shape[dim] * expect(name, 'repeats', repeats, KINDS.size);
      if (total !== (outputSize ?? total))
        throw badArgument(name, 'outputSize', `${total}`, outputSize);
      return unshared(repeated(x, dim, dim + 1, repeats), this);
    });
  },
  flip(dims) {
    return flip({ x: this, dims: listOf(dims) });
  },
  roll(shifts, dims) {
    const amounts = expect('roll', 'shifts', listOf(shifts), KINDS.ints);
    const along = dims === undefined ? [0] : expect('roll', 'dims', listOf(dims), KINDS.ints);
    if (amounts.length !== along.length)
      throw badArgument('roll', 'shifts', `one for each of ${along.length} dims`, shifts);
    return temporaries(() => {
      let x = dims === undefined ? this.flatten() : expectTensor('roll', 'the tensor', this);
      along.forEach((dim, i) => {
        const size = x.shape[axis('roll', 'each of dims', dim, x.ndim)];
        const moved = size > 0 ? ((amounts[i] % size) + size) % size : 0;
        x = cat(x.split([size - moved, moved], dim).reverse(), dim);
      });
      return unshared(x.view(this.shape), this);
    });
  },
  tril(diagonal = 0) {
    return triangle('tril', this, diagonal, 'gt');
  },
  triu(diagonal = 0) {
    return triangle('triu', this, diagonal, 'lt');
  },
});
