// The functions of flash-attn: [batch, length, heads, headDim], and causal masks aligned bottom-right.
import { badArgument } from '../../backend/errors';
import { expectTensor, KINDS, readOptions } from '../../core/checks';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { DROPOUT_P } from '../../ops/random/dropout';
import type { TensorPair } from '../attention';
import { attend } from '../forward';
import { SOFTCAP, WINDOW } from '../problem';
import { readQkv } from './shared';

export interface FlashScoreOptions {
  softmaxScale?: number;
  causal?: boolean;
  /** `[left, right]`, inclusive; -1 for no bound. */
  windowSize?: readonly [number, number];
  softcap?: number;
  alibiSlopes?: Tensor;
}

export interface FlashAttnOptions extends FlashScoreOptions {
  dropoutP?: number;
  deterministic?: boolean;
  /** For tests: gives `[out, lse, sDmask]`. */
  returnAttnProbs?: boolean;
}

export interface FlashAttnVarlenOptions extends FlashAttnOptions {
  /** Needed only with `returnAttnProbs`, to size `sDmask`. */
  maxSeqlenQ?: number;
  maxSeqlenK?: number;
  /** As for `attention`: k and v are then caches of pages, and `cuSeqlensK` gives only the lengths. */
  blockTable?: Tensor;
}

export type FlashAttnResult<Options> = Options extends { returnAttnProbs: true }
  ? [out: Tensor, lse: Tensor, sDmask: Tensor]
  : Tensor;

export const SCORE_OPTIONS = {
  softmaxScale: KINDS.finite,
  causal: KINDS.boolean,
  windowSize: WINDOW,
  softcap: SOFTCAP,
  alibiSlopes: KINDS.tensor,
};
const OPTIONS = {
  ...SCORE_OPTIONS,
  dropoutP: DROPOUT_P,
  deterministic: KINDS.boolean,
  returnAttnProbs: KINDS.boolean,
};
const VARLEN_OPTIONS = {
  ...OPTIONS,
  maxSeqlenQ: KINDS.size,
  maxSeqlenK: KINDS.size,
  blockTable: KINDS.tensor,
};

/** `inputs` gives q, k and v, inside the scope that frees them. */
function flash<Options>(
  where: string,
  inputs: () => Tensor[],
  options: unknown,
  cuSeqlens?: TensorPair,
): FlashAttnResult<Options> {
  const read = readOptions(
    where,
    options,
    (cuSeqlens ? VARLEN_OPTIONS : OPTIONS) as typeof VARLEN_OPTIONS,
  );
  const {
    softmaxScale: scale,
    windowSize: window,
    dropoutP: dropout,
    returnAttnProbs: returnSDmask,
    ...same
  } = read;
  const layout = cuSeqlens ? 'thd' : 'bshd';
  return temporaries(() => {
    const [q, k, v] = inputs();
    const [out, lse, , sDmask] = attend({
      ...readQkv(where, { q, k, v }, layout, read.blockTable),
      ...{ layout, scale, window, dropout, returnSDmask, ...same },
      cuSeqlensQ: cuSeqlens && expectTensor(where, 'cuSeqlensQ', cuSeqlens.q),
      cuSeqlensKv: cuSeqlens && expectTensor(where, 'cuSeqlensK', cuSeqlens.kv),
    });
    return returnSDmask ? [out, lse, sDmask.detach()] : out;
  }) as FlashAttnResult<Options>;
}

/** The parts of `[...leading, count, heads, headDim]`. */
function unpack(where: string, name: string, packed: Tensor, leading: readonly string[]): Tensor[] {
  const count = name.length;
  if (
    expectTensor(where, name, packed).ndim === leading.length + 3 &&
    packed.shape[leading.length] === count
  )
    return packed.unbind(leading.length);
  throw badArgument(
    where,
    name,
    `[${leading.join(', ')}, ${count}, heads, headDim]`,
    packed,
    'SHAPE_MISMATCH',
  );
}

const BATCHED = ['batch', 'length'];
const PACKED = ['tokens'];

/**
 * flash-attn's `flash_attn_func`, for tensors of shape `[batch, length, heads, headDim]`. A causal
 * mask aligns the last query with the last key.
 */
export function flashAttnFunc<const O extends FlashAttnOptions>(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  options?: O,
): FlashAttnResult<O> {
  return flash<O>('flashAttnFunc', () => [q, k, v], options);
}

/** `qkv` is `[batch, length, 3, heads, headDim]`. */
export function flashAttnQkvpackedFunc<const O extends FlashAttnOptions>(
  qkv: Tensor,
  options?: O,
): FlashAttnResult<O> {
  const where = 'flashAttnQkvpackedFunc';
  return flash<O>(where, () => unpack(where, 'qkv', qkv, BATCHED), options);
}

/** `kv` is `[batch, length, 2, kvHeads, headDim]`. */
export function flashAttnKvpackedFunc<const O extends FlashAttnOptions>(
  q: Tensor,
  kv: Tensor,
  options?: O,
): FlashAttnResult<O> {
  const where = 'flashAttnKvpackedFunc';
  return flash<O>(where, () => [q, ...unpack(where, 'kv', kv, BATCHED)], options);
}

/** q, k and v are `[tokens, heads, headDim]`, and the offsets int32 `[batch + 1]`. */
export function flashAttnVarlenFunc<const O extends FlashAttnVarlenOptions>(
  q: Tensor,
  k: Tensor,
  v: Tensor,
  cuSeqlensQ: Tensor,
  cuSeqlensK: Tensor,
  options?: O,
): FlashAttnResult<O> {
  return flash<O>('flashAttnVarlenFunc', () => [q, k, v], options, {
    q: cuSeqlensQ,
    kv: cuSeqlensK,
  });
}

/** For sequences laid end to end, where `qkv` is `[tokens, 3, heads, headDim]`. */
export function flashAttnVarlenQkvpackedFunc<
  const O extends FlashAttnOptions & { maxSeqlen?: number },
>(qkv: Tensor, cuSeqlens: Tensor, options?: O): FlashAttnResult<O> {
  const where = 'flashAttnVarlenQkvpackedFunc';
  const { maxSeqlen, ...rest } = readOptions(where, options, { ...OPTIONS, maxSeqlen: KINDS.size });
  const widened = { ...rest, maxSeqlenQ: maxSeqlen, maxSeqlenK: maxSeqlen };
  return flash<O>(where, () => unpack(where, 'qkv', qkv, PACKED), widened, {
    q: cuSeqlens,
    kv: cuSeqlens,
  });
}

/** For sequences laid end to end, where `kv` is `[tokens, 2, kvHeads, headDim]`. */
export function flashAttnVarlenKvpackedFunc<const O extends FlashAttnVarlenOptions>(
  q: Tensor,
  kv: Tensor,
  cuSeqlensQ: Tensor,
  cuSeqlensK: Tensor,
  options?: O,
): FlashAttnResult<O> {
  const where = 'flashAttnVarlenKvpackedFunc';
  return flash<O>(where, () => [q, ...unpack(where, 'kv', kv, PACKED)], options, {
    q: cuSeqlensQ,
    kv: cuSeqlensK,
  });
}
