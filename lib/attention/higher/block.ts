// Attention for a block of queries, in ordinary float32 ops. Its tensors broadcast to
// [batch, heads, rows, keys], with packed sequences as a batch of one.
import type { Tensor } from '../../core/tensor';
import { where } from '../../ops/pointwise/binary';
import { arange, full } from '../../ops/creation';
import type { AttentionLayout } from '../layout';
import type { InputName } from '../mods/expression';
import { MASKING_BIAS } from '../mods/problem';
import { sizesOf, type Problem } from '../problem';
import { keptScores } from './dropout';
import { evaluate } from './mods';

/** A problem, with the gradients of its results. */
export type Weighted = Problem & {
  readonly dOut?: Tensor;
  readonly dLse?: Tensor;
  readonly rngState?: Tensor;
};

type Positions = Record<Exclude<InputName, 'score'>, Tensor> & {
  /** Whether the query lies in a sequence, and the key in that one. */
  readonly exists: Tensor;
};

const KEEP = { keepdim: true };

/** A block's first query, and its number of queries. */
export interface Rows {
  readonly start: number;
  readonly rows: number;
}

function positionsOf(problem: Problem, { start, rows }: Rows): Positions {
  const { batch, sequences, heads, queries, keys } = sizesOf(problem);
  const { cuSeqlensQ, cuSeqlensKv, kvLengths, kvStarts } = problem;
  const { device } = problem.q;
  const along = (dim: number, size: number): Tensor =>
    arange(size, { device }).view([1, 1, 1, 1].with(dim, size));
  const constant = (value: number): Tensor => full([], value, { dtype: 'int32', device });
  const token = along(2, rows).add(start);
  const sequence = cuSeqlensQ
    ? token
        .ge(cuSeqlensQ.narrow(0, 1, sequences))
        .sum(3, KEEP)
        .minimum(sequences - 1)
    : along(0, batch);
  const spanOf = (offsets: Tensor | undefined, length: number): [Tensor, Tensor] => {
    if (!offsets) return [constant(0), constant(length)];
    const first = offsets.at(sequence);
    return [first, offsets.at(sequence.add(1)).sub(first)];
  };
  const [[firstQuery, height], [begin, room]] = [
    spanOf(cuSeqlensQ, queries),
    spanOf(cuSeqlensKv, keys),
  ];
  const skipped = kvStarts?.at(sequence) ?? 0;
  const [firstKey, width] = [begin.add(skipped), (kvLengths?.at(sequence) ?? room).sub(skipped)];
  const [query, key] = [token.sub(firstQuery), along(3, keys).sub(firstKey)];
  const isTopLeft = problem.topLeft || problem.causal === 'top-left';
  return {
    ...{ sequence, head: along(1, heads), firstQuery, firstKey },
    // A mod is given no negative position.
    ...{ query: query.maximum(0), key: key.maximum(0) },
    diagonal: isTopLeft ? constant(0) : width.sub(height),
    exists: query
      .ge(0)
      .and(query.lt(height))
      .and(key.ge(0).and(key.lt(width))),
  };
}

function visibleOf(problem: Problem, at: Positions, apart: Tensor, { start, rows }: Rows): Tensor {
  const { causal, window: [left, right] = [-1, -1], segmentIdsQ, segmentIdsKv, maskMod } = problem;
  const { batch, keys } = sizesOf(problem);
  let visible = at.exists;
  if (left >= 0) visible = visible.and(apart.ge(-Math.min(left, 2 ** 30)));
  if (causal || right >= 0) visible = visible.and(apart.le(causal ? 0 : Math.min(right, 2 ** 30)));
  if (segmentIdsQ && segmentIdsKv) {
    const ids = segmentIdsQ.narrow(-1, start, rows).reshape([batch, 1, rows, 1]);
    visible = visible.and(ids.eq(segmentIdsKv.reshape([batch, 1, 1, keys])));
  }
  return maskMod
    ? visible.and(evaluate(maskMod, problem.maskTensors ?? [], at, visible).ne(0))
    : visible;
}

/** From the scaled products, with -∞ for the keys that a query does not see. */
function scoresOf(problem: Problem, at: Positions, products: Tensor, block: Rows): Tensor {
  const { softcap, alibiSlopes, bias, scoreMod } = problem;
  const apart = at.key.sub(at.query).sub(at.diagonal);
  let visible = visibleOf(problem, at, apart, block);
  let score = softcap ? products.div(softcap).tanh().mul(softcap) : products;
  if (alibiSlopes) score = score.sub(alibiSlopes.at(at.sequence, at.head).mul(apart.abs()));
  if (bias) {
    const term = (bias.shape.at(-2) ?? 1) > 1 ? bias.narrow(-2, block.start, block.rows) : bias;
    if (term.dtype !== 'bool') score = score.add(term);
    visible = visible.and(term.dtype === 'bool' ? term : term.to('float32').ge(MASKING_BIAS));
  }
  if (scoreMod) score = evaluate(scoreMod, problem.scoreTensors ?? [], { ...at, score }, visible);
  return where(visible, score, -Infinity).expand(products.shape);
}

function byHeads(x: Tensor, layout: AttentionLayout = 'bshd'): Tensor {
  if (layout === 'bhsd') return x;
  return (layout === 'thd' ? x.unsqueeze(0) : x).transpose(1, 2);
}

/** The block's share of the sum of `dOut * out` and `dLse * lse`, whose gradients are the backward pass's. */
export function weightedResults(problem: Weighted, block: Rows): Tensor {
  const { layout, sinks, dropout, rngState, dOut, dLse } = problem;
  const { batch, heads, keys } = sizesOf(problem);
  const { start, rows } = block;
  const at = positionsOf(problem, block);
  // What lies outside every sequence may be NaN.
  const hasGaps = Boolean(problem.cuSeqlensQ ?? problem.kvLengths ?? problem.kvStarts);
  const used = (x: Tensor, dim: number): Tensor =>
    (hasGaps ? where(at.exists.sum(dim).gt(0).unsqueeze(3), x, 0) : x).to('float32');
  const ofRows = (x: Tensor): Tensor => used(byHeads(x, layout).narrow(2, start, rows), 3);
  const [k, v] = [problem.k, problem.v].map((x) => used(byHeads(x, layout), 2));
  /** The heads that share a key head are more rows of one product. */
  const times = (x: Tensor, y: Tensor): Tensor =>
    x.reshape([batch, y.shape[1], -1, x.shape[3]]).matmul(y).view([batch, heads, rows, y.shape[3]]);

  const q = ofRows(problem.q).mul(problem.scale ?? 1 / Math.sqrt(k.shape[3]));
  const scores = scoresOf(problem, at, times(q, k.transpose(2, 3)), block);
  const sink = sinks?.view([heads, 1, 1]);
  const largest = scores
    .detach()
    .max(3, KEEP)
    .maximum(sink?.detach() ?? -Infinity);
  const shift = where(largest.eq(-Infinity), 0, largest);
  let weights = scores.sub(shift).exp();
  const sum = weights.sum(3, KEEP).add(sink?.sub(shift).exp() ?? 0);
  const total = where(sum.eq(0), 1, sum);
  if (dropout && rngState) {
    const kept = keptScores(problem, rngState, start, rows).expand([batch, heads, rows, keys]);
    weights = where(kept, weights.mul(dropout < 1 ? 1 / (1 - dropout) : 0), 0);
  }
  const ofOut = dOut && times(weights, v).div(total).mul(ofRows(dOut)).sum();
  const ofLse =
    dLse &&
    total
      .log()
      .mul(dLse.narrow(-1, start, rows).unsqueeze(-1))
      .sum();
  return (ofOut && ofLse ? ofOut.add(ofLse) : (ofOut ?? ofLse)) as Tensor;
}
