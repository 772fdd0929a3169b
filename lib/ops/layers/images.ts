// Pooling, resizing and normalising tensors of the form [batch, channels, ...spatial].
import { badArgument } from '../../backend/errors';
import { check, expect, expectShape, KINDS, oneOf, readOptions } from '../../core/checks';
import { listOf } from '../../core/dispatch/arguments';
import { temporaries } from '../../core/scope';
import { countOf } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import { arange, ones } from '../creation';
import { padDim } from '../layout/padding';
import { spanOfWindow } from '../layout/windows';
import { where } from '../pointwise/binary';
import { expectLayout, floatOperand, operand } from '../shared/operands';
import { widened } from '../shared/precision';
import { batched, eachDim, extentOf, windowsOf, type Extent, type Window } from './convolution';
import { LAYER_NORM_EPS, layerNorm } from './norms';

export interface PoolOptions {
  /** The kernel's size by default. */
  stride?: Extent;
  /** At most half of the kernel's size. */
  padding?: Extent;
  /** Keeps a last window that reaches past the end. */
  ceilMode?: boolean;
}

export interface MaxPoolOptions extends PoolOptions {
  dilation?: Extent;
}

export interface AvgPoolOptions extends PoolOptions {
  /** Whether the padding's zeros count in a mean: true by default. */
  countIncludePad?: boolean;
}

export const KERNEL_SIZE = extentOf(2, KINDS.count);
const POOL_OPTIONS = {
  stride: KERNEL_SIZE,
  padding: extentOf(2, KINDS.size),
  ceilMode: KINDS.boolean,
};
export const MAX_POOL_OPTIONS = { ...POOL_OPTIONS, dilation: KERNEL_SIZE };
export const AVG_POOL_OPTIONS = { ...POOL_OPTIONS, countIncludePad: KINDS.boolean };

function poolWindows(name: string, x: Tensor, kernelSize: Extent, given: MaxPoolOptions): Window[] {
  const { stride = kernelSize, padding = 0, dilation = 1, ceilMode } = given;
  return eachDim(2, expect(name, 'kernelSize', kernelSize, KERNEL_SIZE)).map((size, i) => {
    const [step, before, gap] = [stride, padding, dilation].map((extent) => eachDim(2, extent)[i]);
    if (2 * before > size)
      throw badArgument(name, 'padding', 'at most half of kernelSize', padding);
    const [length, span] = [x.shape[2 + i], spanOfWindow(size, gap)];
    const lastStart = Math.ceil((length + 2 * before - span) / step) * step;
    // A window may not start in the padding after the end.
    const overhangs = ceilMode && lastStart >= 0 && lastStart < length + before;
    const after = overhangs ? lastStart + span - length - before : before;
    return { size, step, dilation: gap, before, after };
  });
}

/** Of equal maxima, the first gets the gradient. */
export function maxPool2d(x: Tensor, kernelSize: Extent, options?: MaxPoolOptions): Tensor {
  const given = readOptions('maxPool2d', options, MAX_POOL_OPTIONS);
  return batched('maxPool2d', x, 2, (images) => {
    const windows = poolWindows('maxPool2d', images, kernelSize, given);
    const values = windowsOf('maxPool2d', images, windows, -Infinity).flatten(-2);
    return values.gather(-1, values.detach().argmax(-1, { keepdim: true })).squeeze(-1);
  });
}

export function avgPool2d(x: Tensor, kernelSize: Extent, options?: AvgPoolOptions): Tensor {
  const { countIncludePad = true, ...given } = readOptions('avgPool2d', options, AVG_POOL_OPTIONS);
  return batched('avgPool2d', x, 2, (images) => {
    const windows = poolWindows('avgPool2d', images, kernelSize, given);
    const sumsOf = (y: Tensor, of: readonly Window[]): Tensor =>
      windowsOf('avgPool2d', y, of).sum([-2, -1], { dtype: 'float32' });
    // What overhangs the padding never counts.
    const counted = windows.reduce(
      (y, { before }, i) => padDim(y, 2 + i, before, before, Number(countIncludePad)),
      ones([1, 1, ...images.shape.slice(2)], { device: x.device }),
    );
    const overhangs = windows.map((w) => ({ ...w, before: 0, after: w.after - w.before }));
    return sumsOf(images, windows).div(sumsOf(counted, overhangs)).to(x.dtype);
  });
}

/** Keys's cubic, with the -0.75 that PyTorch has, at distances from 0 to 2. */
function cubic(distance: Tensor): Tensor {
  const near = distance.mul(1.25).sub(2.25).mul(distance.square()).add(1);
  const far = distance.sub(5).mul(distance).add(8).mul(distance).sub(4).mul(-0.75);
  return where(distance.le(1), near, far);
}

/** For each mode: its count of spatial dims, and the neighbours that it weighs, from the one below. */
const FILTERS = {
  linear: { rank: 1, taps: [0, 1] },
  bilinear: { rank: 2, taps: [0, 1] },
  bicubic: { rank: 2, taps: [-1, 0, 1, 2] },
};

export interface InterpolateOptions {
  /** One of `size` and `scaleFactor` is needed. */
  size?: Extent;
  scaleFactor?: Extent;
  mode?: 'nearest' | keyof typeof FILTERS;
  /** Maps the centres of the corner elements to each other, and not their outer edges. */
  alignCorners?: boolean;
}

const each = (expected: string, test: (value: unknown) => boolean) =>
  check<Extent>(`${expected}, or an array of them`, (value) => [...listOf(value)].every(test));

export const INTERPOLATE_OPTIONS = {
  size: each(KINDS.count.expected, (value) => KINDS.count.test(value)),
  scaleFactor: each('a number above 0', (value) => KINDS.finite.test(value) && value > 0),
  mode: oneOf('nearest', 'linear', 'bilinear', 'bicubic'),
  alignCorners: KINDS.boolean,
};

/** Gives `dim` a new `size`. `scale` is the distance in `x` between neighbours of the result. */
function resized(
  x: Tensor,
  dim: number,
  size: number,
  scale: number,
  options: InterpolateOptions,
): Tensor {
  const { mode = 'nearest', alignCorners } = options;
  const last = x.shape[dim] - 1;
  const read = (places: Tensor): Tensor => x.indexSelect(dim, places.clamp(0, last).to('int32'));
  const places = arange(size, { dtype: 'float32', device: x.device });
  if (mode === 'nearest') return read(places.mul(scale));
  const centres = alignCorners
    ? places.mul(last / Math.max(size - 1, 1))
    : places.add(0.5).mul(scale).sub(0.5);
  const below = centres.floor();
  const fractions = centres.sub(below).view(x.shape.map((_, d) => (d === dim ? size : 1)));
  const terms = FILTERS[mode].taps.map((tap) => {
    const distance = fractions.sub(tap).abs();
    return read(below.add(tap)).mul(mode === 'bicubic' ? cubic(distance) : distance.neg().add(1));
  });
  return terms.reduce((sum, term) => sum.add(term));
}

/** Resizes the dims after `[batch, channels]`. The default mode is 'nearest'. */
export function interpolate(x: Tensor, options: InterpolateOptions): Tensor {
  const name = 'interpolate';
  const given = readOptions(name, options, INTERPOLATE_OPTIONS);
  const { size, scaleFactor, mode = 'nearest', alignCorners } = given;
  const spatial = (mode === 'nearest' ? operand : floatOperand)(name, 'x', x).shape.slice(2);
  const rank = mode === 'nearest' ? Math.max(spatial.length, 1) : FILTERS[mode].rank;
  const fits = spatial.length === rank && !spatial.includes(0);
  expectLayout(
    name,
    'x',
    x,
    fits,
    `[batch, channels, and ${rank} sizes above 0] in mode '${mode}'`,
  );
  if (mode === 'nearest' && alignCorners !== undefined)
    throw badArgument(name, 'alignCorners', "left out in mode 'nearest'", alignCorners);
  const extent = size ?? scaleFactor;
  if (extent === undefined || (size && scaleFactor) || eachDim(rank, extent).length !== rank)
    throw badArgument(name, 'just one of size and scaleFactor', `given, for ${rank} dims`, options);
  return temporaries(() => {
    const result = eachDim(rank, extent).reduce((y, amount, i) => {
      const length = size ? amount : Math.floor(spatial[i] * amount);
      if (length === 0)
        throw badArgument(name, 'scaleFactor', 'one that leaves an element', amount);
      // As in PyTorch, a factor that leaves the size as it is, or for 'nearest' doubles it, does just that.
      const ratio = length / spatial[i];
      const isWhole =
        mode === 'nearest' ? ratio === 1 || ratio === 2 : ratio === 1 && mode !== 'bicubic';
      return resized(y, 2 + i, length, size || isWhole ? spatial[i] / length : 1 / amount, given);
    }, x);
    return result.to(x.dtype);
  });
}

export interface GroupNormOptions {
  /** Each has an element for each channel. */
  weight?: Tensor;
  bias?: Tensor;
  eps?: number;
}

/** Normalises each sample of `[batch, channels, ...]` over each of `numGroups` groups of channels. */
export function groupNorm(x: Tensor, numGroups: number, options?: GroupNormOptions): Tensor {
  const name = 'groupNorm';
  const spec = { weight: KINDS.tensor, bias: KINDS.tensor, eps: KINDS.nonNegative };
  const { weight, bias, eps = LAYER_NORM_EPS } = readOptions(name, options, spec);
  const [batch, channels, ...spatial] = floatOperand(name, 'x', x).shape;
  const fits = channels % expect(name, 'numGroups', numGroups, KINDS.count) === 0;
  expectLayout(name, 'x', x, fits, `[batch, a multiple of ${numGroups} channels, ...]`);
  for (const [key, tensor] of Object.entries({ weight, bias }))
    if (tensor) expectShape(name, key, floatOperand(name, key, tensor, x), [channels]);
  return temporaries(() => {
    const length = (channels / numGroups) * countOf(spatial);
    const groups = x.to('float32').reshape([batch, numGroups, length]);
    const byChannel = (tensor: Tensor): Tensor => tensor.view([channels, ...spatial.map(() => 1)]);
    const normal = layerNorm(groups, [length], { eps }).view(x.shape);
    const scaled = weight ? normal.mul(byChannel(weight)) : normal;
    return (bias ? scaled.add(byChannel(bias)) : scaled).to(widened(x.dtype));
  });
}
