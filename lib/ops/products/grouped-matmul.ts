import { expectDtype, expectShape } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { temporaries } from '../../core/scope';
import { broadcastView } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import { arange } from '../creation';
import { checkedBelow } from '../shared/bounds';
import { searchsorted } from '../indexing/sorting';
import { dense } from '../layout/copies';
import { pad } from '../layout/padding';
import { where } from '../pointwise/binary';
import { isTracked } from '../pointwise/in-place';
import { expectLayout, floatOperand, indexOperand } from '../shared/operands';
import { lowered } from '../shared/precision';

interface Operands {
  readonly x: Tensor;
  readonly weights: Tensor;
  readonly offsets: Tensor;
  readonly bias?: Tensor;
}

function expectOperands({ x, weights, offsets, bias }: Operands): void {
  const name = 'groupedMatmul';
  expectLayout(name, 'x', x, floatOperand(name, 'x', x).ndim === 2, '[rows, k]');
  const [, k] = x.shape;
  const [groups, depth, n] = floatOperand(name, 'weights', weights, x).shape;
  const fits = weights.ndim === 3 && groups > 0 && depth === k;
  expectLayout(name, 'weights', weights, fits, `[groups, ${k}, n], with at least one group`);
  const isList = indexOperand(name, 'offsets', offsets, x).ndim === 1 && offsets.numel() === groups;
  expectLayout(name, 'offsets', offsets, isList, `a vector of the ends of the ${groups} groups`);
  if (bias !== undefined)
    expectShape(name, 'bias', floatOperand(name, 'bias', bias, x), [groups, n]);
}

/** Each row has the bits that `linear` gives it. */
const multiplyGroups = register({
  name: 'multiplyGroupsOnCpu',
  schema: { x: 'tensor', weights: 'tensor', offsets: 'tensor', bias: 'tensor?' },
  prepare: ({ x, weights, offsets, bias }) => ({
    x: lowered(x),
    weights: lowered(weights),
    offsets: dense(offsets),
    bias: bias && dense(lowered(bias)),
  }),
  meta(args) {
    const { x, weights, bias } = args;
    expectOperands(args);
    expectLayout('multiplyGroupsOnCpu', 'x', x, ['cpu', 'meta'].includes(x.device), 'on the CPU');
    expectDtype('groupedMatmul', 'weights', weights, x.dtype, 'x');
    if (bias) expectDtype('groupedMatmul', 'bias', bias, x.dtype, 'x');
    return { shape: [x.shape[0], weights.shape[2]], dtype: x.dtype };
  },
  launches: ({ x, weights, offsets, bias }, out) => ({
    kernel: 'GroupedMatmul',
    a: broadcastView(x, [1, ...x.shape]),
    b: weights,
    bias,
    ends: offsets,
    out,
  }),
});

/** @internal Whether a grouped product of these tensors is one kernel, with no padding and no copies. */
export const isOneKernel = (tensors: readonly (Tensor | undefined)[]): boolean =>
  tensors.every((t) => !t || (t.device === 'cpu' && !t.sharding && !isTracked('groupedMatmul', t)));

/**
 * Multiplies each group of the rows of `x`, `[rows, k]`, by its own matrix of `weights`,
 * `[groups, k, n]`, and adds its row of `bias`, `[groups, n]`. `offsets` is int32 `[groups]`: the row
 * at which each group ends. Rows after the last group give zeros.
 *
 * It reads nothing to the host. On a GPU, or for a gradient, it runs as one batched product over
 * padded groups, which does up to about twice the arithmetic, and copies the weights up to twice.
 */
export function groupedMatmul(x: Tensor, weights: Tensor, offsets: Tensor, bias?: Tensor): Tensor {
  expectOperands({ x, weights, offsets, bias });
  if (isOneKernel([x, weights, offsets, bias]))
    return multiplyGroups({ x, weights, offsets, bias });
  const [[rows], [groups], { device }] = [x.shape, weights.shape, x];

  // Each group is padded to whole tiles, and the tiles are one batched product. However the rows
  // fall, there are at most twice as many tiles as groups.
  const height = Math.max(Math.ceil(rows / groups / 8) * 8, 8);
  const tiles = Math.floor((rows + groups * (height - 1)) / height);
  return temporaries(() => {
    const ends = checkedBelow(offsets, rows + 1);
    const starts = pad(ends, [1, -1]);
    const counts = checkedBelow(ends.sub(starts), rows + 1)
      .add(height - 1)
      .floorDiv(height);
    const tileEnds = counts.cumsum(0);
    /** How far each group's rows move on. */
    const shifts = tileEnds.sub(counts).mul(height).sub(starts);
    const groupOf = (bounds: Tensor, places: Tensor): Tensor =>
      searchsorted(bounds, places, { right: true }).minimum(groups - 1);

    const owners = groupOf(tileEnds, arange(tiles, { device }));
    const slots = arange(tiles * height, { device }).view([tiles, height]);
    const sources = slots.sub(shifts.at(owners).unsqueeze(1));
    const isUsed = sources.lt(ends.at(owners).unsqueeze(1));
    const padded = pad(lowered(x), [0, 0, 0, 1]).at(where(isUsed, sources, rows));
    const tiled = padded.matmul(lowered(weights).at(owners));
    const products = (bias ? tiled.add(lowered(bias).at(owners).unsqueeze(1)) : tiled).flatten(
      0,
      1,
    );

    const all = arange(rows, { device });
    const isGrouped = all.lt(ends.select(0, -1));
    const places = where(isGrouped, all.add(shifts.at(groupOf(ends, all))), 0);
    return where(isGrouped.unsqueeze(1), products.at(places), 0);
  });
}
