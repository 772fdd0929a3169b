// Products by groups of rows, whose sizes stay on the device. The two ops are each other's derivatives.
import { viewOf, type View } from '../../backend/view';
import { expectDtype, expectShape } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { broadcastView } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import { constantLike } from '../creation';
import { dense } from '../layout/copies';
import { byDims } from '../sharding/rules';
import { expectLayout, floatOperand, indexOperand, laidOutLike } from '../shared/operands';
import { lowered } from '../shared/precision';

const batched = (matrix: View): View => broadcastView(matrix, [1, ...matrix.shape]);

/** Gives the count of groups. */
function expectGrouped(name: string, x: Tensor, offsets: Tensor): number {
  expectLayout(name, 'x', x, floatOperand(name, 'x', x).ndim === 2, '[rows, k]');
  const isList = indexOperand(name, 'offsets', offsets, x).ndim === 1 && offsets.numel() > 0;
  expectLayout(name, 'offsets', offsets, isList, "a vector of one or more groups' ends");
  return offsets.numel();
}

const multiplyGroups = register({
  name: 'groupedMatmul',
  schema: { x: 'tensor', weights: 'tensor', offsets: 'tensor', bias: 'tensor?' },
  prepare: ({ x, weights, offsets, bias }) => ({
    x: lowered(x),
    weights: lowered(weights),
    offsets: dense(offsets),
    bias: dense(lowered(bias)),
  }),
  meta({ x, weights, offsets, bias }) {
    const name = 'groupedMatmul';
    const [groups, [rows, k], [, , n]] = [expectGrouped(name, x, offsets), x.shape, weights.shape];
    const fits = weights.ndim === 3 && weights.shape[0] === groups && weights.shape[1] === k;
    expectLayout(name, 'weights', weights, fits, `[${groups}, ${k}, n], for ${groups} offsets`);
    expectDtype(name, 'weights', weights, x.dtype, 'x');
    if (bias) expectShape(name, 'bias', bias, [groups, n]);
    if (bias) expectDtype(name, 'bias', bias, x.dtype, 'x');
    return { shape: [rows, n], dtype: x.dtype };
  },
  sharding: byDims(({ bias }) => {
    // Each rank would add the bias to its part of a sum.
    const inner = bias ? undefined : 'inner';
    return {
      args: { x: [undefined, inner], weights: [undefined, inner, 'n'], bias: [undefined, 'n'] },
      out: [undefined, 'n'],
      sums: inner,
      gathers: 'lowered',
    };
  }),
  launches: ({ x, weights, offsets, bias }, out) => ({
    kernel: 'GroupedMatmul',
    a: batched(x),
    b: weights,
    bias,
    ends: offsets,
    out,
  }),
  saves: (needs) => ['offsets', needs.x && 'weights', needs.weights && 'x'],
  backward(
    grad,
    { x, weights, offsets },
    needs,
  ): Partial<Record<'x' | 'weights' | 'bias', Tensor | false>> {
    const summed = (left: Tensor, right: Tensor): Tensor =>
      sumGroups({ x: left, y: right, offsets });
    return {
      x: needs.x && multiplyGroups({ x: grad, weights: weights.transpose(1, 2), offsets }),
      weights: needs.weights && laidOutLike(weights, x, grad, summed),
      bias: needs.bias && summed(constantLike(grad, 1, [grad.shape[0], 1]), grad).squeeze(1),
    };
  },
});

/** For each group, the transpose of its rows of `x` times its rows of `y`. */
const sumGroups = register({
  name: 'groupedOuterSum',
  schema: { x: 'tensor', y: 'tensor', offsets: 'tensor' },
  prepare: ({ offsets }) => ({ offsets: dense(offsets) }),
  meta({ x, y, offsets }) {
    const name = 'groupedOuterSum';
    const [groups, [rows, k]] = [expectGrouped(name, x, offsets), x.shape];
    expectLayout(name, 'y', y, y.ndim === 2 && y.shape[0] === rows, `[${rows}, n]`);
    expectDtype(name, 'y', y, x.dtype, 'x');
    return { shape: [groups, k, y.shape[1]], dtype: x.dtype };
  },
  sharding: byDims(() => ({
    args: { x: [undefined, 'k'], y: [undefined, 'n'] },
    out: [undefined, 'k', 'n'],
  })),
  launches: ({ x, y, offsets }, out) => ({
    kernel: 'GroupedMatmul',
    a: batched(viewOf(x, { shape: x.shape.toReversed(), strides: x.strides.toReversed() })),
    b: batched(y),
    ends: offsets,
    out,
  }),
  saves: (needs) => ['offsets', needs.x && 'y', needs.y && 'x'],
  backward: (grad, { x, y, offsets }, needs): Partial<Record<'x' | 'y', Tensor | false>> => ({
    x: needs.x && multiplyGroups({ x: y, weights: grad.transpose(1, 2), offsets }),
    y: needs.y && multiplyGroups({ x, weights: grad, offsets }),
  }),
});

/**
 * Multiplies each group of the rows of `x`, `[rows, k]`, by its own matrix of `weights`,
 * `[groups, k, n]`, and adds its row of `bias`, `[groups, n]`. `offsets` is int32 `[groups]`: the row
 * at which each group ends. Rows after the last group give zeros.
 *
 * It reads nothing to the host, in either pass, and a row's result depends on no other row. A GPU first
 * copies an operand whose rows are not multiples of 8 elements.
 */
export function groupedMatmul(x: Tensor, weights: Tensor, offsets: Tensor, bias?: Tensor): Tensor {
  return multiplyGroups({ x, weights, offsets, bias });
}
