import { FlashtraceError } from '../backend/errors';
import { KINDS, readOptions } from '../core/checks';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import type { AttentionLayout } from './layout';
import { attentionForward, SETTINGS } from './op';

export interface AttentionOptions {
  /** `'bshd'` by default. The result has the same layout. */
  layout?: AttentionLayout;
  /** Any finite number; 1 / sqrt(q's head dim) by default. */
  scale?: number;
  /** `true` is `'bottom-right'`: the last query sees the last key. */
  causal?: boolean | 'bottom-right' | 'top-left';
  /** `[left, right]` of the diagonal, inclusive; -1 for no bound. */
  window?: readonly [number, number];
  /** The same bits on each run, gradients included. */
  deterministic?: boolean;
}

const OPTIONS = { ...SETTINGS, scale: KINDS.finite, deterministic: KINDS.boolean };

const PLANNED = [
  'softcap',
  'alibiSlopes',
  'bias',
  'sinks',
  'segmentIds',
  'cuSeqlens',
  'kvLengths',
  'dropout',
  'scoreMod',
  'maskMod',
  'blockMask',
  'descale',
  'partitionSpec',
];

/** Attention and each query's log-sum-exp (float32 `[B, H, Sq]`). Both are differentiable. */
export function attentionWithLse(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  options?: AttentionOptions,
): { out: Tensor; lse: Tensor } {
  if ((options?.layout as unknown) === 'thd')
    throw new FlashtraceError('NOT_SUPPORTED', "attention: the layout 'thd' is not built yet");
  const [out, lse] = attentionForward({
    q,
    k,
    v,
    ...readOptions('attention', options, OPTIONS, PLANNED),
  });
  return { out, lse };
}

/**
 * softmax(q kᵀ · scale) v, without storing the scores. Query head h reads key head
 * ⌊h / (H / Hkv)⌋. A query that sees no key gets 0.
 */
export function attention(q: Tensor, k: Tensor, v: Tensor, options?: AttentionOptions): Tensor {
  return temporaries(() => attentionWithLse(q, k, v, options).out);
}
