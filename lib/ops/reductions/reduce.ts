// Reductions: sums, means and extremes.
import { badArgument } from '../../backend/errors';
import { type DType, type Layout } from '../../backend/view';
import { expectFloating, KINDS, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { holdsFloats, isFloating } from '../../core/dtype';
import { temporaries } from '../../core/scope';
import { countOf } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { where } from '../pointwise/binary';
import { numbered } from '../sharding/labels';
import { byDims } from '../sharding/rules';
import { lines, prepareLines } from '../shared/lines';
import { dimOf, dimsOf, expectLayout, operand } from '../shared/operands';
import { widened } from '../shared/precision';

function total(name: 'sum' | 'mean') {
  const scaleFor = ({ shape }: Layout, dim: number): number =>
    name === 'mean' ? 1 / (shape.at(dim) ?? 1) : 1;
  return register({
    name,
    schema: { x: 'tensor', dim: 'int', dtype: 'dtype?' },
    prepare: prepareLines(name),
    meta({ x, dim, dtype }) {
      if (name === 'mean' || (dtype && isFloating(dtype))) expectFloating(name, 'x', x);
      const natural = isFloating(x.dtype) ? widened(x.dtype) : 'int32';
      if (dtype && dtype !== natural && !isFloating(dtype))
        throw badArgument(name, 'dtype', `floating or ${natural}`, dtype, 'DTYPE_MISMATCH');
      return { shape: x.shape.toSpliced(dim, 1), dtype: dtype ?? natural };
    },
    sharding: byDims(({ x, dim }) => {
      const labels = numbered(x.shape);
      const sums = labels.at(dim);
      return {
        args: { x: labels },
        out: labels.toSpliced(dim, 1),
        sums,
        run({ call, splitOf }) {
          const parts = name === 'mean' && splitOf(sums)?.ranks.length;
          return parts ? (call() as Tensor).div(parts) : call();
        },
      };
    }),
    launches: ({ x, dim }, out) => ({
      kernel: 'Reduce',
      kind: 'sum',
      x: lines(x, dim),
      out,
      scale: scaleFor(x, dim),
    }),
    backward: (grad, { x, dim }) => ({
      x: (name === 'mean' ? grad.mul(scaleFor(x, dim)) : grad)
        .to(x.dtype)
        .unsqueeze(dim)
        .expand(x.shape),
    }),
  });
}

function extreme(name: 'max' | 'min' | 'argmax') {
  return register({
    name,
    schema: { x: 'tensor', dim: 'int' },
    prepare: prepareLines(name),
    meta({ x, dim }) {
      if (x.shape.at(dim) === 0)
        throw badArgument(name, 'x', 'a tensor with something to choose from', x, 'SHAPE_MISMATCH');
      return { shape: x.shape.toSpliced(dim, 1), dtype: name === 'argmax' ? 'int32' : x.dtype };
    },
    sharding: byDims(({ x, dim }) => ({
      args: { x: numbered(x.shape, dim) },
      out: numbered(x.shape).toSpliced(dim, 1),
    })),
    launches: ({ x, dim }, out) => ({
      kernel: 'Reduce',
      kind: name,
      x: lines(x, dim),
      out,
      scale: 1,
    }),
    saves: ['x', 'out'],
    // Equal winners share the gradient. A NaN always wins.
    backward(grad, { x, dim, out }) {
      const winners = x.eq(out.unsqueeze(dim)).or(x.ne(x));
      return { x: where(winners, grad.div(winners.sum(dim)).unsqueeze(dim), 0) };
    },
  });
}

const [sum, mean] = [total('sum'), total('mean')];
const [max, min, argmax] = [extreme('max'), extreme('min'), extreme('argmax')];

export type Dims = number | readonly number[] | null;

export interface ReduceOptions {
  keepdim?: boolean;
}

/** The whole dims go first, so that the ranks have the least to add up. */
function oneByOne(x: Tensor, dims: number[], apply: (x: Tensor, dim: number) => Tensor): Tensor {
  if (dims.length === 0) return x;
  const next = dims.findLast((dim) => !x.sharding?.[dim]) ?? dims[0];
  const rest = dims.filter((dim) => dim !== next).map((dim) => (dim > next ? dim - 1 : dim));
  return oneByOne(apply(x, next), rest, apply);
}

/** Merges the dims to be reduced into one, for an op that takes one. */
export function reduce(
  name: string,
  x: Tensor,
  given: Dims | undefined,
  keepdim: boolean | undefined,
  apply: (x: Tensor, dim: number) => Tensor,
): Tensor {
  x.expectUsable(name, 'the tensor');
  const all = x.shape.map((_, dim) => dim);
  const dims = dimsOf(name, 'dim', given ?? all, x.ndim).sort((a, b) => a - b);
  if (dims.length === 1 && !keepdim) return apply(x, dims[0]);
  const others = all.filter((dim) => !dims.includes(dim));
  const at = dims[0] ?? 0;
  const kept = others.map((dim) => x.shape[dim]);
  const areAdjacent = dims.every((dim, i) => dim === at + i);
  const merged = (): Tensor =>
    (areAdjacent ? x : x.permute(others.toSpliced(at, 0, ...dims))).reshape(
      kept.toSpliced(at, 0, countOf(dims.map((dim) => x.shape[dim]))),
    );
  // Split dims cannot be merged with others.
  const isStepwise = name !== 'argmax' && dims.some((dim) => x.sharding?.[dim]);
  return temporaries(() => {
    const result = isStepwise ? oneByOne(x, dims, apply) : apply(merged(), at);
    if (!keepdim) return result;
    return result.view(x.shape.map((size, dim) => (dims.includes(dim) ? 1 : size)));
  });
}

declare module '../../core/tensor' {
  interface Tensor {
    /** Over all dims unless told which. Floats are summed in float32, bools in int32. An int32 overflow is an error. */
    sum(dim?: Dims, options?: ReduceOptions & { dtype?: DType }): Tensor;
    mean(dim?: Dims, options?: ReduceOptions & { dtype?: DType }): Tensor;
    /** The values only. */
    max(dim?: Dims, options?: ReduceOptions): Tensor;
    min(dim?: Dims, options?: ReduceOptions): Tensor;
    /** The first position of the maximum; with no `dim`, in the flattened tensor. */
    argmax(dim?: number | null, options?: ReduceOptions): Tensor;
    /** The first position of the minimum; with no `dim`, in the flattened tensor. */
    argmin(dim?: number | null, options?: ReduceOptions): Tensor;
  }
}

for (const [name, op] of Object.entries({ sum, mean })) {
  defineMethods({
    [name](this: Tensor, dims?: Dims, options?: unknown) {
      const { keepdim, dtype } = readOptions(name, options, {
        keepdim: KINDS.boolean,
        dtype: KINDS.dtype,
      });
      const total = (whole: Tensor): Tensor =>
        reduce(name, whole, dims, keepdim, (x, dim) => op({ x, dim, dtype }));
      const sumsIntegersAsFloats = dtype && isFloating(dtype) && !holdsFloats(this.dtype);
      return sumsIntegersAsFloats ? temporaries(() => total(this.to('float32'))) : total(this);
    },
  });
}

for (const [name, op] of Object.entries({ max, min, argmax })) {
  defineMethods({
    [name](this: Tensor, dims?: Dims, options?: unknown) {
      const { keepdim } = readOptions(name, options, { keepdim: KINDS.boolean });
      return reduce(name, this, dims, keepdim, (x, dim) => op({ x, dim }));
    },
  });
}

defineMethods({
  argmin(dim, options) {
    readOptions('argmin', options, { keepdim: KINDS.boolean });
    const whole = dim === undefined || dim === null;
    const { shape } = operand('argmin', 'the tensor', this);
    const isEmpty = whole ? shape.includes(0) : shape[dimOf('argmin', this, dim)] === 0;
    expectLayout('argmin', 'the tensor', this, !isEmpty, 'one with something to choose from');
    return temporaries(() =>
      (isFloating(this.dtype) ? this.detach().neg() : this.bitwiseNot()).argmax(dim, options),
    );
  },
});
