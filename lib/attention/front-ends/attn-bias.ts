// xFormers' descriptions of masks. Lengths may be arrays or int32 tensors; with tensors nothing is read
// to the host, so a mask can be built inside a compiled function and change on each call.
import type { Device } from '../../backend/device';
import { badArgument } from '../../backend/errors';
import { check, expect, expectTensor, isPlainObject, KINDS, readOptions } from '../../core/checks';
import { temporaries } from '../../core/scope';
import { Tensor } from '../../core/tensor';
import { cat } from '../../ops/layout/joins';
import { arange } from '../../ops/creation';
import { tensor } from '../../ops/host/data';
import type { AttentionOptions } from '../attention';

export type Lengths = readonly number[] | Tensor;

const LENGTHS = check<Lengths>(
  'an array of whole numbers, 0 or more, or an int32 tensor of rank 1',
  (value) =>
    value instanceof Tensor
      ? value.dtype === 'int32' && value.ndim === 1
      : KINDS.ints.test(value) && value.every((length) => length >= 0),
);

const USER = 'memoryEfficientAttention';

function countOf(lengths: Lengths): number {
  return lengths instanceof Tensor ? lengths.shape[0] : lengths.length;
}

function onDevice(lengths: Lengths, device: Device): Tensor {
  return lengths instanceof Tensor
    ? lengths.to(device)
    : tensor(lengths, { dtype: 'int32', device });
}

/** Where each sequence starts in `x`, and where the last ends. The rows after that are in none. */
function offsets(name: string, lengths: Lengths, x: Tensor): Tensor {
  // The kernels check the sum of a tensor.
  const total = lengths instanceof Tensor ? 0 : lengths.reduce((sum, length) => sum + length, 0);
  if (x.shape[0] !== 1 || x.shape[1] < total) {
    const expected = `[1, ${total || 'length'}, heads, headDim], or longer, for this attnBias`;
    throw badArgument(USER, name, expected, x, 'SHAPE_MISMATCH');
  }
  const counts = onDevice(lengths, x.device);
  return cat([counts.newFull([1], 0), counts.cumsum(0)]);
}

function readLengths(where: string, qSeqlen: unknown, kvSeqlen: unknown): [Lengths, Lengths] {
  const [q, kv] = Object.entries({ qSeqlen, kvSeqlen }).map(([name, value]) => {
    const lengths = expect(where, name, value, LENGTHS);
    return lengths instanceof Tensor ? lengths : [...lengths];
  });
  if (countOf(q) !== countOf(kv))
    throw badArgument(
      where,
      'kvSeqlen',
      `${countOf(q)} lengths, like qSeqlen`,
      kvSeqlen,
      'SHAPE_MISMATCH',
    );
  return [q, kv];
}

export abstract class AttentionBias {
  /** @internal What it means for these `[batch, length, heads, headDim]` tensors. */
  abstract toOptions(q: Tensor, k: Tensor): AttentionOptions;
}

/** The first query sees the first key. */
export class LowerTriangularMask extends AttentionBias {
  /** With `bias`, that is added too. */
  constructor(private readonly bias?: Tensor) {
    super();
    if (bias !== undefined) expectTensor(new.target.name, 'bias', bias);
  }

  addBias(bias: Tensor): LowerTriangularMask {
    return new LowerTriangularMask(this.bias?.add(bias) ?? expectTensor('addBias', 'bias', bias));
  }

  /** @internal */
  toOptions(_q: Tensor, _k: Tensor): AttentionOptions {
    return { causal: 'top-left', bias: this.bias };
  }
}

/** The last query sees the last key. */
export class LowerTriangularFromBottomRightMask extends AttentionBias {
  /** @internal */
  toOptions(_q: Tensor, _k: Tensor): AttentionOptions {
    return { causal: 'bottom-right' };
  }
}

/**
 * Sequences laid end to end in a batch of one, where a query sees only the keys of its own
 * sequence. Make one with `fromSeqlens`, from arrays or int32 tensors. With tensors, the mask can
 * change on each call of a compiled function without a new trace. The lengths may add up to fewer
 * than the rows, and the remaining rows then give 0.
 */
export class BlockDiagonalMask extends AttentionBias {
  /** @internal */
  protected readonly causal: AttentionOptions['causal'] = false;
  private readonly qSeqlen: Lengths;
  private readonly kvSeqlen: Lengths;

  constructor(qSeqlen: Lengths, kvSeqlen: Lengths = qSeqlen) {
    super();
    [this.qSeqlen, this.kvSeqlen] = readLengths(new.target.name, qSeqlen, kvSeqlen);
  }

  static fromSeqlens<T>(
    this: new (q: Lengths, kv?: Lengths) => T,
    qSeqlen: Lengths | { qSeqlen: Lengths; kvSeqlen?: Lengths },
    kvSeqlen?: Lengths,
  ): T {
    if (!isPlainObject(qSeqlen)) return new this(qSeqlen, kvSeqlen);
    const named = readOptions('fromSeqlens', qSeqlen, { qSeqlen: LENGTHS, kvSeqlen: LENGTHS });
    return new this(named.qSeqlen as Lengths, named.kvSeqlen);
  }

  makeCausal(): BlockDiagonalCausalMask {
    return new BlockDiagonalCausalMask(this.qSeqlen, this.kvSeqlen);
  }

  makeCausalFromBottomright(): BlockDiagonalCausalFromBottomRightMask {
    return new BlockDiagonalCausalFromBottomRightMask(this.qSeqlen, this.kvSeqlen);
  }

  /** @internal */
  toOptions(q: Tensor, k: Tensor): AttentionOptions {
    return temporaries(() => ({
      causal: this.causal,
      cuSeqlens: { q: offsets('q', this.qSeqlen, q), kv: offsets('k', this.kvSeqlen, k) },
    }));
  }
}

/** Within each sequence, the first query sees the first key. */
export class BlockDiagonalCausalMask extends BlockDiagonalMask {
  /** @internal */
  protected override readonly causal = 'top-left';
}

/** Within each sequence, the last query sees the last key. */
export class BlockDiagonalCausalFromBottomRightMask extends BlockDiagonalMask {
  /** @internal */
  protected override readonly causal = 'bottom-right';
}

export interface PaddedKeys {
  /** They may add up to fewer than q's rows. The rest then give 0. */
  qSeqlen: Lengths;
  /** The room that each sequence's keys have. */
  kvPadding: number;
  /** How much of it each uses. */
  kvSeqlen: Lengths;
}

/** Queries laid end to end, and keys in slots of one size. Each sequence's last query sees its last key. */
export class BlockDiagonalCausalWithOffsetPaddedKeysMask extends AttentionBias {
  private readonly lengths: PaddedKeys;

  constructor(lengths: PaddedKeys) {
    super();
    const where = new.target.name;
    const given = readOptions(where, lengths, {
      qSeqlen: LENGTHS,
      kvPadding: KINDS.count,
      kvSeqlen: LENGTHS,
    });
    const [qSeqlen, kvSeqlen] = readLengths(where, given.qSeqlen, given.kvSeqlen);
    const kvPadding = expect(where, 'kvPadding', given.kvPadding, KINDS.count);
    if (!(kvSeqlen instanceof Tensor) && kvSeqlen.some((length) => length > kvPadding)) {
      throw badArgument(
        where,
        'kvSeqlen',
        `at most kvPadding, ${kvPadding}`,
        kvSeqlen,
        'INDEX_OUT_OF_RANGE',
      );
    }
    this.lengths = { qSeqlen, kvPadding, kvSeqlen };
  }

  /** Takes the three by name, or in xFormers' order. */
  static fromSeqlens(
    qSeqlen: Lengths | PaddedKeys,
    kvPadding?: number,
    kvSeqlen?: Lengths,
  ): BlockDiagonalCausalWithOffsetPaddedKeysMask {
    const lengths = isPlainObject(qSeqlen) ? qSeqlen : { qSeqlen, kvPadding, kvSeqlen };
    return new BlockDiagonalCausalWithOffsetPaddedKeysMask(lengths as PaddedKeys);
  }

  /** @internal */
  toOptions(q: Tensor, k: Tensor): AttentionOptions {
    const { qSeqlen, kvPadding, kvSeqlen } = this.lengths;
    const total = countOf(kvSeqlen) * kvPadding;
    if (k.shape[1] !== total)
      throw badArgument(
        USER,
        'k',
        `[1, ${total}, heads, headDim], for this attnBias`,
        k,
        'SHAPE_MISMATCH',
      );
    return temporaries(() => ({
      causal: 'bottom-right',
      cuSeqlens: {
        q: offsets('q', qSeqlen, q),
        kv: arange(0, total + 1, kvPadding, { device: k.device }),
      },
      kvLengths: onDevice(kvSeqlen, k.device),
    }));
  }
}
