// `flashtrace finetune`: from a model and a file to a tuned model or an adapter.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import * as ft from '..';
import { finetune, loadModel, type FinetuneResult } from '../models';
import { LORA_OPTIONS } from '../models/lora';
import { FINETUNE_OPTIONS as KINDS } from '../models/training/options';
import { formatCount, lossCurve } from './format';
import { dtypeFlag, readModelFlags, tokenizerFor, usageOf } from './model-flags';
import { joinQuietly } from './ranks';
import { Interruption } from './train/interruption';
import { badFlag, UsageError } from './usage';

const NUMBERS = {
  lora: { kind: LORA_OPTIONS.rank, help: 'train adapters of this rank, and not all the weights' },
  loraAlpha: {
    kind: LORA_OPTIONS.alpha,
    help: "the adapters' scale times their rank (twice the rank)",
  },
  epochs: { kind: KINDS.epochs, help: 'passes over the data (3)' },
  steps: { kind: KINDS.steps, help: 'in place of --epochs' },
  batchSize: { kind: KINDS.batchSize, help: 'examples in a step (8)' },
  lr: { kind: KINDS.lr, help: 'peak learning rate (2e-5, or 2e-4 with --lora; less with --dpo)' },
  warmupSteps: { kind: KINDS.warmupSteps, help: '(a tenth of the steps)' },
  weightDecay: { kind: KINDS.weightDecay, help: 'for matrices (0)' },
  beta: { kind: KINDS.beta, help: 'for --dpo (0.1)' },
  maxLength: { kind: KINDS.maxLength, help: 'the most tokens in a row, or in a window of text' },
  microBatchTokens: {
    kind: KINDS.microBatchTokens,
    help: 'tokens in the model at once; fewer need less memory',
  },
  heldOut: {
    kind: KINDS.heldOut,
    help: 'the share of the examples that is kept from training (0.05)',
  },
  saveEverySeconds: { kind: KINDS.saveEverySeconds, help: 'between checkpoints (600)' },
  seed: { kind: KINDS.seed, help: 'for the order of the data, the adapters and dropout (0)' },
};

const OTHERS = {
  '--dpo': 'learn from rows of prompt, chosen and rejected',
  '--merge': 'with --lora, write a whole model and not an adapter',
  '--recompute': 'use less memory and more time',
  '--save-dtype T': 'of the saved weights (that in which they came)',
  '--eval-data FILE': 'in place of --held-out',
};

const USAGE = usageOf(
  [
    'Usage: flashtrace finetune MODEL DATA OUTPUT [options]',
    '',
    'MODEL is a folder, or a name on the Hugging Face Hub. DATA is a text file, or JSONL or Parquet',
    'whose rows have text, or prompt and completion, or messages. OUTPUT is a new or empty folder.',
    'Ctrl-C and SIGTERM save a checkpoint there, and the same command goes on from it.',
    'Under mpirun, srun or torchrun, each rank has the whole model and takes a share of every batch.',
    'Exits with 0 when done, 1 on a failure, 2 on a bad flag, 130 after Ctrl-C and 143 after SIGTERM.',
  ],
  NUMBERS,
  OTHERS,
);

function report({ losses, heldOutLosses, stopped }: FinetuneResult, output: string): void {
  if (stopped)
    return console.log(
      `\nStopped after step ${losses.length}. The same command goes on from there.`,
    );
  console.log(`\nTraining loss\n${lossCurve(losses)}\n`);
  const [first, last] = [heldOutLosses.at(0), heldOutLosses.at(-1)];
  if (first && last)
    console.log(`Held-out loss ${first.loss.toFixed(4)} before, and ${last.loss.toFixed(4)} after`);
  console.log(`Saved ${output}, with a plot in ${join(output, 'losses.svg')}`);
}

export async function finetuneCommand(args: string[]): Promise<void> {
  const { values, positionals, numbers, loading } = readModelFlags(
    'finetune',
    args,
    NUMBERS,
    OTHERS,
  );
  if (values.help) return console.log(USAGE);
  if (positionals.length !== 3)
    throw badFlag('finetune', 'the arguments', 'MODEL DATA OUTPUT', positionals);
  const [[name, data, output], { lora: rank, loraAlpha: alpha, ...settings }] = [
    positionals,
    numbers,
  ];
  if (alpha !== undefined && rank === undefined) throw new UsageError('--lora-alpha needs --lora');
  const saveDtype = dtypeFlag('finetune', 'save-dtype', values);

  // Weights that learn stay in float32, and autocast lowers them. Frozen ones need not.
  const {
    device: kind,
    revision,
    dtype = rank && kind !== 'cpu' ? 'bfloat16' : 'float32',
  } = loading();
  const world = joinQuietly(kind);
  // The first rank of each machine downloads the files, and the others then find them in the cache.
  const waits = world.localRank > 0 && !existsSync(name);
  if (waits) ft.distributed.barrier();
  const model = await loadModel(name, { device: world.device, dtype, revision });
  const tokenizer = await tokenizerFor(name, values);
  if (!waits) ft.distributed.barrier();
  const size = model.parameters().reduce((sum, parameter) => sum + parameter.numel(), 0);
  console.log(`Model   ${name}: ${formatCount(size)} parameters, in ${dtype} on ${model.device}`);
  if (world.size > 1) console.log(`Ranks   ${world.size}, through ${world.engine?.toUpperCase()}`);

  const [interruption, stopper] = [new Interruption(), new AbortController()];
  interruption.listen();
  for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => stopper.abort());
  const run = (): Promise<FinetuneResult> =>
    finetune(model, {
      ...settings,
      tokenizer,
      data,
      output,
      lora: rank ? { rank, alpha } : undefined,
      method: values.dpo ? 'dpo' : 'supervised',
      saveDtype,
      merge: values.merge === true,
      recompute: values.recompute === true,
      evalData: values['eval-data'] as string | undefined,
      signal: stopper.signal,
    });
  try {
    report(await interruption.deferDuring(run), output);
  } catch (error) {
    if (error !== stopper.signal.reason) throw error;
    console.log('Stopped before the first step.');
  }
  process.exitCode = interruption.exitCode;
}
