// Attention for head dims that the kernels' tiles cannot hold. Blocks of queries go through ordinary
// matrix products, and the backward pass recomputes each, so memory stays linear in the length.
import { badArgument } from '../../backend/errors';
import { noGrad, withMode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { where } from '../../ops/pointwise/binary';
import { arange } from '../../ops/creation';
import { cat } from '../../ops/layout/joins';
import { lowered } from '../../ops/shared/precision';
import { checkpoint } from '../../recompute';
import { attentionForward } from '../op';
import {
  expectProblem,
  lengthsInPages,
  MAX_FUSED_DIM,
  sizesOf,
  widestDim,
  type Problem,
} from '../problem';
import { hasWideKernel } from '../wide-kernel';
import { attendBlock, blocksOf, type Dropping } from './block';

/** So many dims fill the 16 bytes that the kernels read in place. */
const FEW_DIMS = 8;

/** The same problem on the first few dims. It reports bad lengths, pages and indices, and draws dropout's state. */
function attendNarrowly(problem: Problem): Tensor[] {
  const [q, k, v] = [problem.q, problem.k, problem.v].map((x) =>
    x.narrow(-1, 0, Math.min(x.shape[x.ndim - 1], FEW_DIMS)),
  );
  return attentionForward({ ...problem, q, k, v, outputOnly: false });
}

/** With each sequence's pages side by side. The table's unused entries may hold anything. */
function withoutPages(problem: Problem): Problem {
  const { blockTable, layout, k, v } = problem;
  if (!blockTable) return problem;
  const { sequences, keys } = sizesOf(problem);
  const isReal = blockTable.ge(0).and(blockTable.lt(k.shape[0]));
  const joined = (cache: Tensor): Tensor => {
    const pages = (layout === 'bhsd' ? cache.transpose(1, 2) : cache).at(
      where(isReal, blockTable, 0),
    );
    const rows = where(isReal.view([...isReal.shape, 1, 1, 1]), pages, 0).flatten(1, 2);
    return layout === 'thd' ? rows.flatten(0, 1) : layout === 'bhsd' ? rows.transpose(1, 2) : rows;
  };
  return {
    ...{
      ...problem,
      ...lengthsInPages(problem),
      k: joined(k),
      v: joined(v),
      blockTable: undefined,
    },
    cuSeqlensKv:
      layout === 'thd' ? arange(sequences + 1, { device: k.device }).mul(keys) : undefined,
  };
}

function attendInBlocks(problem: Problem): Tensor[] {
  const { q, v, layout, alibiSlopes } = problem;
  const { sequences, heads } = sizesOf(problem);
  const blocks = blocksOf(problem);
  if (blocks.length === 0) {
    const [zeros, ...rest] = attendNarrowly(problem);
    return [
      zeros
        .narrow(-1, 0, 1)
        .expand(q.shape.with(-1, v.shape[v.ndim - 1]))
        .clone(),
      ...rest,
    ];
  }
  const [, , rngState] = noGrad(() => attendNarrowly(problem));
  const plain = withoutPages(problem);
  // The blocks' gradients are then summed in float32.
  const wide: Dropping = {
    ...{ ...plain, k: plain.k.to('float32'), v: plain.v.to('float32'), rngState },
    alibiSlopes: alibiSlopes?.expand([sequences, heads]).to('float32'),
    sinks: problem.sinks?.to('float32'),
  };
  const parts = blocksOf(wide).map((block) =>
    checkpoint(() => {
      const { out, lse, lseResidual } = attendBlock(wide, block);
      return [out().to(q.dtype), lse().squeeze(3), lseResidual().squeeze(3)];
    }),
  );
  const [out, lse, lseResidual] = [0, 1, 2].map((i) =>
    cat(
      parts.map((part) => part[i]),
      2,
    ),
  );
  const laidOut = layout === 'bhsd' ? out : out.transpose(1, 2).contiguous();
  const unbatched = (x: Tensor): Tensor => (layout === 'thd' ? x.squeeze(0) : x);
  return [unbatched(laidOut), unbatched(lse), rngState, unbatched(lseResidual)];
}

/** Gives what the forward op does. */
export function attendWidely(given: Problem & { readonly returnSDmask?: boolean }): Tensor[] {
  return temporaries(() => {
    const problem = { ...given, q: lowered(given.q), k: lowered(given.k), v: lowered(given.v) };
    if (hasWideKernel(problem, expectProblem(problem))) return attentionForward(problem);
    if (given.returnSDmask || problem.q.sharding || problem.k.sharding) {
      const what = given.returnSDmask ? 'for the probabilities' : 'where it is sharded';
      throw badArgument(
        'attention',
        'the head dim',
        `at most ${MAX_FUSED_DIM}, ${what}`,
        widestDim(problem),
        'NOT_SUPPORTED',
      );
    }
    return withMode({ autocast: undefined }, () => attendInBlocks(problem));
  });
}
