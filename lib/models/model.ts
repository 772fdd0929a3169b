import * as ft from '..';
import { expect, kind, KINDS, readOptions, type Checked, type Json, type Kind } from './checks';

export type FloatType = 'float32' | 'bfloat16' | 'float16';

export interface Placement {
  device?: ft.Device;
  dtype?: FloatType;
}

/** Each tensor is int32 `[batch, length]`, unless it says otherwise. */
export interface ForwardOptions {
  /** 0 for padding, which no token sees, and 1 elsewhere. It may be bool. */
  attentionMask?: ft.Tensor;
  /** For packed rows, in place of `attentionMask`: a token sees only those of its own id. */
  segmentIds?: ft.Tensor;
  /** 0, 1, 2, … by default. Packed rows start again from 0 in each segment. */
  positions?: ft.Tensor;
  /** The whole length of each token's sequence, which `longrope` needs. By default its row's. */
  lengths?: ft.Tensor;
  /** `[count]`: indices into the flattened batch. The logits are then `[count, vocabulary]`. */
  logitsAt?: ft.Tensor;
  /** Keeps only each layer's input, and computes the rest again in the backward pass. */
  recompute?: boolean;
  /** For BERT and RoBERTa: which text of a pair each token is from. */
  tokenTypeIds?: ft.Tensor;
  /** For T5, `[batch, decoderLength]`: the decoder's input. */
  decoderIds?: ft.Tensor;
  /** For T5 with `segmentIds`, `[batch, decoderLength]`. */
  decoderSegmentIds?: ft.Tensor;
}

/** What came with a model's weights, and is written again by `saveModel`. */
export interface Origin {
  /** The name on the Hub, or the folder's full path. */
  readonly name: string;
  readonly dtype: FloatType;
  readonly files: ReadonlyMap<string, Uint8Array>;
}

/** A model of one of the families, under the parameter names of `transformers`. */
export abstract class PretrainedModel extends ft.nn.Module {
  #config: Json;
  #origin: Origin | undefined;

  /** The contents of `generation_config.json`, from which an `Engine` takes its defaults. */
  generationConfig: Record<string, unknown> = {};

  /** @internal Where the weights are stored as they now are, which an adapter names as its base. */
  storedAt: { readonly name: string; readonly revision?: string } | undefined;

  /** The most tokens in a sequence. */
  abstract readonly contextLength: number;

  /** The table of the tokens' embeddings. */
  abstract get inputEmbeddings(): ft.nn.Embedding;

  /** From int32 ids `[batch, length]` to logits, or to an encoder's last hidden states. */
  abstract override forward(ids: ft.Tensor, options?: ForwardOptions): ft.Tensor;

  /** @internal */
  constructor(config: Json) {
    super();
    this.#config = config;
  }

  /** The contents of `config.json`. */
  get config(): Json {
    return this.#config;
  }

  get device(): ft.Device {
    return this.inputEmbeddings.weight.device;
  }

  get dtype(): FloatType {
    return this.inputEmbeddings.weight.dtype as FloatType;
  }

  /** @internal */
  get origin(): Origin | undefined {
    return this.#origin;
  }

  /** @internal */
  set origin(origin: Origin) {
    this.#origin = origin;
  }

  /** @internal */
  amendConfig(changes: Json): void {
    this.#config = { ...this.#config, ...changes };
  }

  /** @internal A stored tensor's name in this model, or undefined for one that it has no use for. */
  nameOf(stored: string): string | undefined {
    return stored.endsWith('.inv_freq') ? undefined : stored;
  }

  /** @internal Gives the state dict that stored tensors make, and drops or adds modules to suit them. */
  fromStored(stored: ft.nn.StateDict): ft.nn.StateDict {
    return stored;
  }

  /** @internal The tensors of a state dict as files have them. */
  toStored(state: ft.nn.StateDict): ft.nn.StateDict {
    return state;
  }
}

export const MODEL = kind<PretrainedModel>(
  'a model from loadModel or createModel',
  (value) => value instanceof PretrainedModel,
);

const IDS = kind<ft.Tensor>(
  'an int32 tensor [batch, length]',
  (value) => value instanceof ft.Tensor && value.dtype === 'int32' && value.ndim === 2,
);

export const expectIds = (name: string, ids: unknown): ft.Tensor =>
  expect('forward', name, ids, IDS);

const SHARED = { attentionMask: KINDS.tensor, segmentIds: KINDS.tensor, recompute: KINDS.boolean };

/** Checks the arguments of a `forward`, which has the options `own` besides those that all have. */
export function readForward<K extends Record<string, Kind<unknown>>>(
  ids: ft.Tensor,
  options: unknown,
  own: K,
): Checked<K> & Checked<typeof SHARED> {
  expectIds('ids', ids);
  const read = readOptions('forward', options, { ...SHARED, ...own }) as Checked<typeof SHARED>;
  if (read.attentionMask && read.segmentIds)
    throw new ft.FlashtraceError(
      'INVALID_ARGUMENT',
      'forward: give attentionMask or segmentIds, and not both',
    );
  return read as Checked<K> & Checked<typeof SHARED>;
}

/** Runs `fn` with dropout off, and leaves each module's mode as it was. */
export function evaluating<T>(model: ft.nn.Module, fn: () => T): T {
  const training = model.training ? model.modules().filter((module) => module.training) : [];
  for (const module of training) module.training = false;
  try {
    return ft.noGrad(fn);
  } finally {
    for (const module of training) module.training = true;
  }
}
