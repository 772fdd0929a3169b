// Dropout's mask for a block of queries, from the kernels that draw it.
import { ops } from '../../core/dispatch/registry';
import type { Tensor } from '../../core/tensor';
import { arange, zeros } from '../../ops/creation';
import { sizesOf, type Problem } from '../problem';

/**
 * Bool `[batch, heads, rows, keys]`, true where a score is kept. With every weight 1 and a one-hot
 * `dOut`, the gradient of v is the mask's transpose. Segments make the kernel skip the other queries.
 */
export function keptScores(
  problem: Problem,
  rngState: Tensor,
  start: number,
  rows: number,
): Tensor {
  const { batch, heads, queries, keys } = sizesOf(problem);
  const { dtype, device } = problem.q;
  const isPacked = problem.layout === 'thd';
  const spread = (x: Tensor, shape: number[]): Tensor =>
    x.expand(isPacked ? shape : [batch, ...shape]);
  const blank = (length: number, dims: number): Tensor =>
    spread(zeros([dims], { dtype, device }), [length, heads, dims]);
  const row = arange(queries, { device }).sub(start);
  const isRow = row.view([queries, 1, 1]).eq(arange(rows, { device }));
  const lse = spread(zeros([], { device }), [heads, queries]);
  const { dropout, batchOffset, headOffset, cuSeqlensQ, cuSeqlensKv, kvLengths, kvStarts } =
    problem;
  const [, , dv] = ops.attentionBackward({
    ...{ q: blank(queries, 1), k: blank(keys, 1), v: blank(keys, rows), out: blank(queries, rows) },
    ...{ dOut: spread(isRow.to(dtype), [queries, heads, rows]), lse, lseResidual: lse },
    segmentIdsQ: spread(row.floorDiv(rows), [queries]),
    segmentIdsKv: spread(zeros([], { dtype: 'int32', device }), [keys]),
    ...{ dropout, rngState, batchOffset, headOffset, cuSeqlensQ, cuSeqlensKv, kvLengths, kvStarts },
    ...{ layout: isPacked ? 'thd' : 'bshd', path: problem.path },
  }) as Tensor[];
  return (isPacked ? dv.unsqueeze(0) : dv).permute([0, 2, 3, 1]).ne(0);
}
