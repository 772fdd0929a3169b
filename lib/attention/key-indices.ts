// Attention to the keys that each query chose. A block of queries gathers its keys and values, and each
// query is then one entry of a batch, whose rows are the query heads that share a key head.
import { badArgument, formatShape } from '../backend/errors';
import { expectDtype, expectTensor } from '../core/checks';
import { refuseFloat8 } from '../core/float8';
import { mode } from '../core/mode';
import { temporaries } from '../core/scope';
import { sameShape } from '../core/shape';
import type { Tensor } from '../core/tensor';
import { where } from '../ops/pointwise/binary';
import { arange } from '../ops/creation';
import { cat } from '../ops/layout/joins';
import { lowered } from '../ops/shared/precision';
import { checkpoint } from '../recompute';
import { attend } from './forward';
import type { AttentionPart } from './merge';
import { expectProblem, type Problem } from './problem';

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
  refuseFloat8('attention with keyIndices', 'q', q);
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

/** Which of a block's `indices` count. Its first query is `start`. */
function visibleOf(problem: Chosen, indices: Tensor, start: number): Tensor {
  const { q, k, causal, window: [left, right] = [-1, -1], kvLengths } = problem;
  const length = kvLengths?.view([-1, 1, 1, 1]);
  const query = arange(start, start + indices.shape[1], 1, { device: q.device }).view([-1, 1, 1]);
  const diagonal = causal === 'top-left' ? query : query.sub(q.shape[1]).add(length ?? k.shape[1]);
  const apart = indices.maximum(0).sub(diagonal);
  let visible = indices.ge(0);
  if (length) visible = visible.and(indices.lt(length));
  if (left >= 0) visible = visible.and(apart.ge(-Math.min(left, 2 ** 30)));
  if (causal || right >= 0) visible = visible.and(apart.le(causal ? 0 : Math.min(right, 2 ** 30)));
  return visible;
}

/** Gives `out` as `[batch, rows, heads, dims]`, and `lse` and its residual as `[batch, rows, heads]`. */
function attendBlock(problem: Chosen, q: Tensor, start: number): Tensor[] {
  const { scale, softcap, deterministic } = problem;
  const [batch, rows, heads, dims] = q.shape;
  const [, , kvHeads, valueDims] = problem.v.shape;
  const indices = problem.keyIndices.narrow(1, start, rows);
  const visible = visibleOf(problem, indices, start);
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

export function attendToChosen(
  tensors: Record<'q' | 'k' | 'v', Tensor>,
  options: object,
): Required<AttentionPart> {
  return temporaries(() => {
    const problem = readProblem(tensors, options);
    const { q, keyIndices, layout } = problem;
    // The blocks' gradients are then summed in float32.
    const [k, v] = [problem.k, problem.v].map((x) =>
      mode.grad && x.requiresGrad ? x.to('float32') : x,
    );
    const perQuery = q.shape[0] * k.shape[2] * keyIndices.shape[3] * (k.shape[3] + v.shape[3]);
    const fitting = BLOCK_ELEMENTS[q.device === 'cpu' ? 'cpu' : 'gpu'] / Math.max(perQuery, 1);
    const rows = Math.ceil(fitting);
    const parts = q
      .split(rows, 1)
      .map((block, i) => checkpoint(() => attendBlock({ ...problem, k, v }, block, i * rows)));
    const [out, ...statistics] = [0, 1, 2].map((i) =>
      cat(
        parts.map((part) => part[i]),
        1,
      ),
    );
    const [lse, lseResidual] = statistics.map((x) => x.transpose(1, 2).contiguous());
    return { out: layout === 'bhsd' ? out.transpose(1, 2) : out, lse, lseResidual };
  });
}
