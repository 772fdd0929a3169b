// Attention on float8 tensors that no kernel reads as they are. Ordinary ops convert them, and so
// also carry their gradients.
import { FLOAT8, type DType } from '../backend/view';
import type { Tensor } from '../core/tensor';
import { arange } from '../ops/creation';
import { gather } from '../ops/indexing/lookup';
import { searchsorted } from '../ops/indexing/sorting';
import { where } from '../ops/pointwise/binary';
import { lowered } from '../ops/shared/precision';
import { needsGradient } from './demands';
import { readsFloat8 } from './float8';
import { keyLayout, type AttentionLayout } from './layout';
import { expectProblem, MAX_FUSED_DIM, sizesOf, widestDim, type Problem } from './problem';

/** From this many queries to a sequence on, the decoding kernels are slower than converting a cache. */
const MANY_QUERIES = 64;

/** For a problem whose k is float8. It also checks the problem. */
export function needsWidening(problem: Problem): boolean {
  const path = expectProblem(problem);
  const { q, k, v, sinks, blockTable } = problem;
  const { batch, queries, sequences } = sizesOf(problem);
  const learns = !blockTable && needsGradient(q, k, v, sinks);
  const isLong = q.dtype !== FLOAT8 && batch * queries >= MANY_QUERIES * sequences;
  if (learns || isLong || widestDim(problem) > MAX_FUSED_DIM) return true;
  return !readsFloat8({ ...problem, q: lowered(q) }, path);
}

/** The sequence that each packed token is in. Any serves for a token outside them all. */
function ownersOf(offsets: Tensor, tokens: number): Tensor {
  const starts = offsets.narrow(0, 1, offsets.shape[0] - 2);
  return searchsorted(starts, arange(tokens, { device: offsets.device }), { right: true });
}

/** `factors` has a row for each sequence. `owners` gives those of the first dim, if they differ. */
function widened(
  x: Tensor,
  dtype: DType,
  layout: AttentionLayout,
  factors?: Tensor,
  owners?: () => Tensor,
): Tensor {
  if (!factors?.numel()) return x.to(dtype);
  const headDim = layout === 'bshd' ? 2 : 1;
  const rows = owners ? gather({ table: factors, indices: [owners()] }) : factors;
  const [count, kvHeads, heads] = [...rows.shape, x.shape[headDim]];
  const spread = rows.unsqueeze(2).expand([count, kvHeads, heads / kvHeads]);
  const shape = x.shape.map((size, dim) => (dim === 0 || dim === headDim ? size : 1));
  // In 16 bits, a gradient times a small factor could underflow.
  const exact = x.to(x.requiresGrad ? 'float32' : dtype);
  return exact.mul_(spread.reshape(shape)).to(dtype);
}

/** Each sequence gets copies of its own pages, since its factors are its own. */
function withOwnPages({ k, v }: Problem, table: Tensor): Pick<Problem, 'k' | 'v' | 'blockTable'> {
  const isReal = table.ge(0).and(table.lt(k.shape[0]));
  const indices = [where(isReal, table, 0).flatten()];
  const places = arange(table.numel(), { device: table.device }).view(table.shape);
  return {
    k: gather({ table: k, indices }),
    v: gather({ table: v, indices }),
    blockTable: where(isReal, places, -1),
  };
}

/** The same problem, in a dtype that every kernel takes. */
export function widenedProblem<P extends Problem>(given: P): P {
  const { q, descaleQ, descaleK, descaleV, cuSeqlensQ, cuSeqlensKv, layout = 'bshd' } = given;
  const pages = given.blockTable?.numel() ? given.blockTable : undefined;
  const { k, v, blockTable } = pages ? withOwnPages(given, pages) : given;
  const dtype = q.dtype !== FLOAT8 ? lowered(q).dtype : q.device === 'cpu' ? 'float32' : 'bfloat16';
  const ofKeys = pages
    ? () => arange(pages.numel(), { device: q.device }).floorDiv(pages.shape[1])
    : cuSeqlensKv && (() => ownersOf(cuSeqlensKv, k.shape[0]));
  const cached = (x: Tensor, factors?: Tensor): Tensor =>
    widened(x, dtype, keyLayout(given), blockTable && !pages ? undefined : factors, ofKeys);
  return {
    ...given,
    q: widened(q, dtype, layout, descaleQ, cuSeqlensQ && (() => ownersOf(cuSeqlensQ, q.shape[0]))),
    ...{ k: cached(k, descaleK), v: cached(v, descaleV), blockTable },
    ...{ descaleQ: undefined, descaleK: undefined, descaleV: undefined },
  };
}
