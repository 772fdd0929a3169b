// PyTorch's scaled_dot_product_attention: [..., heads, length, headDim], and causal masks aligned top-left.
import { badArgument, FlashtraceError, formatShape } from '../../backend/errors';
import type { Shape } from '../../backend/view';
import { expectTensor, KINDS, readOptions } from '../../core/checks';
import { temporaries } from '../../core/scope';
import { broadcastShapes, broadcastsTo, countOf } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import { DROPOUT_P } from '../../ops/random/dropout';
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
  /** Allows fewer key heads, and fewer value heads, than query heads. */
  enableGqa?: boolean;
}

const WHERE = 'scaledDotProductAttention';
const OPTIONS = {
  attnMask: KINDS.tensor,
  dropoutP: DROPOUT_P,
  isCausal: KINDS.boolean,
  scale: KINDS.finite,
  enableGqa: KINDS.boolean,
};

/** As [batch, heads, rows, columns], with the leading dims broadcast to `batch` and merged. */
function asRankFour(x: Tensor, batch: Shape, heads = x.shape.at(-3) ?? 1): Tensor {
  const inner = [heads, x.shape.at(-2) ?? 1, x.shape.at(-1) ?? 1];
  return x.expand([...batch, ...inner]).reshape([countOf(batch), ...inner]);
}

/** Each head of a tensor of rank 4, as many times in a row as makes `heads`. */
function repeatHeads(x: Tensor, heads: number): Tensor {
  const [batch, own, ...inner] = x.shape;
  if (own === heads || heads % own !== 0) return x;
  const repeated = x.unsqueeze(2).expand([batch, own, heads / own, ...inner]);
  return repeated.reshape([batch, heads, ...inner]);
}

const commonDivisor = (a: number, b: number): number => (b === 0 ? a : commonDivisor(b, a % b));

/** The result's heads, and the fewest that k's and v's can both be repeated to. */
function countHeads(
  { q, k, v }: Record<'q' | 'k' | 'v', Tensor>,
  enableGqa: boolean | undefined,
): { heads: number; kvHeads: number } {
  const [ofQ, ofK, ofV] = [q, k, v].map(({ shape }) => shape.at(-3) ?? 1);
  const heads = ofQ === 1 ? Math.max(ofK, ofV) : ofQ;
  for (const [name, x, own] of [
    ['k', k, ofK],
    ['v', v, ofV],
  ] as const) {
    if (own === 1 || own === heads || enableGqa) continue;
    const expected = `[..., ${heads}, length, headDim], with q's heads, unless enableGqa is set`;
    const { message } = badArgument(WHERE, name, expected, x);
    const mixedUp = q.ndim === 4 && q.shape.at(-2) === x.shape.at(-2) && heads % own !== 0;
    throw new FlashtraceError(
      'SHAPE_MISMATCH',
      mixedUp ? `${message}. ${transposeAdvice('bshd')}` : message,
    );
  }
  if (ofV !== ofK && heads % ofV !== 0) {
    const expected = `[..., heads, length, headDim], with a number of heads that divides q's ${heads}`;
    throw badArgument(WHERE, 'v', expected, v, 'SHAPE_MISMATCH');
  }
  return { heads, kvHeads: heads % ofK === 0 ? (ofK * ofV) / commonDivisor(ofK, ofV) : ofK };
}

/**
 * PyTorch's function, for tensors of shape `[..., heads, length, headDim]`. The dims before the
 * last two broadcast, and a row that is wholly masked gets 0. With `enableGqa`, different numbers
 * of key and value heads are copied up to their least common multiple.
 */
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
  const { heads, kvHeads } = countHeads({ q, k, v }, enableGqa);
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
    const [keys, values] = [k, v].map((x) => repeatHeads(asRankFour(x, batch), kvHeads));
    const ready = readQkv(WHERE, { q: asRankFour(q, batch, heads), k: keys, v: values }, 'bhsd');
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
