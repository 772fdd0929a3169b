import * as ft from '../..';
import { Encoder } from '../blocks/encoder';
import { either, expect, kind, KINDS, oneOf, readOptions, wholeNumber } from '../checks';
import { adaptersOf, LORA_OPTIONS, type LoraOptions } from '../lora';
import type { FloatType, PretrainedModel } from '../model';
import { Settings } from '../settings';
import { TOKENIZER, type Tokenizer } from '../tokenizer';
import type { Method } from './examples';
import { printProgress, type FinetuneProgress } from './report';
import type { Data } from './rows';

export interface FinetuneOptions {
  tokenizer: Tokenizer;
  /**
   * A JSONL, Parquet or UTF-8 text file, or an array of rows. Kinds of row may be mixed:
   *
   * - `messages`, and perhaps `tools`: the assistant's turns are learned, each through its closing
   *   token, except those with `weight: 0`.
   * - `prompt` and `completion`: the completion and an end token are learned. Strings are joined as
   *   they are, and messages go through the chat template. T5 takes only strings.
   * - `text`: all of it is learned, in windows of `maxLength`. A text file is one such row.
   * - `prompt`, `chosen` and `rejected`, for DPO: each answer is like a `completion`, or is a whole
   *   chat if there is no `prompt`.
   *
   * Every row is checked before training. One of more than `maxLength` tokens is an error, so
   * nothing is cut off. Files are streamed, and shuffled within windows of about 4 million tokens.
   * A line may be 64 MiB. Parquet is read a row group at a time, and must be uncompressed or use
   * Snappy.
   */
  data: Data;
  /** A new or empty folder, or that of a stopped run to go on with. Without it, nothing is written. */
  output?: string;
  /** Trains adapters, and not the weights. */
  lora?: LoraOptions;
  /** With LoRA, writes a whole model and not an adapter. */
  merge?: boolean;
  /**
   * By default, the dtype that the weights came in. `'float32'` keeps changes that are too small
   * for bfloat16.
   */
  saveDtype?: FloatType;
  /**
   * `'supervised'` by default. `'dpo'` measures the starting model once, so it holds no second
   * copy.
   */
  method?: Method;
  /** For DPO: 0.1 by default. A larger one keeps the model nearer its start. */
  beta?: number;
  /** Passes over the data: 3 by default. */
  epochs?: number;
  /** In place of `epochs`. */
  steps?: number;
  /** Examples in a step: 8 by default. */
  batchSize?: number;
  /** The peak: 2e-5 by default, 2e-4 with LoRA, and a twentieth of those for DPO. */
  lr?: number;
  /** A tenth of the steps by default. The rate then falls to 0 on a cosine. */
  warmupSteps?: number;
  /** For matrices: 0 by default. */
  weightDecay?: number;
  /** 1 by default. */
  maxGradNorm?: number;
  /** The most tokens in a row, by default the model's context, and in a window of text, by default 512. */
  maxLength?: number;
  /** The most tokens that go through the model at once: 4,096 by default, and 1,024 on the CPU. */
  microBatchTokens?: number;
  /** Saves memory by computing each layer again in the backward pass. */
  recompute?: boolean;
  /** Computes in bfloat16. With float32 weights, that is the default on a GPU since Ampere. */
  autocast?: boolean;
  /** The share of the examples that is kept from training, up to 256 of them: 0.05 by default. */
  heldOut?: number;
  /** In place of `heldOut`. */
  evalData?: Data;
  /** Steps between held-out losses: a tenth of the run by default. */
  evalEvery?: number;
  /** Seconds between checkpoints: 600 by default. */
  saveEverySeconds?: number;
  /** 0 by default. It goes to `ft.manualSeed` too. */
  seed?: number;
  /** Stops after the step in hand, and saves. */
  signal?: AbortSignal;
  /** Called before the first step and after each. By default, progress is printed to stderr. */
  onProgress?: (progress: FinetuneProgress) => void;
}

const DATA = either(KINDS.name, kind<readonly object[]>('an array of rows', Array.isArray));

export const FINETUNE_OPTIONS = {
  tokenizer: TOKENIZER,
  data: DATA,
  output: KINDS.name,
  lora: KINDS.object,
  merge: KINDS.boolean,
  saveDtype: KINDS.dtype,
  method: oneOf('supervised', 'dpo'),
  beta: KINDS.positive,
  epochs: KINDS.positive,
  steps: KINDS.count,
  batchSize: KINDS.count,
  lr: KINDS.nonNegative,
  warmupSteps: KINDS.size,
  weightDecay: KINDS.nonNegative,
  maxGradNorm: KINDS.positive,
  maxLength: KINDS.count,
  microBatchTokens: KINDS.count,
  recompute: KINDS.boolean,
  autocast: KINDS.boolean,
  heldOut: KINDS.rate,
  evalData: DATA,
  evalEvery: KINDS.count,
  saveEverySeconds: KINDS.nonNegative,
  seed: KINDS.int,
  signal: KINDS.signal,
  onProgress: kind<(progress: FinetuneProgress) => void>(
    'a function',
    (value) => typeof value === 'function',
  ),
};

type Defaulted =
  | 'method'
  | 'beta'
  | 'epochs'
  | 'batchSize'
  | 'lr'
  | 'weightDecay'
  | 'maxGradNorm'
  | 'microBatchTokens'
  | 'autocast'
  | 'saveEverySeconds'
  | 'seed'
  | 'onProgress';

/** The options, with the defaults that do not depend on the data. */
export type Plan = FinetuneOptions & Required<Pick<FinetuneOptions, Defaulted>>;

function expectTrainable(model: PretrainedModel): void {
  if (model instanceof Encoder)
    throw new ft.FlashtraceError(
      'NOT_SUPPORTED',
      `finetune needs a decoder or T5, but the model is a ${String(model.config.model_type)}. Train an encoder in a loop of your own`,
    );
  if (model.dtype === 'float16')
    throw new ft.FlashtraceError(
      'DTYPE_MISMATCH',
      "finetune: float16 gradients underflow. Load the model with the dtype 'bfloat16' or 'float32'",
    );
  new Settings('config.json', model.config).refuse({
    output_router_logits: false,
    router_jitter_noise: 0,
  });
}

export function planOf(model: PretrainedModel, options: unknown): Plan {
  const given = readOptions('finetune', options, FINETUNE_OPTIONS);
  expectTrainable(model);
  const refuse = (message: string): never => {
    throw new ft.FlashtraceError('INVALID_ARGUMENT', `finetune: ${message}`);
  };
  for (const [a, b] of [
    ['steps', 'epochs'],
    ['heldOut', 'evalData'],
  ])
    if (a in given && b in given) refuse(`give ${a} or ${b}, and not both`);
  if ('maxLength' in given)
    expect('finetune', 'maxLength', given.maxLength, wholeNumber(4, model.contextLength));
  if ('beta' in given && given.method !== 'dpo') refuse("beta needs the method 'dpo'");
  const lora = given.lora && readOptions('finetune: lora', given.lora, LORA_OPTIONS);
  const isLora = lora !== undefined || adaptersOf(model).length > 0;
  if (given.merge && !isLora) refuse('merge needs lora');
  const isGpu = model.device !== 'cpu';
  return {
    method: 'supervised',
    beta: 0.1,
    epochs: 3,
    batchSize: 8,
    lr: (isLora ? 2e-4 : 2e-5) / (given.method === 'dpo' ? 20 : 1),
    weightDecay: 0,
    maxGradNorm: 1,
    microBatchTokens: isGpu ? 4096 : 1024,
    autocast:
      model.dtype === 'float32' && isGpu && ft.deviceInfo(model.device).architecture !== 'sm_75',
    saveEverySeconds: 600,
    seed: 0,
    onProgress: ft.distributed.currentWorld()?.rank ? () => undefined : printProgress(),
    ...given,
    lora,
    tokenizer: expect('finetune', 'tokenizer', given.tokenizer, TOKENIZER),
    data: expect('finetune', 'data', given.data, DATA),
  };
}
