// Attention over a sequence that is split among any number of ranks, whatever the number of heads.
import { FlashtraceError } from '../../backend/errors';
import { describeSplit, type Split } from '../../backend/world/mesh';
import { mapTensors, tensorsOf } from '../../core/dispatch/arguments';
import { recordFunction } from '../../core/autograd/custom-gradient';
import { withMode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { placeholderOf, type Tensor } from '../../core/tensor';
import { sendRecv } from '../../ops/collectives';
import { cat } from '../../ops/layout/joins';
import { lowered } from '../../ops/shared/precision';
import { mergeParts, type AttentionPart } from '../merge';
import { scoreArguments } from '../mods/problem';
import type { Problem } from '../problem';
import { ringBackward, ringForward, type Ring } from './passes';
import { firstHalfOf, Schedule } from './schedule';

/** The arguments that a ring follows. Any other is refused, so that none can be dropped in silence. */
const FOLLOWED: readonly string[] = [
  ...['q', 'k', 'v', 'layout', 'scale', 'causal', 'window', 'topLeft', 'softcap', 'alibiSlopes'],
  ...['bias', 'sinks', 'segmentIdsQ', 'segmentIdsKv', 'deterministic', 'path'],
  ...['scoreMod', 'scoreTensors', 'maskMod', 'maskTensors', 'blocks', 'blockSize'],
];

export function expectRingOptions(problem: Problem, split: Split): void {
  const [other] =
    Object.entries(problem).find(([name, value]) => value && !FOLLOWED.includes(name)) ?? [];
  if (other === undefined) return;
  const advice = other.startsWith('kv')
    ? 'Give the padding a segment id of its own'
    : 'Turn it off';
  throw new FlashtraceError(
    'NOT_SUPPORTED',
    `attention has no sharding rule for ${other} in a ring over ${describeSplit(split)}. ${advice}, or split the sequence over a number of ranks that divides each rank's key heads`,
  );
}

/** Trades the second half along `dim` with the opposite rank. A second call undoes it. */
function traded(x: Tensor, dim: number, { schedule, split: { ranks, index } }: Ring): Tensor {
  if (!schedule.isBalanced) return x;
  const half = firstHalfOf(x.shape[dim]);
  const [kept, given] = x.split([half, x.shape[dim] - half], dim);
  const opposite = ranks[ranks.length - 1 - index];
  return cat([kept, sendRecv({ x: given, ranks, to: opposite, from: opposite })], dim);
}

/** It holds no tensor of the problem, so that the history alone decides how long those live. */
function derivativeOf(ring: Ring, template: Problem): Parameters<typeof recordFunction>[3] {
  return ([dOut, dLse], inputs, [out, lse, lseResidual], needed) => {
    const places = tensorsOf(template);
    const problem = mapTensors(template, (_, place) => inputs[place]) as Problem;
    const isLearned = places.some(({ name }, i) => name === 'scoreTensors' && needed[i]);
    const scoreMod = isLearned ? problem.scoreMod : problem.scoreMod?.withoutPartials();
    const [q, k, v, ...sums] = ringBackward(
      ring,
      { ...problem, scoreMod },
      { out, lse, lseResidual },
      dOut ?? out.newFull([], 0).expand(out.shape),
      dLse ?? undefined,
    );
    const byName: Record<string, Tensor | undefined> = { q, k, v };
    return places.map(({ name, index = 0 }) =>
      name === 'scoreTensors'
        ? sums[scoreMod?.differentiated().indexOf(index) ?? -1]
        : byName[name],
    );
  };
}

/** The whole ring is one node of the history, which saves only this rank's keys and values. */
function recorded(ring: Ring, problem: Problem): Required<AttentionPart> {
  const result = withMode({ grad: false, autocast: undefined }, () =>
    temporaries(() => ringForward(ring, problem)),
  );
  const inputs = tensorsOf(problem).map(({ tensor }) => tensor);
  const template = mapTensors(problem, ({ tensor }) => placeholderOf(tensor.type)) as Problem;
  const outputs = [result.out, result.lse, result.lseResidual];
  recordFunction('ring attention', inputs, outputs, derivativeOf(ring, template), true);
  return result;
}

/**
 * `given` has this rank's shards of q, k and v, and all else for the whole sequences. Call this within
 * `temporaries`.
 */
export function ringAttention(given: Problem, split: Split): Required<AttentionPart> {
  const { layout = 'bshd', sinks } = given;
  const dim = layout.indexOf('s');
  const schedule = new Schedule(split.ranks.length, given.q.shape[dim], given.k.shape[dim], given);
  const ring = { split, schedule, dim };
  const [q, k, v] = [given.q, given.k, given.v].map((x) => traded(lowered(x), dim, ring));
  // These two read positions, which only a mod can be given offsets for.
  const terms = (given.bias ?? given.alibiSlopes) ? scoreArguments(given, {}, true) : undefined;
  const { softcap, scale, segmentIdsQ, segmentIdsKv, deterministic, path } = given;
  const { scoreMod, scoreTensors, maskMod, maskTensors } = { ...given, ...terms };
  let result = recorded(ring, {
    ...{ q, k, v, layout, scale, segmentIdsQ, segmentIdsKv, deterministic, path },
    ...{ scoreMod, scoreTensors, maskMod, maskTensors, softcap: terms ? undefined : softcap },
  });
  if (sinks) {
    const lse = sinks.to('float32').unsqueeze(1).expand(result.lse.shape);
    result = mergeParts([result, { out: q.newFull([], 0), lse }], layout);
  }
  return {
    out: traded(result.out.to(q.dtype), dim, ring),
    lse: traded(result.lse, 2, ring),
    lseResidual: traded(result.lseResidual.detach(), 2, ring),
  };
}
