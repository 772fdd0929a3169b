// Max and average pooling, over a view of the input's windows.
import { badArgument } from '../../backend/errors';
import { expect, KINDS, readOptions } from '../../core/checks';
import type { Tensor } from '../../core/tensor';
import { ones } from '../creation';
import { padDim } from '../layout/padding';
import { spanOfWindow } from '../layout/windows';
import { batched, eachDim, extentOf, windowsOf, type Extent, type Window } from './spatial';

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
