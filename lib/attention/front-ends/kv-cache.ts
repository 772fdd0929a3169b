// flash-attn's call for decoding: append to a cache in place, then attend over it.
import { badArgument } from '../../backend/errors';
import { FLOAT8 } from '../../backend/view';
import {
  expectDtype,
  expectShape,
  expectTensor,
  KINDS,
  readOptions,
  type Checked,
} from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { mode, withMode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { repeatsElements } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import { dense } from '../../ops/layout/copies';
import { arange, full } from '../../ops/creation';
import { rotary } from '../../ops/layers/rotary';
import { DESCALE, type Descale } from '../float8';
import { moddedProblem } from '../mods/problem';
import { MASK_MOD, SCORE_MOD, type MaskMod, type ScoreMod } from '../mods/trace';
import { attend } from '../forward';
import { expectQkv, expectProblem } from '../problem';
import { SCORE_OPTIONS, type FlashScoreOptions } from './flash-attn';

export interface KvcacheOptions extends FlashScoreOptions {
  /** `[batch, count, kvHeads, headDim]`, both or neither: written into the caches from `cacheSeqlens`. */
  k?: Tensor;
  v?: Tensor;
  /** `[positions, pairs]`, both or neither: turn q and the new k. */
  rotaryCos?: Tensor;
  rotarySin?: Tensor;
  /** True by default. */
  rotaryInterleaved?: boolean;
  /** How many keys each sequence has before the new ones: a number, or int32 `[batch]`. It is not advanced. */
  cacheSeqlens?: number | Tensor;
  /** int32 `[batch]`: each sequence's row of the caches. */
  cacheBatchIdx?: Tensor;
  /** int32 `[batch]`: where each sequence starts in its row. */
  cacheLeftpad?: Tensor;
  /** int32 `[batch, pages]`. The caches are then `[pageCount, pageSize, kvHeads, headDim]`, with any page size. */
  blockTable?: Tensor;
  /** `[heads]`, as for `attention`. */
  sinks?: Tensor;
  /** As for `attention`. Positions count from the first query and from the sequence's first key. */
  scoreMod?: ScoreMod;
  maskMod?: MaskMod;
  /**
   * For caches in float8, as {@link Descale} describes. The new k and v have q's dtype, and are
   * divided by their factors as they are written. What then lies beyond ±448 is stored as ±448.
   */
  descale?: Descale;
  /** Accepted for flash-attn's sake. The kernel chooses its own. */
  numSplits?: number;
  /** Gives `[out, lse]`. */
  returnSoftmaxLse?: boolean;
}

const WHERE = 'flashAttnWithKvcache';
const { tensor } = KINDS;
const OPTIONS = {
  ...SCORE_OPTIONS,
  k: tensor,
  v: tensor,
  rotaryCos: tensor,
  rotarySin: tensor,
  rotaryInterleaved: KINDS.boolean,
  cacheSeqlens: KINDS.operand,
  cacheBatchIdx: tensor,
  cacheLeftpad: tensor,
  blockTable: tensor,
  sinks: tensor,
  scoreMod: SCORE_MOD,
  maskMod: MASK_MOD,
  descale: DESCALE,
  numSplits: KINDS.size,
  returnSoftmaxLse: KINDS.boolean,
};
type Options = Checked<typeof OPTIONS>;

const cacheAppend = register({
  name: 'attentionCacheAppend',
  schema: { fresh: 'tensor', cache: 'tensor', lengths: 'tensor', blockTable: 'tensor?' },
  takesFloat8: ['fresh', 'cache'],
  mutates: ['cache'],
  prepare: ({ fresh, cache, lengths, blockTable }) => ({
    fresh: fresh.storage.serial === cache.storage.serial ? fresh.clone() : fresh,
    lengths: dense(lengths),
    blockTable: dense(blockTable),
  }),
  meta: () => [],
  launches: (args) => ({ kernel: 'CacheAppend', ...args }),
});

function expectTogether(options: Options, first: keyof Options, second: keyof Options): void {
  if (options[first] !== undefined && options[second] === undefined)
    throw badArgument(WHERE, second, `given with ${first}`, undefined);
}

/** Checks all that the host can see, so that a refused call leaves the caches as they were. */
function expectConsistent(q: Tensor, kCache: Tensor, vCache: Tensor, options: Options): void {
  const { k, v, cacheSeqlens, cacheBatchIdx, cacheLeftpad, blockTable } = options;
  expectQkv(
    WHERE,
    { q, k: kCache, v: vCache, blockTable: blockTable ?? cacheBatchIdx },
    'bshd',
    true,
  );
  const needs = [
    ['k', 'v'],
    ['v', 'k'],
    ['k', 'cacheSeqlens'],
    ['rotaryCos', 'rotarySin'],
    ['rotarySin', 'rotaryCos'],
    ['rotaryCos', 'k'],
  ] as const;
  for (const [first, second] of needs) expectTogether(options, first, second);
  if (blockTable && cacheBatchIdx)
    throw badArgument(WHERE, 'cacheBatchIdx', 'left out with a blockTable', cacheBatchIdx);
  if ((blockTable ?? cacheBatchIdx) && kCache.numel() === 0)
    throw badArgument(WHERE, 'kCache', 'a cache with room in it', kCache, 'SHAPE_MISMATCH');

  const [batch] = q.shape;
  for (const [name, value] of Object.entries({
    cacheSeqlens,
    cacheBatchIdx,
    cacheLeftpad,
    blockTable,
  })) {
    if (typeof value !== 'object') continue;
    expectDtype(WHERE, name, value, 'int32');
    expectShape(
      WHERE,
      name,
      value,
      name === 'blockTable' ? [batch, value.shape.at(-1) ?? 0] : [batch],
      "with a row for each of q's sequences",
    );
  }
  for (const [name, fresh, cache] of [
    ['k', k, kCache],
    ['v', v, vCache],
  ] as const) {
    if (!fresh) continue;
    expectDtype(WHERE, name, fresh, q.dtype, cache.dtype === FLOAT8 ? 'q' : `${name}Cache`);
    expectShape(
      WHERE,
      name,
      fresh,
      [batch, k?.shape[1] ?? 1, ...cache.shape.slice(2)],
      '[batch, count, kvHeads, headDim]',
    );
    if (repeatsElements(cache))
      throw badArgument(WHERE, `${name}Cache`, 'a tensor that is not expanded', cache);
  }
  const room = kCache.shape[1] * (blockTable?.shape[1] ?? 1) - (k?.shape[1] ?? 0);
  if (
    typeof cacheSeqlens === 'number' &&
    !(Number.isInteger(cacheSeqlens) && cacheSeqlens >= 0 && cacheSeqlens <= room)
  ) {
    throw badArgument(
      WHERE,
      'cacheSeqlens',
      `a whole number from 0 to ${room}, which leaves room for the new keys`,
      cacheSeqlens,
      'INDEX_OUT_OF_RANGE',
    );
  }
}

function appendAndAttend(q: Tensor, kCache: Tensor, vCache: Tensor, options: Options): Tensor[] {
  const {
    k,
    v,
    rotaryCos,
    rotarySin,
    rotaryInterleaved = true,
    cacheSeqlens,
    causal,
    windowSize: window,
    descale,
  } = options;
  const { device } = q;
  const lengths =
    typeof cacheSeqlens === 'number'
      ? full([q.shape[0]], cacheSeqlens, { dtype: 'int32', device })
      : cacheSeqlens;
  // A row of the cache is a page that holds a whole sequence.
  const blockTable = options.blockTable ?? options.cacheBatchIdx?.unsqueeze(1);
  const turned = (x: Tensor, advancing: boolean): Tensor => {
    if (!rotaryCos || !rotarySin || !lengths) return x;
    const positions = advancing
      ? lengths.unsqueeze(1).add(arange(x.shape[1], { device }))
      : lengths.unsqueeze(1);
    return rotary(x, rotaryCos, rotarySin, { interleaved: rotaryInterleaved, positions });
  };
  const plain = {
    // With no mask, flash-attn puts every query at the first new position.
    q: turned(q, !!causal || !!window?.some((side) => side >= 0)),
    k: kCache,
    v: vCache,
    blockTable,
    kvLengths: k ? lengths?.add(k.shape[1]) : lengths,
    kvStarts: options.cacheLeftpad,
    scale: options.softmaxScale,
    causal,
    window,
    softcap: options.softcap,
    alibiSlopes: options.alibiSlopes,
    sinks: options.sinks,
    ...{ descaleQ: descale?.q, descaleK: descale?.k, descaleV: descale?.v },
  };
  const problem = options.scoreMod || options.maskMod ? moddedProblem(plain, options) : plain;
  if (k && v && lengths) {
    expectProblem(problem);
    const append = (x: Tensor, cache: Tensor, factors?: Tensor): void => {
      const scaled = factors ? x.div(factors.unsqueeze(1).unsqueeze(3)) : x;
      cacheAppend({ fresh: scaled.to(cache.dtype), cache, lengths, blockTable });
    };
    append(turned(k, true), kCache, descale?.k);
    append(v, vCache, descale?.v);
  }
  return attend(problem);
}

/**
 * Writes the new `k` and `v` into the caches, and then attends over the caches, as in decoding. q
 * is `[batch, queries, heads, headDim]`, and the caches are `[batch, capacity, kvHeads, headDim]`.
 * It has no gradient, and under autocast it works in the caches' dtype, unless that is float8.
 *
 * On a GPU, a long chunk of queries over a paged cache first copies its keys and values to
 * contiguous memory, where the kernels are a fifth faster on Hopper and about three times as fast
 * elsewhere. That happens only while the block table spans at most 1 GiB, so keep the table no wider
 * than the batch needs. A cache whose head dim is not a multiple of 8, or whose rows are not aligned
 * to 16 bytes, is copied on every call.
 */
export function flashAttnWithKvcache<const O extends KvcacheOptions>(
  q: Tensor,
  kCache: Tensor,
  vCache: Tensor,
  options?: O,
): O extends { returnSoftmaxLse: true } ? [out: Tensor, lse: Tensor] : Tensor;
export function flashAttnWithKvcache(
  given: Tensor,
  kCache: Tensor,
  vCache: Tensor,
  options?: KvcacheOptions,
): Tensor | Tensor[] {
  const read = readOptions(WHERE, options, OPTIONS);
  const tensors = Object.entries({ q: given, kCache, vCache }).map(
    ([name, value]) => [name, expectTensor(WHERE, name, value)] as const,
  );
  for (const [name, value] of [...tensors, ...Object.entries(read)]) {
    if (!tensor.test(value) || value.device === kCache.device) continue;
    throw badArgument(WHERE, name, `on ${kCache.device}, like kCache`, value, 'DEVICE_MISMATCH');
  }
  const dtype = mode.autocast && (kCache.dtype === FLOAT8 ? mode.autocast : kCache.dtype);
  return withMode({ grad: false, autocast: undefined }, () =>
    temporaries(() => {
      const cast = <T extends Tensor | undefined>(x: T): T => (dtype && x ? (x.to(dtype) as T) : x);
      const [q, ready] = [cast(given), { ...read, k: cast(read.k), v: cast(read.v) }];
      expectConsistent(q, kCache, vCache, ready);
      const [out, lse] = appendAndAttend(q, kCache, vCache, ready);
      return read.returnSoftmaxLse ? [out, lse] : out;
    }),
  );
}
