// xFormers' memory_efficient_attention: [batch, length, heads, headDim].
import { badArgument } from '../../backend/errors';
import { check, expectTensor, KINDS, readOptions } from '../../core/checks';
import { mode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { Tensor } from '../../core/tensor';
import { DROPOUT_P } from '../../ops/random/dropout';
import { attention, type AttentionOptions } from '../attention';
import { AttentionBias } from './attn-bias';
import { readQkv } from './shared';

export interface MemoryEfficientOptions {
  /** One of `attnBias`'s masks, or a tensor that broadcasts to `[batch, heads, queries, keys]`. */
  attnBias?: AttentionBias | Tensor | null;
  /** Dropout's probability. */
  p?: number;
  scale?: number;
}

const WHERE = 'memoryEfficientAttention';
const OPTIONS = {
  attnBias: check<AttentionBias | Tensor | null>(
    "a tensor, or one of ft.attnBias's masks",
    (value) => value === null || value instanceof Tensor || value instanceof AttentionBias,
  ),
  p: DROPOUT_P,
  scale: KINDS.finite,
};

/** One dim of heads, from none or from [groups, heads]. Keys that are expanded over a group stay shared. */
function withHeads(x: Tensor, shared: boolean): Tensor {
  return x.ndim === 3
    ? x.unsqueeze(2)
    : x.ndim === 4
      ? x
      : shared
        ? x.select(3, 0)
        : x.flatten(2, 3);
}

function biasWithHeads(bias: Tensor, q: Tensor): Tensor {
  if (q.ndim === 3 && bias.ndim === 3) return bias.unsqueeze(1);
  return q.ndim === 5 && bias.ndim === 5
    ? bias.expand([-1, q.shape[2], q.shape[3], -1, -1]).flatten(1, 2)
    : bias;
}

/**
 * xFormers' function, for tensors of shape `[batch, length, heads, headDim]`. They may also be
 * `[batch, length, headDim]` or `[batch, length, groups, heads, headDim]`.
 */
export function memoryEfficientAttention(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  options?: MemoryEfficientOptions,
): Tensor {
  const { attnBias, p: dropout, scale } = readOptions(WHERE, options, OPTIONS);
  for (const [name, x] of Object.entries({ q, k, v })) {
    if (expectTensor(WHERE, name, x).ndim === q.ndim && x.ndim >= 3 && x.ndim <= 5) continue;
    throw badArgument(
      WHERE,
      name,
      'of rank 3, 4 or 5, the same for q, k and v',
      x,
      'SHAPE_MISMATCH',
    );
  }
  // Taking one copy of expanded keys would give that copy the whole gradient, so it is for inference.
  const shared = [k, v].every(
    (x) => x.ndim === 5 && x.shape[3] > 0 && x.strides[3] === 0 && !(mode.grad && x.requiresGrad),
  );
  return temporaries(() => {
    const ready = readQkv(
      WHERE,
      { q: withHeads(q, false), k: withHeads(k, shared), v: withHeads(v, shared) },
      'bshd',
    );
    const mask: AttentionOptions =
      attnBias instanceof Tensor
        ? { bias: biasWithHeads(attnBias, q) }
        : (attnBias?.toOptions(ready.q, ready.k) ?? {});
    const [queries, keys, values] = Object.values(ready).map((x) =>
      mask.cuSeqlens ? x.squeeze(0) : x,
    );
    const out = attention(queries, keys, values, {
      ...mask,
      layout: mask.cuSeqlens ? 'thd' : 'bshd',
      dropout,
      scale,
    });
    return out.reshape(q.shape.with(-1, v.shape[v.ndim - 1]));
  });
}
