// Convolution, over a view of the input's windows.
import { badArgument } from '../../backend/errors';
import type { Shape } from '../../backend/view';
import { check, expectDtype, expectShape, KINDS, readOptions } from '../../core/checks';
import { broadcastShapes, broadcastView, countOf } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import { float, fold, load, type Scalar } from '../../ir/trace';
import { linear } from '../products/matmul';
import { registerBody } from '../shared/bodies';
import { commonShape } from '../shared/elementwise';
import { dimsOf, expectLayout, floatOperand } from '../shared/operands';
import { lowered } from '../shared/precision';
import { batched, eachDim, extentOf, windowsOf, type Extent, type Window } from './spatial';

/** `x.mul(y).sum(dims, { keepdim: true })` for short dims, with no tensor for the products. */
const sumProducts = registerBody({
  name: 'sumProducts',
  schema: { x: 'tensor', y: 'tensor', dims: 'shape', dtype: 'dtype' },
  meta({ x, y, dims, dtype }) {
    const shape = commonShape('sumProducts', [x, y]);
    dimsOf('sumProducts', 'dims', dims, shape.length);
    return { shape: shape.map((size, dim) => (dims.includes(dim) ? 1 : size)), dtype };
  },
  body({ x, y, dims }, at) {
    const shape = broadcastShapes('sumProducts', [x.shape, y.shape]);
    const [a, b] = [x, y].map((view) => broadcastView(view, shape));
    return fold(countOf(dims.map((dim) => shape[dim])), [float(0)], (turn, sum) => {
      const point: Scalar[] = [...at];
      let rest = turn;
      for (const dim of dims.slice(1).reverse()) {
        const outer = rest.truncDiv(shape[dim]);
        [point[dim], rest] = [rest.sub(outer.mul(shape[dim])), outer];
      }
      if (dims.length > 0) point[dims[0]] = rest;
      return [sum.add(float(load(a, point)).mul(load(b, point)))];
    })[0];
  },
  saves: (needs) => [needs.x && 'y', needs.y && 'x'],
  backward(grad, { x, y }, needs): Record<'x' | 'y', Tensor | false | undefined> {
    // For a filter, the batch is summed here, and the places by the engine.
    const slope = (of: Tensor, other: Tensor): Tensor => {
      const shape = commonShape('sumProducts', [x, y]);
      const isShared = of.ndim < shape.length;
      const dtype = isShared ? 'float32' : of.dtype;
      return sumProducts({ x: grad.expand(shape), y: other, dims: isShared ? [0] : [], dtype });
    };
    return { x: needs.x && slope(x, y), y: needs.y && slope(y, x) };
  },
});

/** Each output channel has one input channel, which is too little for a matrix product. */
function depthwise(windows: Tensor, weight: Tensor, rank: number): Tensor {
  const taps = weight.shape.slice(2);
  const filters = weight.view([weight.shape[0], ...taps.map(() => 1), ...taps]);
  const dims = taps.map((_, i) => 2 + rank + i);
  const sums = sumProducts({ x: windows, y: filters, dims, dtype: weight.dtype });
  return sums.view(windows.shape.slice(0, 2 + rank));
}

/** Each window becomes a row of a matrix product. */
function byProduct(
  windows: Tensor,
  weight: Tensor,
  bias: Tensor | undefined,
  groups: number,
): Tensor {
  const rank = weight.ndim - 2;
  const places: Shape = [windows.shape[0], ...windows.shape.slice(2, 2 + rank)];
  const [outputs, width] = [weight.shape[0], countOf(weight.shape.slice(1))];
  const rows = windows.movedim(1, 1 + rank).reshape([countOf(places), groups * width]);
  const filters = weight.reshape([outputs, width]);
  if (groups === 1)
    return linear(rows, filters, bias)
      .view([...places, outputs])
      .movedim(-1, 1);
  const products = rows
    .unflatten(1, [groups, width])
    .transpose(0, 1)
    .matmul(filters.unflatten(0, [groups, outputs / groups]).transpose(1, 2));
  const result = products.transpose(0, 1).reshape([...places, outputs]);
  return (bias ? result.add(bias) : result).movedim(-1, 1);
}

export interface ConvOptions {
  stride?: Extent;
  /** Zeros on both sides. With 'same' the result is as large as the input. */
  padding?: Extent | 'same' | 'valid';
  dilation?: Extent;
  groups?: number;
}

export function convOptions(rank: number) {
  const sizes = extentOf(rank, KINDS.size);
  return {
    stride: extentOf(rank, KINDS.count),
    padding: check<Extent | 'same' | 'valid'>(
      `'same', 'valid' or ${sizes.expected}`,
      (value) => value === 'same' || value === 'valid' || sizes.test(value),
    ),
    dilation: extentOf(rank, KINDS.count),
    groups: KINDS.count,
  };
}

function convolve(
  rank: number,
  given: { x: Tensor; weight: Tensor; bias?: Tensor | null },
  options: unknown,
): Tensor {
  const name = `conv${rank}d`;
  const {
    stride = 1,
    padding = 0,
    dilation = 1,
    groups = 1,
  } = readOptions(name, options, convOptions(rank));
  const [steps, dilations] = [stride, dilation].map((extent) => eachDim(rank, extent));
  if (padding === 'same' && steps.some((step) => step > 1))
    throw badArgument(name, 'stride', "1 with padding 'same'", stride);
  return batched(name, given.x, rank, (input) => {
    const x = lowered(input);
    const weight = lowered(floatOperand(name, 'weight', given.weight, x));
    const bias = (given.bias ?? undefined) && lowered(floatOperand(name, 'bias', given.bias, x));
    const [outputs, inputs, ...taps] = weight.shape;
    const channels = x.shape[1];
    const fits =
      taps.length === rank &&
      !taps.includes(0) &&
      inputs * groups === channels &&
      outputs % groups === 0;
    const expected = `[a multiple of ${groups}, ${channels} / ${groups} groups, and ${rank} sizes above 0]`;
    expectLayout(name, 'weight', weight, fits, expected);
    expectDtype(name, 'weight', weight, x.dtype, 'x');
    if (bias) expectShape(name, 'bias', bias, [outputs]);
    if (bias) expectDtype(name, 'bias', bias, x.dtype, 'x');

    const windows = windowsOf(
      name,
      x,
      taps.map((size, i): Window => {
        const both =
          padding === 'same'
            ? (size - 1) * dilations[i]
            : padding === 'valid'
              ? 0
              : 2 * eachDim(rank, padding)[i];
        const before = Math.floor(both / 2);
        return { size, step: steps[i], dilation: dilations[i], before, after: both - before };
      }),
    );
    if (groups === 1 || groups !== channels || outputs !== channels)
      return byProduct(windows, weight, bias, groups);
    const sums = depthwise(windows, weight, rank);
    return bias ? sums.add(bias.view([outputs, ...taps.map(() => 1)])) : sums;
  });
}

/** `x` is `[batch, channels, length]`, and `weight` `[outChannels, channels / groups, size]`. */
export function conv1d(
  x: Tensor,
  weight: Tensor,
  bias?: Tensor | null,
  options?: ConvOptions,
): Tensor {
  return convolve(1, { x, weight, bias }, options);
}

/**
 * `x` is `[batch, channels, height, width]`, and `weight` is
 * `[outChannels, channels / groups, rows, columns]`. Unless the convolution is depthwise, the
 * windows are copied into the rows of a matrix product, which takes memory.
 */
export function conv2d(
  x: Tensor,
  weight: Tensor,
  bias?: Tensor | null,
  options?: ConvOptions,
): Tensor {
  return convolve(2, { x, weight, bias }, options);
}
