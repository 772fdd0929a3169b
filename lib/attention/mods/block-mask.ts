import { inspect } from 'node:util';
import { canonical, type Device } from '../../backend/device';
import { badArgument, FlashtraceError } from '../../backend/errors';
import { check, expect, KINDS, numberThat, readOptions } from '../../core/checks';
import { mode, noGrad } from '../../core/mode';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { unsharded } from '../../ops/sharding/marks';
import { MAX_LENGTH } from '../problem';
import { BLOCK_SIZE, classifyBlocks, type Extent } from './blocks';
import { pictureOf, sparsityOf } from './picture';
import { expectReadable, MASK_MOD, traceMask, type MaskMod, type Traced } from './trace';

export interface BlockMaskOptions {
  /** Needed only by a mod that reads `b`. */
  batch?: number | null;
  /** Query heads. Needed only by a mod that reads `h`. */
  heads?: number | null;
  qLen: number;
  kvLen: number;
  /** One size, or `[queries, keys]`; 128 by default. It affects only speed. */
  blockSize?: number | readonly [number, number];
  /** By default, that of the tensors that the mod captures, or else `'cpu'`. */
  device?: Device;
}

const WHERE = 'createBlockMask';
const LENGTH = numberThat(
  `a whole number from 0 to ${MAX_LENGTH}`,
  (length) => KINDS.size.test(length) && length <= MAX_LENGTH,
);
const isSide = (side: unknown): boolean => LENGTH.test(side) && side > 0;
const countOrNull = check<number | null>(
  'a whole number from 1 to 2^31 - 1, or null',
  (value) => value === null || (KINDS.count.test(value) && value < 2 ** 31),
);
const OPTIONS = {
  batch: countOrNull,
  heads: countOrNull,
  qLen: LENGTH,
  kvLen: LENGTH,
  blockSize: check<number | readonly [number, number]>(
    `a whole number from 1 to ${MAX_LENGTH}, or [queries, keys]`,
    (value) =>
      Array.isArray(value)
        ? value.length === 2 && [0, 1].every((i) => isSide(value[i]))
        : isSide(value),
  ),
  device: KINDS.device,
};

/** A mask mod, with which of its blocks are empty, partial and full. `createBlockMask` makes one. */
export class BlockMask {
  readonly qLen: number;
  readonly kvLen: number;
  /** Queries and keys. */
  readonly blockSize: readonly [number, number];
  /**
   * int32 `[batch, heads, rows, columns]`: 0 for an empty block, 1 for a partial one and 2 for a full
   * one. The first two sizes are 1 where the mod does not read `b` or `h`.
   */
  readonly blocks: Tensor;
  /** The handles of `#traced`, where a scope that returns the mask finds and spares them. */
  private readonly captured: readonly Tensor[];
  readonly #traced: Traced;
  /** The tensors that it depends on, and what each showed. */
  readonly #sources: readonly { tensor: Tensor; serial: number; version: number }[];

  /** @internal */
  constructor(
    readonly maskMod: MaskMod,
    { expression, tensors }: Traced,
    extent: Extent,
  ) {
    this.captured = tensors.map((tensor) => unsharded(tensor).detach());
    this.#traced = { expression, tensors: this.captured };
    this.blocks = classifyBlocks(this.#traced, extent);
    this.qLen = extent.qLen;
    this.kvLen = extent.kvLen;
    this.blockSize = Object.freeze([extent.blockSize[0], extent.blockSize[1]] as const);
    this.#sources = [...tensors, this.blocks].map((tensor) => {
      const { serial, version } = tensor.storage;
      return { tensor, serial, version };
    });
    Object.freeze(this);
  }

  get device(): Device {
    return this.blocks.device;
  }

  /** The percentage of blocks that are empty. It reads from the device. */
  sparsity(): number {
    return sparsityOf(this.blocks.dataSync());
  }

  /** A picture of the first sequence and head. It reads from the device. */
  toString(): string {
    const title = `BlockMask(${this.qLen} × ${this.kvLen} in blocks of ${this.blockSize.join(' × ')} on ${this.device}`;
    const { disposed, storage, shape } = this.blocks;
    if (disposed || storage.fake || mode.tracer || this.device === 'meta') return `${title})`;
    const kinds = this.blocks.dataSync();
    return `${title}, ${sparsityOf(kinds).toFixed(1)}% sparse)\n${pictureOf(kinds, shape)}`;
  }

  dispose(): void {
    for (const tensor of [this.blocks, ...this.captured]) tensor.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  /** @internal Its traced mod, once it is known to describe these scores. */
  tracedFor({ batch, heads, qLen, kvLen, device }: Extent): Traced {
    this.blocks.expectUsable('attention', 'blockMask');
    const { expression } = this.#traced;
    const refuse = (expected: string, code: 'SHAPE_MISMATCH' | 'DEVICE_MISMATCH'): never => {
      throw badArgument('attention', 'blockMask', `one created with ${expected}`, this, code);
    };
    if (qLen !== this.qLen || kvLen !== this.kvLen)
      refuse(`qLen ${qLen} and kvLen ${kvLen}`, 'SHAPE_MISMATCH');
    if (expression.reads('sequence') && batch !== this.blocks.shape[0])
      refuse(`batch ${batch}`, 'SHAPE_MISMATCH');
    if (expression.reads('head') && heads !== this.blocks.shape[1])
      refuse(`heads ${heads}`, 'SHAPE_MISMATCH');
    if (device !== this.device) refuse(`device '${device}'`, 'DEVICE_MISMATCH');

    const changed = this.#sources.find(
      ({ tensor: { storage }, serial, version }) =>
        storage.serial !== serial || storage.version !== version,
    );
    if (!changed) return this.#traced;
    throw new FlashtraceError(
      'INVALID_ARGUMENT',
      `attention: blockMask was created from a ${changed.tensor.summary()} that has since changed. Create it again, or pass maskMod, which keeps up`,
    );
  }
}

Object.defineProperty(BlockMask.prototype, inspect.custom, {
  value(this: BlockMask, _depth: number, { brief }: { brief?: boolean }): string {
    const [batch, heads] = this.blocks.shape;
    return brief
      ? `one with batch ${batch}, heads ${heads}, qLen ${this.qLen} and kvLen ${this.kvLen} on ${this.device}`
      : this.toString();
  },
});

export const BLOCK_MASK = check<BlockMask>(
  'a BlockMask, from createBlockMask',
  (value) => value instanceof BlockMask,
);

/**
 * Finds the blocks of scores that a mask leaves empty, partial and full, so that attention can skip
 * the empty ones. It is one op on the device, so it can be called in a compiled function.
 *
 * Attention refuses the block mask for other sizes, and once a tensor that its mod captured has
 * changed. With packed sequences only its mod is used.
 */
export function createBlockMask(maskMod: MaskMod, options: BlockMaskOptions): BlockMask {
  expect(WHERE, 'maskMod', maskMod, MASK_MOD);
  const given = readOptions(WHERE, options, OPTIONS);
  const [qLen, kvLen] = (['qLen', 'kvLen'] as const).map((name) =>
    expect(WHERE, name, given[name], LENGTH),
  );
  const { batch, heads, blockSize: size = BLOCK_SIZE } = given;
  return temporaries(() =>
    noGrad(() => {
      const mask = traceMask(maskMod, canonical(given.device ?? 'cpu'));
      const device = canonical(given.device ?? mask.tensors.at(0)?.device ?? 'cpu');
      expectReadable('maskMod', mask, device, qLen * kvLen > 0);
      if (!batch && mask.expression.reads('sequence'))
        throw badArgument(WHERE, 'batch', 'given, since maskMod reads b', batch);
      if (!heads && mask.expression.reads('head'))
        throw badArgument(WHERE, 'heads', 'given, since maskMod reads h', heads);
      const blockSize = typeof size === 'number' ? [size, size] : size;
      const extent = { batch: batch ?? 1, heads: heads ?? 1, qLen, kvLen, blockSize, device };
      return new BlockMask(maskMod, mask, extent);
    }),
  );
}
