// Attention's launches, in the order that native/binding/decode_attention.cc reads.
import type { Launch } from '../backend/launch';
import { FLOAT8, type View } from '../backend/view';
import type { ViewsOf } from '../core/dispatch/registry';
import { broadcastView } from '../core/shape';
import { inKernelOrder, kernelView, keyLayout, keySizes } from './layout';
import { PATHS } from './paths';
import { MAX_LENGTH, type Problem } from './problem';

type Views = ViewsOf<Problem>;

/** A bias or its gradient, spread over [batch, head, query, key]. */
export function overScores(view: View | undefined, problem: Views): View | undefined {
  const [batch, queries, heads] = inKernelOrder(problem.q.shape, problem.layout ?? 'bshd');
  return view && broadcastView(view, [batch, heads, queries, keySizes(problem.k, problem)[1]]);
}

/** What every attention kernel takes, and then the `rest` of its own. */
export function attentionLaunch(
  kernel: string,
  problem: Views,
  results: { out: View; lse: View; lseResidual?: View; rngState?: View },
  rest: Omit<Launch, 'kernel'> = { tensors: [] },
): Launch {
  const { layout = 'bshd', causal, window = [-1, -1], dropout = 0 } = problem;
  const [q, out] = [problem.q, results.out].map((view) => kernelView(view, layout));
  const [k, v] = [problem.k, problem.v].map((view) => kernelView(view, keyLayout(problem)));
  const [left, right] = window.map((side) => (side < 0 ? MAX_LENGTH : Math.min(side, MAX_LENGTH)));
  return {
    kernel,
    tensors: [
      ...[q, k, v, out, results.lse, results.lseResidual, problem.blockTable],
      ...[problem.cuSeqlensQ, problem.cuSeqlensKv, problem.kvLengths, problem.kvStarts],
      ...[problem.segmentIdsQ, problem.segmentIdsKv, problem.alibiSlopes, problem.sinks],
      overScores(problem.bias, problem),
      dropout > 0 ? results.rngState : undefined,
      ...(q.dtype === FLOAT8 ? [problem.descaleQ, problem.descaleK, problem.descaleV] : []),
      ...rest.tensors,
    ],
    numbers: [
      PATHS.indexOf(problem.path ?? 'cpu'),
      ...[left, causal ? 0 : right, problem.topLeft || causal === 'top-left'],
      ...[problem.scale ?? 1 / Math.sqrt(q.shape[3]), problem.softcap ?? 0],
      ...[dropout, problem.batchOffset ?? 0, problem.headOffset ?? 0],
      ...(rest.numbers ?? []),
    ],
  };
}
