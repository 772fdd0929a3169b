import type { PartitionSpec } from '../backend/world/mesh';
import { check, isPlainObject, KINDS, readOptions } from '../core/checks';
import { temporaries } from '../core/scope';
import { Tensor } from '../core/tensor';
import { DROPOUT_P } from '../ops/random/dropout';
import { PARTITION_SPEC } from '../ops/sharding/marks';
import { DESCALE, expectSuitedOptions, type Descale } from './float8';
import { attendToChosen } from './key-indices';
import type { AttentionLayout } from './layout';
import type { AttentionPart } from './merge';
import { BLOCK_MASK, type BlockMask } from './mods/block-mask';
import { moddedProblem } from './mods/problem';
import { MASK_MOD, SCORE_MOD, type MaskMod, type ScoreMod } from './mods/trace';
import { attend } from './forward';
import { CAUSAL, LAYOUT, SOFTCAP, WINDOW } from './problem';
import { partitioned } from './sharding';

/** One tensor for the queries and one for the keys. */
export interface TensorPair {
  readonly q: Tensor;
  readonly kv: Tensor;
}

/**
 * The options combine freely. They apply in this order: scale, softcap, bias and ALiBi, `scoreMod`,
 * masks, softmax with sinks, dropout. Windows, segments and lengths skip the tiles that they hide,
 * with no read to the host.
 */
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
  /** `[H]` or `[B, H]`: subtracts slope · distance from the diagonal. It has no gradient. */
  alibiSlopes?: Tensor;
  /**
   * Broadcasts to `[B, H, Sq, Sk]`. A bool bias keeps the scores where it is true. A float bias is
   * added, and has a gradient. Values below -1e38 count as -∞. In deterministic mode, the gradient
   * of a bias that broadcasts needs a whole float32 `[B, H, Sq, Sk]` buffer. On Hopper, a mask that all
   * heads share skips the tiles that it hides at the start and the end of each row.
   */
  bias?: Tensor;
  /** `[H]`: one more logit in each row's denominator, with no value. It has a gradient. */
  sinks?: Tensor;
  /** int32 `[B, Sq]` and `[B, Sk]`: a query sees only keys with its id. Sorted ids are fastest. */
  segmentIds?: TensorPair;
  /**
   * For the layout `'thd'`. int32 `[B + 1]`: where each sequence starts, and where the last ends.
   *
   * Masks, ALiBi and dropout count positions from each sequence's start. `segmentIds` are
   * `[tokens]` and `bias` broadcasts to `[1, H, Tq, Tk]`, both indexed by token. A row outside
   * every sequence may hold anything, and gets 0 and zero gradients. With a `blockTable`, `kv`
   * gives only the lengths, and may be left out for `kvLengths`.
   */
  cuSeqlens?: { readonly q: Tensor; readonly kv?: Tensor };
  /**
   * int32 `[B]`: the number of real keys in each sequence, where the causal diagonal also ends. The
   * keys after those may hold anything, including NaN.
   */
  kvLengths?: Tensor;
  /**
   * int32 `[B, pages]`: each sequence's pages, in order. k and v are then caches of
   * `[pageCount, pageSize, Hkv, D]`, or `[pageCount, Hkv, pageSize, D]` for `'bhsd'`, with any page
   * size, and `kvLengths` says how much of each row is used. There is no gradient.
   *
   * A GPU reads the pages in place, except with a bias, segments, dropout, or a mod on packed queries
   * or on more than 16 of them. It then first copies the keys and values to scratch memory with room
   * for all that the table spans, as it also does for long chunks where that is faster.
   */
  blockTable?: Tensor;
  /**
   * int32 `[B, Sq, n]`, or `[B, Sq, Hkv, n]` for each key head: the keys that each query attends to, as
   * in top-k sparse attention. A negative entry chooses none, and a key that is listed twice counts
   * twice. It goes with `layout` (not `'thd'`), `scale`, `causal`, `window`, `softcap`, `kvLengths` and
   * `deterministic`. Time grows with `n` and not with the number of keys. Without gradients the keys
   * are read in place. With them, or at head dims above 256, they are gathered first, which is much slower.
   */
  keyIndices?: Tensor;
  /**
   * A probability from 0 to 1. The mask depends on the seed, the call's place in the random stream
   * and the score's position, so it is the same on every device, eager or compiled.
   */
  dropout?: number;
  /** Changes each score. The tensors that it captures have gradients. */
  scoreMod?: ScoreMod;
  /**
   * Says which keys a query sees. Its block mask is built once and shared between layers, until
   * something that the mod reads changes. The 8 most recently used are kept. A compiled function
   * builds each one once in its graph, on every call.
   */
  maskMod?: MaskMod;
  /** From `createBlockMask`, in place of `maskMod`. */
  blockMask?: BlockMask;
  /** The same bits on each run, gradients included. */
  deterministic?: boolean;
  /** For float8 inputs, or a float8 cache. */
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

const OFFSETS = check<AttentionOptions['cuSeqlens']>(
  PAIR.expected,
  (value) => isPlainObject(value) && PAIR.test({ ...value, kv: value.kv ?? value.q }),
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
  cuSeqlens: OFFSETS,
  kvLengths: KINDS.tensor,
  blockTable: KINDS.tensor,
  keyIndices: KINDS.tensor,
  dropout: DROPOUT_P,
  scoreMod: SCORE_MOD,
  maskMod: MASK_MOD,
  blockMask: BLOCK_MASK,
  deterministic: KINDS.boolean,
  descale: DESCALE,
  partitionSpec: PARTITION_SPEC,
};

/** What the forward op gives, which unless it `needsLse` may be only the output. */
function attended(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  options: AttentionOptions | undefined,
  needsLse: boolean,
): Tensor[] {
  const given = readOptions('attention', options, OPTIONS);
  const { segmentIds, cuSeqlens, descale, partitionSpec, layout } = given;
  if (q instanceof Tensor && k instanceof Tensor) expectSuitedOptions(q, k, given);
  if (given.keyIndices) return attendToChosen({ q, k, v }, given);
  if (partitionSpec) {
    const qkv = { q, k, v };
    const split = partitioned('attention', 'partitionSpec', qkv, partitionSpec, layout ?? 'bshd');
    return attended(split.q, split.k, split.v, { ...options, partitionSpec: undefined }, needsLse);
  }
  // Each field is named, since V8 takes microseconds over a rest pattern or a spread.
  const problem = {
    q,
    k,
    v,
    layout,
    scale: given.scale,
    causal: given.causal,
    window: given.window,
    softcap: given.softcap,
    alibiSlopes: given.alibiSlopes,
    bias: given.bias,
    sinks: given.sinks,
    segmentIdsQ: segmentIds?.q,
    segmentIdsKv: segmentIds?.kv,
    cuSeqlensQ: cuSeqlens?.q,
    cuSeqlensKv: cuSeqlens?.kv,
    kvLengths: given.kvLengths,
    blockTable: given.blockTable,
    dropout: given.dropout,
    deterministic: given.deterministic,
    descaleQ: descale?.q,
    descaleK: descale?.k,
    descaleV: descale?.v,
    outputOnly: !needsLse,
  };
  const hasMods = given.scoreMod ?? given.maskMod ?? given.blockMask;
  return attend(hasMods ? moddedProblem(problem, given) : problem);
}

/**
 * Like {@link attention}, and also returns `lse`, the natural log of each query's softmax
 * denominator. It is float32 `[B, H, Sq]`, or `[H, T]` for packed sequences. Both results are
 * differentiable. A query that sees no key has an `lse` of -∞, or of its sink if there is one.
 * The third result, `lseResidual`, is for {@link mergeAttention}.
 */
export function attentionWithLse(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  options?: AttentionOptions,
): Required<AttentionPart> {
  return temporaries(() => {
    const [out, lse, ...rest] = attended(q, k, v, options, true);
    return { out, lse, lseResidual: rest[rest.length - 1].detach() };
  });
}

/**
 * Computes softmax(q kᵀ · scale) v in a fused kernel, without storing the scores.
 *
 * By default `q` is `[batch, queries, heads, headDim]`, and `k` and `v` are
 * `[batch, keys, kvHeads, headDim]`. Query head h reads key head ⌊h / (heads / kvHeads)⌋. Head dims
 * run from 1 to 576, and v's may differ from q's. The dtype is float32, float16 or bfloat16, or
 * float8 as {@link Descale} describes. Any strides are accepted. The result is laid out in memory
 * as `q` is, so transposing it back needs no copy.
 *
 * - A query that sees no key gets 0, and has zero gradients.
 * - Scores are rounded to float32. A finite mask over a whole row, such as -1e9, rounds its scores
 *   to one value, so that row attends evenly, as in PyTorch.
 * - Bad offsets or lengths are an `INDEX_OUT_OF_RANGE` error: at once on the CPU, and on a GPU at
 *   the next read or `synchronize`. Nothing outside the tensors is touched.
 * - On a GPU, an input is first copied if it is expanded, if its rows are not aligned to 16 bytes,
 *   or if its head dim is not a multiple of 8 (16 in float8).
 * - A GPU splits small problems over more blocks, so the batch size can change a result's last bit.
 *   The values in the other sequences cannot.
 * - Head dims above 256 do not fit the fused kernels. They run as float32 matrix products over blocks
 *   of queries, also in memory linear in the length. That is much slower, skips no masked scores, is
 *   many nodes in a compiled graph, and cannot be sharded.
 * - Higher derivatives work with every option, in memory linear in the length. They run as ordinary
 *   float32 ops and skip no masked scores, so they are much slower.
 */
export function attention(q: Tensor, k: Tensor, v: Tensor, options?: AttentionOptions): Tensor {
  return temporaries(() => attended(q, k, v, options, false)[0]);
}
