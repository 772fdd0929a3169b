// PyTorch's flex_attention: [batch, heads, length, headDim], with every mask in a block mask.
import { badArgument } from '../../backend/errors';
import { expect, KINDS, readOptions } from '../../core/checks';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { full } from '../../ops/creation';
import { attentionWithLse } from '../attention';
import { BLOCK_MASK, type BlockMask } from '../mods/block-mask';
import { callMod, MASK_MOD, SCORE_MOD, type MaskMod, type ScoreMod } from '../mods/trace';
import { readQkv } from './shared';

export interface FlexOptions {
  scoreMod?: ScoreMod;
  blockMask?: BlockMask;
  scale?: number;
  /** Allows fewer key heads than query heads. */
  enableGqa?: boolean;
  /** Gives `[out, lse]`. */
  returnLse?: boolean;
}

const WHERE = 'flexAttention';
const OPTIONS = {
  scoreMod: SCORE_MOD,
  blockMask: BLOCK_MASK,
  scale: KINDS.finite,
  enableGqa: KINDS.boolean,
  returnLse: KINDS.boolean,
};

/**
 * PyTorch's FlexAttention, for tensors of shape `[batch, heads, length, headDim]`. k and v may have
 * a batch of 1, which every sequence then shares.
 */
export function flexAttention(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  options: FlexOptions & { returnLse: true },
): [out: Tensor, lse: Tensor];
export function flexAttention(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  options?: FlexOptions & { returnLse?: false },
): Tensor;
export function flexAttention(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  options?: FlexOptions,
): Tensor | [out: Tensor, lse: Tensor];
export function flexAttention(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  options?: FlexOptions,
): Tensor | [Tensor, Tensor] {
  const { enableGqa, returnLse, ...rest } = readOptions(WHERE, options, OPTIONS);
  const [batch] = expect(WHERE, 'q', q, KINDS.tensor).shape;
  const spread = (name: string, x: Tensor): Tensor =>
    expect(WHERE, name, x, KINDS.tensor).ndim === 4 && x.shape[0] === 1 && batch > 1
      ? x.expand(x.shape.with(0, batch))
      : x;
  return temporaries(() => {
    const ready = readQkv(WHERE, { q, k: spread('k', k), v: spread('v', v) }, 'bhsd');
    if (!enableGqa && k.shape[1] !== q.shape[1]) {
      const expected = `[batch, ${q.shape[1]}, length, headDim], with q's heads, unless enableGqa is set`;
      throw badArgument(WHERE, 'k', expected, k, 'SHAPE_MISMATCH');
    }
    const { out, lse } = attentionWithLse(ready.q, ready.k, ready.v, { layout: 'bhsd', ...rest });
    return returnLse ? [out, lse] : out;
  });
}

function combined(where: string, method: 'and' | 'or', mods: readonly MaskMod[]): MaskMod {
  mods.forEach((mod, i) => expect(where, `mods[${i}]`, mod, MASK_MOD));
  return (...positions) =>
    mods.length === 0
      ? full([], method === 'and', { device: positions[0].device })
      : mods.map((mod) => callMod('maskMod', mod, positions)).reduce((a, b) => a[method](b));
}

/** The mask that shows what all of `mods` show: with none, everything. */
export function andMasks(...mods: MaskMod[]): MaskMod {
  return combined('andMasks', 'and', mods);
}

/** The mask that shows what any of `mods` shows: with none, nothing. */
export function orMasks(...mods: MaskMod[]): MaskMod {
  return combined('orMasks', 'or', mods);
}
