// Reductions that are written in sums and extremes. Floats are reduced in float32.
import { badArgument } from '../../backend/errors';
import { expect, expectTensor, KINDS, numberThat, readOptions } from '../../core/checks';
import { temporaries } from '../../core/scope';
import { countOf } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { where } from '../pointwise/binary';
import { commonDtype, commonShape, floating } from '../shared/elementwise';
import { DIMS, dimsOf, floatOperand, operand } from '../shared/operands';
import { widened } from '../shared/precision';
import type { Dims, ReduceOptions } from './reduce';

const KEEP = { keepdim: true };

/** `compute` gives a result that keeps the reduced dims, and is told how many elements each stands for. */
function reduced(
  name: string,
  x: Tensor,
  given: Dims | undefined,
  keepdim: boolean | undefined,
  compute: (dims: number[], count: number) => Tensor,
): Tensor {
  const dims = dimsOf(name, 'dim', given ?? [...x.shape.keys()], x.ndim);
  return temporaries(() => {
    const result = compute(dims, countOf(dims.map((dim) => x.shape[dim])));
    return keepdim ? result : result.view(x.shape.filter((_, dim) => !dims.includes(dim)));
  });
}

function statistic(
  name: string,
  x: Tensor,
  given: Dims | undefined,
  keepdim: boolean | undefined,
  compute: (values: Tensor, dims: number[], count: number) => Tensor,
): Tensor {
  const dtype = widened(floatOperand(name, 'the tensor', x).dtype);
  return reduced(name, x, given, keepdim, (dims, count) =>
    compute(x.to('float32'), dims, count).to(dtype),
  );
}

/** `x` to the power 1 / `p`, with a gradient of 0 at 0. */
function rootOf(x: Tensor, p: number): Tensor {
  const isZero = x.eq(0);
  const safe = where(isZero, 1, x);
  return where(isZero, p > 0 ? 0 : Infinity, p === 2 ? safe.sqrt() : safe.pow(1 / p));
}

/** The powers of a line's values stay between 2 to the minus this and 2 to this, which leaves room for their sum. */
const SAFE_EXPONENT = 80;

/** What to divide each line by, so that its largest power neither overflows nor vanishes: mostly 1. */
function unitOf(x: Tensor, p: number, dims: number[]): Tensor {
  const dominant = x.detach().abs()[p > 0 ? 'max' : 'min'](dims, KEEP);
  const exponent = dominant.log2().abs();
  return where(exponent.gt(SAFE_EXPONENT / Math.abs(p)).and(exponent.lt(Infinity)), dominant, 1);
}

/**
 * Each line and its 2-norm, in units of at least `least`. A product costs less than a quotient, and
 * each unit has a normal reciprocal.
 */
function inUnits(
  x: Tensor,
  dims: number[],
  least: number,
): Record<'scaled' | 'length' | 'unit', Tensor> {
  const unit = unitOf(x, 2, dims).clamp(Math.max(least, 2 ** -126), 2 ** 126);
  const scaled = x.mul(unit.reciprocal());
  return { scaled, length: rootOf(scaled.square().sum(dims, KEEP), 2), unit };
}

function normOf(x: Tensor, p: number, dims: number[], count: number): Tensor {
  // Its gradient is 0, as that of `sign` is.
  if (p === 0) return where(x.isnan(), 1, x.sign().abs()).sum(dims, KEEP);
  if (p === 1 || count === 0) return x.abs().sum(dims, KEEP);
  if (!Number.isFinite(p)) return x.abs()[p > 0 ? 'max' : 'min'](dims, KEEP);
  if (p === 2) {
    const { length, unit } = inUnits(x, dims, 0);
    return length.mul(unit);
  }
  const unit = unitOf(x, p, dims);
  return rootOf(rootOf(x.div(unit).abs(), 1 / p).sum(dims, KEEP), p).mul(unit);
}

const ORDER = numberThat('a number other than NaN', (p) => !Number.isNaN(p));

export interface NormalizeOptions {
  /** The norm's order: 2 by default. */
  p?: number;
  /** 1 by default. */
  dim?: number | readonly number[];
  /** The least norm to divide by: 1e-12 by default. */
  eps?: number;
}

/** Divides `x` by its norm along `dim`. */
export function normalize(x: Tensor, options?: NormalizeOptions): Tensor {
  const spec = { p: ORDER, dim: DIMS, eps: KINDS.nonNegative };
  const { p = 2, dim = 1, eps = 1e-12 } = readOptions('normalize', options, spec);
  return statistic(
    'normalize',
    expectTensor('normalize', 'x', x),
    dim,
    true,
    (values, dims, count) => {
      if (p !== 2 || count === 0) return values.div(normOf(values, p, dims, count).clamp(eps));
      const { scaled, length, unit } = inUnits(values, dims, Math.min(eps, 1));
      return scaled.mul(length.clamp(unit.reciprocal().mul(eps)).reciprocal());
    },
  );
}

/** Along `dim` (1), after broadcasting. Each norm counts as at least `eps` (1e-8). */
export function cosineSimilarity(
  x: Tensor,
  y: Tensor,
  options?: { dim?: number; eps?: number },
): Tensor {
  const name = 'cosineSimilarity';
  const { dim = 1, eps = 1e-8 } = readOptions(name, options, {
    dim: KINDS.int,
    eps: KINDS.nonNegative,
  });
  const shape = commonShape(name, [floatOperand(name, 'x', x), floatOperand(name, 'y', y, x)]);
  dimsOf(name, 'dim', dim, shape.length);
  return temporaries(() => {
    const [a, b] = [x, y].map((z) => normalize(z.to('float32').expand(shape), { dim, eps }));
    return a.mul(b).sum(dim, { dtype: widened(commonDtype([x, y])) });
  });
}

export interface VarianceOptions extends ReduceOptions {
  /** Taken from the count that divides the sum: 1 by default. */
  correction?: number;
}

declare module '../../core/tensor' {
  interface Tensor {
    var(dim?: Dims, options?: VarianceOptions): Tensor;
    std(dim?: Dims, options?: VarianceOptions): Tensor;
    /** The vector norm of order `p` (2), which may be 0 or infinite. */
    norm(p?: number | null, dim?: Dims, options?: ReduceOptions): Tensor;
    logsumexp(dim: Dims, options?: ReduceOptions): Tensor;
    /** Whether any element is other than 0. */
    any(dim?: Dims, options?: ReduceOptions): Tensor;
    all(dim?: Dims, options?: ReduceOptions): Tensor;
  }
}

const REDUCE_OPTIONS = { keepdim: KINDS.boolean };

for (const name of ['var', 'std']) {
  defineMethods({
    [name](this: Tensor, dim?: Dims, options?: VarianceOptions) {
      const spec = { ...REDUCE_OPTIONS, correction: KINDS.finite };
      const { keepdim, correction = 1 } = readOptions(name, options, spec);
      return statistic(name, this, dim, keepdim, (x, dims, count) => {
        const deviations = x.sub(x.mean(dims, KEEP));
        const divisor = Math.max(count - correction, 0);
        const varianceOf = (d: Tensor): Tensor => d.square().sum(dims, KEEP).div(divisor);
        if (name === 'var' || count === 0) return varianceOf(deviations);
        // In units of the largest deviation, the squares neither overflow nor vanish.
        const largest = deviations.detach().abs().max(dims, KEEP);
        const unit = where(largest.eq(0), 1, largest);
        return rootOf(varianceOf(deviations.div(unit)), 2).mul(unit);
      });
    },
  });
}

for (const [name, extreme] of [
  ['any', 'max'],
  ['all', 'min'],
] as const) {
  defineMethods({
    [name](this: Tensor, dim?: Dims, options?: ReduceOptions) {
      const { keepdim } = readOptions(name, options, REDUCE_OPTIONS);
      return reduced(name, operand(name, 'the tensor', this), dim, keepdim, (dims, count) => {
        const flags = this.dtype === 'bool' ? this : this.ne(0);
        if (count > 0) return flags[extreme](dims, KEEP);
        return flags.sum(dims, KEEP).eq(name === 'all' ? 0 : 1);
      });
    },
  });
}

defineMethods({
  norm(order, dim, options) {
    const { keepdim } = readOptions('norm', options, REDUCE_OPTIONS);
    const p = expect('norm', 'p', order ?? 2, ORDER);
    return statistic('norm', this, dim, keepdim, (x, dims, count) => {
      if (count > 0 || (p >= 0 && p < Infinity)) return normOf(x, p, dims, count);
      throw badArgument(
        'norm',
        'the tensor',
        'one with something to choose from',
        this,
        'SHAPE_MISMATCH',
      );
    });
  },
  logsumexp(dim, options) {
    const { keepdim } = readOptions('logsumexp', options, REDUCE_OPTIONS);
    return temporaries(() => {
      const real = this.to(floating(operand('logsumexp', 'the tensor', this).dtype));
      return statistic('logsumexp', real, dim, keepdim, (x, dims, count) => {
        const largest = count > 0 ? x.detach().max(dims, KEEP) : undefined;
        const shift = largest ? where(largest.isinf(), 0, largest) : 0;
        return x.sub(shift).exp().sum(dims, KEEP).log().add(shift);
      });
    });
  },
});
