// The op that sorts a mask's blocks into empty, partial and full, and the sharing of its results.
import type { Device } from '../../backend/device';
import { ENUMS } from '../../backend/kernels/enums';
import type { Shape } from '../../backend/view';
import { VALUE_KEY } from '../../core/dispatch/arguments';
import { register } from '../../core/dispatch/dispatch';
import { mode } from '../../core/mode';
import { keep } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { dense } from '../../ops/layout/copies';
import { modsOf } from './launches';
import { MASK_SCHEMA } from './schema';
import { CLASSIFIER } from './selection';
import type { Traced } from './trace';

/** The tile of the fastest kernels. */
export const BLOCK_SIZE: readonly [number, number] = [128, 128];

/** The values of a table of blocks. */
export const BLOCK_KINDS = ENUMS.BlockKind;

export interface Extent {
  readonly batch: number;
  readonly heads: number;
  readonly qLen: number;
  readonly kvLen: number;
  readonly blockSize: Shape;
  readonly device: Device;
  /** For packed sequences, whose totals the lengths then are. */
  readonly cuSeqlensQ?: Tensor;
  readonly cuSeqlensKv?: Tensor;
  /** The mod is not asked about the keys that these leave out. */
  readonly kvLengths?: Tensor;
  readonly kvStarts?: Tensor;
}

/** The tensors that place each sequence. */
const PLACES = ['cuSeqlensQ', 'cuSeqlensKv', 'kvLengths', 'kvStarts'] as const;

/** Gives int32 `[batch, heads, rows, columns]`, with a spare row for each packed sequence. */
const attentionBlocks = register({
  name: 'attentionBlocks',
  schema: {
    ...MASK_SCHEMA,
    ...({ batch: 'size', heads: 'count', qLen: 'size', kvLen: 'size', device: 'device' } as const),
    ...({ cuSeqlensQ: 'tensor?', cuSeqlensKv: 'tensor?' } as const),
    ...({ kvLengths: 'tensor?', kvStarts: 'tensor?' } as const),
  },
  prepare: (args) => Object.fromEntries(PLACES.map((name) => [name, dense(args[name])])),
  meta({ batch, heads, qLen, kvLen, blockSize: [queries, keys] = BLOCK_SIZE, cuSeqlensQ }) {
    const rows = Math.ceil(qLen / queries) + (cuSeqlensQ ? cuSeqlensQ.shape[0] - 1 : 0);
    return { shape: [batch, heads, rows, Math.ceil(kvLen / keys)], dtype: 'int32' };
  },
  launches: (args, blocks) => ({
    kernel: 'ClassifyBlocks',
    batch: args.batch,
    heads: args.heads,
    queries: args.qLen,
    keys: args.kvLen,
    sequences: args,
    mods: modsOf({ ...args, blocks }, blocks.storage.device, CLASSIFIER),
  }),
});

/** Sequences and heads that the mask cannot tell apart share their blocks. */
function narrowed({ expression }: Traced, extent: Extent): Extent {
  const differ = expression.reads('sequence') || Boolean(extent.kvLengths ?? extent.kvStarts);
  return {
    ...extent,
    batch: differ ? extent.batch : 1,
    heads: expression.reads('head') ? extent.heads : 1,
  };
}

export function classifyBlocks(mask: Traced, extent: Extent): Tensor {
  return attentionBlocks({
    maskMod: mask.expression,
    maskTensors: mask.tensors,
    ...narrowed(mask, extent),
  });
}

/** Equal for two tensors only while they hold the same values. */
function contentsOf({ storage, offset, shape, strides, dtype }: Tensor): string {
  const source = `${storage.serial} ${storage.version}`;
  return `${source} ${offset} ${shape.join()} ${strides.join()} ${dtype}`;
}

/** A model has few masks, and the least recently used makes way. */
const MAX_SHARED = 8;
const sharedEagerly = new Map<string, Tensor>();

/** Like `classifyBlocks`, but the result is not the caller's, and serves every equal call. */
export function sharedBlocks(mask: Traced, extent: Extent): Tensor {
  const { batch, heads, qLen, kvLen, blockSize, device } = narrowed(mask, extent);
  const read = [...mask.tensors, ...PLACES.map((name) => extent[name])];
  const key = JSON.stringify([
    [mask.expression[VALUE_KEY](), batch, heads, qLen, kvLen, blockSize, device],
    read.map((x) => x && contentsOf(x)),
  ]);

  // A compiled function classifies on each call, so that its graph is the same whatever has changed.
  const known = mode.tracer?.shared ?? sharedEagerly;
  const blocks = known.get(key) ?? keep(classifyBlocks(mask, extent));
  known.delete(key);
  if (known.set(key, blocks).size > MAX_SHARED) {
    const [[oldest, unwanted]] = known;
    known.delete(oldest);
    unwanted.dispose();
  }
  return blocks;
}
