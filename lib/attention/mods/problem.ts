// From the mods that `attention` is given to the arguments of its op.
import { badArgument } from '../../backend/errors';
import { expectTensor } from '../../core/checks';
import { noGrad } from '../../core/mode';
import type { Tensor } from '../../core/tensor';
import { where } from '../../ops/pointwise/binary';
import { lowered } from '../../ops/shared/precision';
import { unsharded } from '../../ops/sharding/marks';
import { expectProblem, lengthsInPages, sizesOf, type Problem } from '../problem';
import type { BlockMask } from './block-mask';
import { BLOCK_SIZE, sharedBlocks, type Extent } from './blocks';
import type { Mods } from './schema';
import {
  callMod,
  expectReadable,
  positionsOf,
  traceMask,
  traceScore,
  type Inputs,
  type MaskMod,
  type ScoreMod,
} from './trace';

export interface GivenMods {
  readonly scoreMod?: ScoreMod;
  readonly maskMod?: MaskMod;
  readonly blockMask?: BlockMask;
}

/** As `kMaskingBias` in native/common/score.h. */
export const MASKING_BIAS = -1e38;

function biasAt(bias: Tensor, packed: boolean, input: Inputs): Tensor {
  if (bias.ndim === 0) return bias;
  const [b, h, query, key] = positionsOf(input);
  const positions = packed
    ? [0, h, query.add(input('firstQuery')), key.add(input('firstKey'))]
    : [b, h, query, key];
  return bias.at(...positions.slice(-bias.ndim).map((at, dim) => (bias.shape[dim] === 1 ? 0 : at)));
}

/**
 * The options that change scores, around the user's mod. As one expression they have one derivative,
 * and a generated kernel holds no code for those that are off.
 */
function scoreOf(
  problem: Problem,
  scoreMod: ScoreMod | undefined,
  given: Tensor,
  input: Inputs,
): Tensor {
  const { softcap, alibiSlopes, bias, layout } = problem;
  const [b, h, query, key] = positionsOf(input);
  const term = bias && biasAt(bias, layout === 'thd', input);
  let score = softcap ? given.div(softcap).tanh().mul(softcap) : given;
  if (alibiSlopes) {
    const slope = alibiSlopes.ndim === 2 ? alibiSlopes.at(b, h) : alibiSlopes.at(h);
    score = score.sub(slope.mul(key.sub(query).sub(input('diagonal')).abs()));
  }
  if (term && term.dtype !== 'bool')
    score = where(term.lt(MASKING_BIAS), -Infinity, score.add(term));
  if (scoreMod) score = callMod('scoreMod', scoreMod, [score, b, h, query, key]);
  return term?.dtype === 'bool' ? where(term, score.to('float32'), -Infinity) : score;
}

export function extentOf(problem: Problem): Extent {
  const { batch, heads, queries: qLen, keys: kvLen } = sizesOf(problem);
  const { cuSeqlensQ, cuSeqlensKv, kvLengths, kvStarts } = problem;
  const { device } = problem.q;
  return {
    batch,
    heads,
    qLen,
    kvLen,
    blockSize: BLOCK_SIZE,
    device,
    cuSeqlensQ,
    cuSeqlensKv,
    kvLengths,
    kvStarts,
  };
}

function maskArguments(
  problem: Problem,
  { maskMod, blockMask }: GivenMods,
  sequences: number,
): Mods {
  const extent = extentOf(problem);
  if (maskMod && blockMask)
    throw badArgument('attention', 'maskMod', 'left out, since blockMask carries its own', maskMod);
  const mask = maskMod
    ? noGrad(() => traceMask(maskMod, extent.device))
    : blockMask?.tracedFor({ ...extent, batch: sequences });
  if (!mask) return {};
  expectReadable('maskMod', mask, extent.device, sequences * extent.qLen * extent.kvLen > 0);
  const tensors = mask.tensors.map((x) => unsharded(x.detach()));
  const traced = { maskMod: mask.expression, maskTensors: tensors };
  // Packed sequences each start their own blocks, which createBlockMask cannot know of.
  if (blockMask && !extent.cuSeqlensQ)
    return { blocks: blockMask.blocks, blockSize: blockMask.blockSize, ...traced };
  // The sharding rule classifies each shard's blocks.
  const blocks = problem.q.sharding
    ? undefined
    : sharedBlocks({ expression: mask.expression, tensors }, extent);
  return { blocks, blockSize: extent.blockSize, ...traced };
}

export function scoreArguments(
  problem: Problem,
  { scoreMod }: GivenMods,
  hasScores: boolean,
): Mods {
  const { q, softcap, alibiSlopes, bias } = problem;
  if (!scoreMod && !softcap && !alibiSlopes && !bias) return {};
  const score = traceScore((given, input) => scoreOf(problem, scoreMod, given, input), q.device);
  expectReadable('scoreMod', score, q.device, hasScores);
  return { scoreMod: score.expression, scoreTensors: score.tensors.map(unsharded) };
}

/** Gives `problem` itself, changed, since a compiled function comes here on each call. Call this within `temporaries`. */
export function moddedProblem(problem: Problem, given: GivenMods): Problem {
  const [q, k, v] = (['q', 'k', 'v'] as const).map((name) =>
    lowered(expectTensor('attention', name, problem[name])),
  );
  expectProblem(Object.assign(problem, { q, k, v }));
  Object.assign(problem, lengthsInPages(problem));
  const { sequences, queries: qLen, keys: kvLen } = sizesOf(problem);
  return Object.assign(
    problem,
    scoreArguments(problem, given, sequences * qLen * kvLen > 0),
    maskArguments(problem, given, sequences),
    { softcap: undefined, alibiSlopes: undefined, bias: undefined },
  );
}
