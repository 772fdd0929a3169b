// Attention to the keys that each query chose. Each query is one entry of a batch, whose rows are the
// query heads that share a key head. Its keys are read in place, as a cache with pages of one key.
// Pages have no gradient, so for one a block of queries at a time gathers its keys and values.
import { badArgument, formatShape } from '../backend/errors';
import { expectDtype, expectTensor } from '../core/checks';
import { register } from '../core/dispatch/dispatch';
import type { Spec } from '../core/dispatch/registry';
import { refuseFloat8 } from '../core/float8';
import { temporaries } from '../core/scope';
import { sameShape } from '../core/shape';
import type { Tensor } from '../core/tensor';
import { where } from '../ops/pointwise/binary';
import { arange } from '../ops/creation';
import { dense } from '../ops/layout/copies';
import { cat } from '../ops/layout/joins';
import { lowered } from '../ops/shared/precision';
import { checkpoint } from '../recompute';
import { needsGradient } from './demands';
import { attend } from './forward';
import { pathFor } from './paths';
import { expectProblem, MAX_FUSED_DIM, widestDim, type Problem } from './problem';
import { hasWideKernel } from './wide-kernel';

type Chosen = Problem & { readonly keyIndices: Tensor };

const OPTIONS = ['layout', 'scale', 'causal', 'window', 'softcap', 'kvLengths', 'deterministic'];

/** How many elements a block gathers: a CPU's should stay in its cache, and a GPU's fill the device. */
const BLOCK_ELEMENTS = { cpu: 2 ** 20, gpu: 2 ** 26 };

/** The checked problem in the layout `'bshd'`, with indices of `[batch, queries, 1 or kvHeads, n]`. */
function readProblem(tensors: Record<'q' | 'k' | 'v', Tensor>, options: object): Chosen {
  for (const [name, value] of Object.entries(options) as [string, unknown][]) {
    if (value && name !== 'keyIndices' && (!OPTIONS.includes(name) || value === 'thd'))
      throw badArgument('attention', name, 'left out with keyIndices', value, 'NOT_SUPPORTED');
  }
  const given = { ...options } as Chosen;
  const [q, k, v] = (['q', 'k', 'v'] as const).map((name) =>
    lowered(expectTensor('attention', name, tensors[name])),
  );
  for (const [name, x] of Object.entries({ q, k }))
    refuseFloat8('attention with keyIndices', name, x);
  expectProblem({ ...given, q, k, v });
  const ordered = (x: Tensor): Tensor => (given.layout === 'bhsd' ? x.transpose(1, 2) : x);
  const problem = { ...given, q: ordered(q), k: ordered(k), v: ordered(v) };
  const { keyIndices } = given;
  const shapes = [[], [problem.k.shape[2]]].map((heads) => [
    ...problem.q.shape.slice(0, 2),
    ...heads,
  ]);
  expectDtype('attention', 'keyIndices', keyIndices, 'int32');
  if (!shapes.some((shape) => sameShape(shape, keyIndices.shape.slice(0, -1)))) {
    const expected = shapes.map((shape) => formatShape(shape).replace(']', ', n]')).join(' or ');
    throw badArgument('attention', 'keyIndices', expected, keyIndices, 'SHAPE_MISMATCH');
  }
  return { ...problem, keyIndices: keyIndices.ndim === 3 ? keyIndices.unsqueeze(2) : keyIndices };
}

/** The first key that each query may see, and the end of those, as `[batch, queries]`. */
function boundsOf(problem: Chosen): [firsts: Tensor, ends: Tensor] {
  const { q, k, causal, window: [left, right] = [-1, -1], kvLengths } = problem;
  const [[batch, queries], keys] = [q.shape, k.shape[1]];
  const query = arange(queries, { device: q.device });
  const length = kvLengths?.view([-1, 1]) ?? query.newFull([], keys);
  const diagonal = causal === 'top-left' ? query : query.sub(queries).add(length);
  const reach = (side: number): number => Math.min(side, keys + queries);
  const firsts = left < 0 ? query.newFull([], 0) : diagonal.sub(reach(left)).maximum(0);
  const ends =
    causal || right >= 0 ? diagonal.add(causal ? 1 : reach(right) + 1).minimum(length) : length;
  return [firsts.expand([batch, queries]), ends.expand([batch, queries])];
}

/** Gives a block table with a row for each row of `indices`, and the rows' lengths. */
const listKeys = register({
  name: 'attentionListKeys',
  schema: { indices: 'tensor', firsts: 'tensor', ends: 'tensor', keys: 'size' },
  prepare: (args) => ({
    indices: dense(args.indices),
    firsts: dense(args.firsts),
    ends: dense(args.ends),
  }),
  meta({ indices: { shape } }): Spec[] {
    const rows = shape[0] * shape[1] * shape[2];
    return [[rows, shape[3]], [rows]].map((sizes) => ({ shape: sizes, dtype: 'int32' }));
  },
  launches: (args, [table, lengths]) => ({ kernel: 'ListKeys', ...args, table, lengths }),
});

/** Gives what `attendBlock` does, for all the queries. */
function attendInPlace(problem: Chosen): Tensor[] {
  const { q, keyIndices: indices, scale, softcap } = problem;
  const [batch, queries, heads, dims] = q.shape;
  const [, keys, kvHeads, valueDims] = problem.v.shape;
  const sets = indices.shape[2];
  const [firsts, ends] = boundsOf(problem);
  const [blockTable, kvLengths] = listKeys({ indices, firsts, ends, keys });
  const [k, v] = [problem.k, problem.v].map((x) => x.reshape([-1, 1, kvHeads / sets, x.shape[3]]));
  const [out, lse, , lseResidual] = attend({
    ...{ q: q.reshape([-1, 1, heads / sets, dims]), k, v },
    ...{ blockTable, kvLengths, scale, softcap },
  });
  const statistics = [lse, lseResidual].map((x) => x.view([batch, queries, heads]));
  return [out.reshape([batch, queries, heads, valueDims]), ...statistics];
}

/** Gives `out` as `[batch, rows, heads, dims]`, and `lse` and its residual as `[batch, rows, heads]`. */
function attendBlock(problem: Chosen, bounds: Tensor[], q: Tensor, start: number): Tensor[] {
  const { scale, softcap, deterministic } = problem;
  const [batch, rows, heads, dims] = q.shape;
  const [, , kvHeads, valueDims] = problem.v.shape;
  const indices = problem.keyIndices.narrow(1, start, rows);
  const [firsts, ends] = bounds.map((x) => x.narrow(1, start, rows).unsqueeze(2).unsqueeze(3));
  const visible = indices.ge(firsts).and(indices.lt(ends));
  const along = (dim: number, size: number): Tensor =>
    arange(size, { device: q.device }).view([1, 1, 1, 1].with(dim, size));
  const [k, v] = [problem.k, problem.v].map((x) => {
    const chosen = x.at(along(0, batch), indices.maximum(0), along(2, kvHeads));
    // What stands in for a key that does not count may be NaN.
    return where(visible.unsqueeze(4), chosen.to(q.dtype), 0).flatten(0, 1);
  });
  const [out, lse, , lseResidual] = attend({
    ...{ q: q.reshape([batch * rows, kvHeads, heads / kvHeads, dims]), k, v },
    ...{ layout: 'bhsd', bias: visible.flatten(0, 1).unsqueeze(2), scale, softcap, deterministic },
  });
  const statistics = [lse, lseResidual.detach()].map((x) => x.view([batch, rows, heads]));
  return [out.reshape([batch, rows, heads, valueDims]), ...statistics];
}

function attendInBlocks(problem: Chosen): Tensor[] {
  const { q, keyIndices } = problem;
  // The blocks' gradients are then summed in float32.
  const [k, v] = [problem.k, problem.v].map((x) => (needsGradient(x) ? x.to('float32') : x));
  const perQuery = q.shape[0] * k.shape[2] * keyIndices.shape[3] * (k.shape[3] + v.shape[3]);
  const fitting = BLOCK_ELEMENTS[q.device === 'cpu' ? 'cpu' : 'gpu'] / Math.max(perQuery, 1);
  const rows = Math.ceil(fitting);
  const bounds = boundsOf(problem);
  const parts = q
    .split(rows, 1)
    .map((block, i) =>
      checkpoint(() => attendBlock({ ...problem, k, v }, bounds, block, i * rows)),
    );
  return [0, 1, 2].map((i) =>
    cat(
      parts.map((part) => part[i]),
      1,
    ),
  );
}

/** Gives what the forward op does, but for dropout's state. */
export function attendToChosen(
  tensors: Record<'q' | 'k' | 'v', Tensor>,
  options: object,
): Tensor[] {
  return temporaries(() => {
    const problem = readProblem(tensors, options);
    const { q, k, v, keyIndices, layout } = problem;
    const learns = needsGradient(q, k, v);
    const fitsPages =
      (widestDim(problem) <= MAX_FUSED_DIM || hasWideKernel(problem, pathFor(q.device))) &&
      keyIndices.numel() * k.numel() > 0 &&
      !q.sharding &&
      !k.sharding;
    const [out, ...statistics] = (fitsPages && !learns ? attendInPlace : attendInBlocks)(problem);
    const [lse, lseResidual] = statistics.map((x) => x.transpose(1, 2).contiguous());
    return [layout === 'bhsd' ? out.transpose(1, 2) : out, lse, lseResidual];
  });
}
