// PyTorch's scaled_dot_product_attention: [..., heads, length, headDim], and causal masks aligned top-left.
import { badArgument, FlashtraceError, formatShape } from '../../backend/errors';
import type { Shape } from '../../backend/view';
import { expectTensor, KINDS, readOptions } from '../../core/checks';
import { temporaries } from '../../core/scope';
import { broadcastShapes, broadcastsTo, countOf } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import { attention } from '../attention';
import { transposeAdvice } from '../problem';
import { readQkv } from './shared';

export interface SdpaOptions {
  /** Broadcasts to `[..., heads, queries, keys]`. A float one is added; a bool one keeps where true. */
  attnMask?: Tensor | null;
  dropoutP?: number;
  /** The first query sees the first key. */
  isCausal?: boolean;
  scale?: number;
  /** Allows fewer key heads than query heads. */
  enableGqa?: boolean;
}

const WHERE = 'scaledDotProductAttention';
const OPTIONS = {
  attnMask: KINDS.tensor,
  dropoutP: KINDS.probability,
  isCausal: KINDS.boolean,
  scale: KINDS.finite,
  enableGqa: KINDS.boolean,
};

/** As [batch, heads, rows, columns], with the leading dims broadcast to `batch` and merged. */
function asRankFour(x: Tensor, batch: Shape, heads = x.shape.at(-3) ?? 1): Tensor {
  const inner = [heads, x.shape.at(-2) ?? 1, x.shape.at(-1) ?? 1];
  return x.expand([...batch, ...inner]).reshape([countOf(batch), ...inner]);
}

function countHeads(q: Tensor, k: Tensor, enableGqa: boolean | undefined): number {
  const [heads, kvHeads] = [q, k].map(({ shape }) => shape.at(-3) ?? 1);
  if (heads === 1 || kvHeads === 1 || heads === kvHeads || enableGqa)
    return heads === 1 ? kvHeads : heads;
  const { message } = badArgument(
    WHERE,
    'k',
    `[..., ${heads}, length, headDim], with q's heads, unless enableGqa is set`,
    k,
  );
  const mixedUp = q.ndim === 4 && q.shape.at(-2) === k.shape.at(-2) && heads % kvHeads !== 0;
  throw new FlashtraceError(
    'SHAPE_MISMATCH',
    mixedUp ? `${message}. ${transposeAdvice('bshd')}` : message,
  );
}

/** The dims before the last two broadcast. A row that is wholly masked gets 0. */
export function scaledDotProductAttention(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  options?: SdpaOptions,
): Tensor {
  const given = options?.attnMask === null ? { ...options, attnMask: undefined } : options;
  const { attnMask, dropoutP, isCausal, scale, enableGqa } = readOptions(WHERE, given, OPTIONS);
  for (const [name, x] of Object.entries({ q, k, v })) {
    if (expectTensor(WHERE, name, x).ndim < 2)
      throw badArgument(WHERE, name, '[..., length, headDim]', x, 'SHAPE_MISMATCH');
  }
  const heads = countHeads(q, k, enableGqa);
  const batch = broadcastShapes(
    `${WHERE} (batch dims)`,
    [q, k, v].map(({ shape }) => shape.slice(0, -3)),
  );
  const rank = Math.max(q.ndim, k.ndim, v.ndim);
  const scores = [...batch, heads, q.shape[q.ndim - 2], k.shape[k.ndim - 2]].slice(-rank);
  if (attnMask && !broadcastsTo(attnMask.shape, scores)) {
    throw badArgument(
      WHERE,
      'attnMask',
      `a tensor that broadcasts to ${formatShape(scores)}`,
      attnMask,
      'SHAPE_MISMATCH',
    );
  }
  return temporaries(() => {
    const ready = readQkv(
      WHERE,
      { q: asRankFour(q, batch, heads), k: asRankFour(k, batch), v: asRankFour(v, batch) },
      'bhsd',
    );
    const bias =
      attnMask && batch.length > 1 && attnMask.ndim > 3 ? asRankFour(attnMask, batch) : attnMask;
    const out = attention(ready.q, ready.k, ready.v, {
      layout: 'bhsd',
      bias,
      dropout: dropoutP,
      causal: isCausal && 'top-left',
      scale,
    });
    return out.view(scores.with(-1, out.shape[3]));
  });
}
