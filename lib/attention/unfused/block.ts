// Attention for a block of queries, in ordinary float32 ops. Its tensors broadcast to
// [batch, heads, rows, keys], with packed sequences as a batch of one.
import type { Tensor } from '../../core/tensor';
import { where } from '../../ops/pointwise/binary';
import { arange, full } from '../../ops/creation';
import type { AttentionLayout } from '../layout';
import type { InputName } from '../mods/expression';
import { MASKING_BIAS } from '../mods/problem';
import { MAX_FUSED_DIM, sizesOf, type Problem } from '../problem';
import { keptScores } from './dropout';
import { evaluate } from './mods';

/** A problem, with the random state that its forward op gave. */
export type Dropping = Problem & { readonly rngState?: Tensor };

type Positions = Record<Exclude<InputName, 'score'>, Tensor> & {
  readonly inSequence: Tensor;
  /** Whether the query lies in a sequence, and the key in that one. */
  readonly exists: Tensor;
};

const KEEP = { keepdim: true };

/** A block's first query, and its number of queries. */
export interface Rows {
  readonly start: number;
  readonly rows: number;
}

/** How many scores a block is to have: a CPU's should stay in its cache, and a GPU's fill the device. */
const BLOCK_SCORES = { cpu: 2 ** 18, gpu: 2 ** 24 };
const LEAST_ROWS = 32;

export function blocksOf(problem: Problem): Rows[] {
  const { batch, sequences, heads, queries, keys } = sizesOf(problem);
  if (sequences * keys === 0) return [];
  const fitting = BLOCK_SCORES[problem.q.device === 'cpu' ? 'cpu' : 'gpu'] / (batch * heads * keys);
  // For dropout's mask, a block's rows are the head dim of a launch.
  const rows = Math.min(Math.max(Math.floor(fitting), LEAST_ROWS), MAX_FUSED_DIM);
  return Array.from({ length: Math.ceil(queries / rows) }, (_, i) => ({
    start: i * rows,
    rows: Math.min(rows, queries - i * rows),
  }));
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
  const inSequence = query.ge(0).and(query.lt(height));
  const isTopLeft = problem.topLeft || problem.causal === 'top-left';
  return {
    ...{ sequence, head: along(1, heads), firstQuery, firstKey },
    // A mod is given no negative position.
    ...{ query: query.maximum(0), key: key.maximum(0) },
    diagonal: isTopLeft ? constant(0) : width.sub(height),
    inSequence,
    exists: inSequence.and(key.ge(0).and(key.lt(width))),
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

/** Each result is `[batch, heads, rows, …]`, and is computed only if it is asked for. */
export interface BlockResults {
  readonly out: () => Tensor;
  readonly lse: () => Tensor;
  readonly lseResidual: () => Tensor;
  /** `lse` less a constant, and finite for a row that sees no key. */
  readonly logTotal: () => Tensor;
  /** The block's part of a tensor that is laid out like q. */
  readonly rowsOf: (x: Tensor) => Tensor;
}

export function attendBlock(problem: Dropping, block: Rows): BlockResults {
  const { layout, sinks, dropout, rngState } = problem;
  const { batch, heads, keys } = sizesOf(problem);
  const { start, rows } = block;
  const at = positionsOf(problem, block);
  // What lies outside every sequence may be NaN.
  const hasGaps = Boolean(problem.cuSeqlensQ ?? problem.kvLengths ?? problem.kvStarts);
  const used = (x: Tensor, dim: number): Tensor =>
    (hasGaps ? where(at.exists.sum(dim).gt(0).unsqueeze(3), x, 0) : x).to('float32');
  const rowsOf = (x: Tensor): Tensor => used(byHeads(x, layout).narrow(2, start, rows), 3);
  const [k, v] = [problem.k, problem.v].map((x) => used(byHeads(x, layout), 2));
  /** The heads that share a key head are more rows of one product. */
  const times = (x: Tensor, y: Tensor): Tensor =>
    x.reshape([batch, y.shape[1], -1, x.shape[3]]).matmul(y).view([batch, heads, rows, y.shape[3]]);

  const q = rowsOf(problem.q).mul(problem.scale ?? 1 / Math.sqrt(k.shape[3]));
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
  // A packed row outside every sequence has no sink either, and its gradient may be NaN.
  const isEmpty = (): Tensor => sum.eq(0).or(at.inSequence.not());
  const lse = (): Tensor => total.log().add(shift);
  return {
    out: () => where(at.inSequence, times(weights, v).div(total), 0),
    lse: () => where(isEmpty(), -Infinity, lse()),
    lseResidual: () => where(isEmpty(), 0, shift.sub(lse()).add(total.log())).detach(),
    logTotal: () => total.log(),
    rowsOf,
  };
}
