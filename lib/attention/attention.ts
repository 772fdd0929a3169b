import type { PartitionSpec } from '../backend/world/mesh';
import { check, isPlainObject, KINDS, readOptions } from '../core/checks';
import { temporaries } from '../core/scope';
import { Tensor } from '../core/tensor';
import { DROPOUT_P } from '../ops/random/draws';
import { PARTITION_SPEC } from '../ops/sharding/marks';
import { DESCALE, expectSuitedOptions, type Descale } from './float8';
import type { AttentionLayout } from './layout';
import { BLOCK_MASK, type BlockMask } from './mods/block-mask';
import { moddedProblem } from './mods/problem';
import { MASK_MOD, SCORE_MOD, type MaskMod, type ScoreMod } from './mods/trace';
import { attentionForward } from './op';
import { CAUSAL, LAYOUT, SOFTCAP, WINDOW } from './problem';
import { partitioned } from './sharding';
import { byShortcut } from './shortcut';

/** One tensor for the queries and one for the keys. */
export interface TensorPair {
  readonly q: Tensor;
  readonly kv: Tensor;
}

/** The order is: scale, softcap, bias and ALiBi, `scoreMod`, masks, softmax with sinks, dropout. */
export interface AttentionOptions {
  /** `'bshd'` by default; `'thd'` for packed sequences. The result has the same layout. */
  layout?: AttentionLayout;
  /** Any finite number; 1 / sqrt(q's head dim) by default. */
  scale?: number;
  /** `true` is `'bottom-right'`: the last query sees the last key. */
  causal?: boolean | 'bottom-right' | 'top-left';
  /** `[left, right]` of the diagonal, inclusive; -1 for no bound. */
  window?: readonly [number, number];
  /** s ← softcap · tanh(s / softcap); 0 is off. */
  softcap?: number;
  /** `[H]` or `[B, H]`: subtracts slope · distance from the diagonal. */
  alibiSlopes?: Tensor;
  /** Broadcasts to `[B, H, Sq, Sk]`. A float one is added and has a gradient; a bool one keeps where true. */
  bias?: Tensor;
  /** `[H]`: one more logit in each row's denominator, with no value. It has a gradient. */
  sinks?: Tensor;
  /** int32 `[B, Sq]` and `[B, Sk]`: a query sees equal ids only. */
  segmentIds?: TensorPair;
  /** For `'thd'`. int32 `[B + 1]`: where each sequence starts, and where the last ends. */
  cuSeqlens?: TensorPair;
  /** int32 `[B]`: only so many of each sequence's keys count, and the diagonal ends there. */
  kvLengths?: Tensor;
  /** A probability from 0 to 1. */
  dropout?: number;
  /** Changes each score. The tensors that it captures have gradients. */
  scoreMod?: ScoreMod;
  /** Says which keys a query sees. Its block mask is built once, until something that it reads changes. */
  maskMod?: MaskMod;
  /** From `createBlockMask`, in place of `maskMod`. */
  blockMask?: BlockMask;
  /** The same bits on each run, gradients included. */
  deterministic?: boolean;
  /** For float8 inputs, whose result is bfloat16. */
  descale?: Descale;
  /** How to split q, k, v and the result: over their own mesh if they are sharded, else over the global one. */
  partitionSpec?: PartitionSpec;
}

export const PAIR = check<TensorPair>(
  '{ q, kv }, two tensors',
  (value) =>
    isPlainObject(value) &&
    value.q instanceof Tensor &&
    value.kv instanceof Tensor &&
    Object.keys(value).length === 2,
);

const OPTIONS = {
  layout: LAYOUT,
  scale: KINDS.finite,
  causal: CAUSAL,
  window: WINDOW,
  softcap: SOFTCAP,
  alibiSlopes: KINDS.tensor,
  bias: KINDS.tensor,
  sinks: KINDS.tensor,
  segmentIds: PAIR,
  cuSeqlens: PAIR,
  kvLengths: KINDS.tensor,
  dropout: DROPOUT_P,
  scoreMod: SCORE_MOD,
  maskMod: MASK_MOD,
  blockMask: BLOCK_MASK,
  deterministic: KINDS.boolean,
  descale: DESCALE,
  partitionSpec: PARTITION_SPEC,
};

/** Attention and each query's log-sum-exp: float32 `[B, H, Sq]`, or `[H, T]` when packed. Both are differentiable. */
export function attentionWithLse(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  options?: AttentionOptions,
): { out: Tensor; lse: Tensor } {
  const given = readOptions('attention', options, OPTIONS);
  const { segmentIds, cuSeqlens, scoreMod, maskMod, blockMask, descale, partitionSpec, ...rest } =
    given;
  if (q instanceof Tensor) expectSuitedOptions(q, given);
  if (partitionSpec) {
    return temporaries(() => {
      const split = partitioned(
        'attention',
        'partitionSpec',
        { q, k, v },
        partitionSpec,
        rest.layout ?? 'bshd',
      );
      return attentionWithLse(split.q, split.k, split.v, { ...options, partitionSpec: undefined });
    });
  }
  const problem = {
    q,
    k,
    v,
    segmentIdsQ: segmentIds?.q,
    segmentIdsKv: segmentIds?.kv,
    cuSeqlensQ: cuSeqlens?.q,
    cuSeqlensKv: cuSeqlens?.kv,
    descaleQ: descale?.q,
    descaleK: descale?.k,
    descaleV: descale?.v,
    ...rest,
  };
  const [out, lse, ...unused] =
    scoreMod || maskMod || blockMask
      ? temporaries(() =>
          attentionForward(moddedProblem(problem, { scoreMod, maskMod, blockMask })),
        )
      : attentionForward(problem);
  for (const tensor of unused) tensor.dispose();
  return { out, lse };
}

/**
 * softmax(q kᵀ · scale) v, without storing the scores. Query head h reads key head
 * ⌊h / (H / Hkv)⌋. A query that sees no key gets 0.
 */
export function attention(q: Tensor, k: Tensor, v: Tensor, options?: AttentionOptions): Tensor {
  return byShortcut([q, k, v], options, () =>
    temporaries(() => attentionWithLse(q, k, v, options).out),
  );
}
