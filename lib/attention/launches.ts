// Attention's launches.
import type { Fields, Launch } from '../backend/kernels/launch';
import type { View } from '../backend/view';
import type { ViewsOf } from '../core/dispatch/registry';
import { broadcastView } from '../core/shape';
import { inKernelOrder, kernelView, keyLayout, keySizes } from './layout';
import { modsOfProblem } from './mods/launches';
import { MAX_LENGTH, type Problem } from './problem';

type Views = ViewsOf<Problem>;

/** A bias or its gradient, spread over [batch, head, query, key]. */
export function overScores(view: View | undefined, problem: Views): View | undefined {
  const [batch, queries, heads] = inKernelOrder(problem.q.shape, problem.layout ?? 'bshd');
  return view && broadcastView(view, [batch, heads, queries, keySizes(problem.k, problem)[1]]);
}

interface Results {
  readonly out: View;
  readonly lse?: View;
  readonly lseResidual?: View;
  readonly rngState?: View;
}

/** What every attention kernel takes. */
export function problemOf(problem: Views, results: Results): Fields<'Attention'> {
  const { layout = 'bshd', causal, window = [-1, -1], dropout = 0 } = problem;
  const [left, right] = window.map((side) => (side < 0 ? MAX_LENGTH : Math.min(side, MAX_LENGTH)));
  const q = kernelView(problem.q, layout);
  return {
    q,
    k: kernelView(problem.k, keyLayout(problem)),
    v: kernelView(problem.v, keyLayout(problem)),
    out: kernelView(results.out, layout),
    lse: results.lse,
    lseResidual: results.lseResidual,
    blockTable: problem.blockTable,
    sequences: problem,
    segmentIdsQ: problem.segmentIdsQ,
    segmentIdsKv: problem.segmentIdsKv,
    alibiSlopes: problem.alibiSlopes,
    sinks: problem.sinks,
    bias: overScores(problem.bias, problem),
    rngState: dropout > 0 ? results.rngState : undefined,
    path: problem.path ?? 'cpu',
    left,
    right: causal ? 0 : right,
    topLeft: problem.topLeft || causal === 'top-left',
    scale: problem.scale ?? 1 / Math.sqrt(q.shape[3]),
    softcap: problem.softcap ?? 0,
    dropout,
    batchOffset: problem.batchOffset ?? 0,
    headOffset: problem.headOffset ?? 0,
  };
}

export function forwardLaunch(problem: Views, results: Results): Launch {
  return {
    kernel: 'AttentionForward',
    problem: problemOf(problem, results),
    mods: modsOfProblem(problem),
    descaleQ: problem.descaleQ,
    descaleK: problem.descaleK,
    descaleV: problem.descaleV,
  };
}
