import * as ft from '../..';
import { expect, type Json } from '../checks';
import { saveModel } from '../files/save';
import { adaptersOf, addLora, mergeLora } from '../lora';
import { MODEL, type PretrainedModel } from '../model';
import { expectNotQuantized } from '../quantized/layer';
import { Dataset, tokensIn } from './dataset';
import { ExampleReader } from './examples';
import { planOf, type FinetuneOptions, type Plan } from './options';
import { Replicas } from './replicas';
import type { History } from './report';
import { RunFolder } from './run-folder';
import { Trainer } from './trainer';

export interface FinetuneResult extends History {
  /** Whether a signal ended it early. The same call then goes on from there. */
  stopped: boolean;
}

/** All that a resumed run must share with the stopped one. */
interface RunSettings extends Json {
  readonly steps: number;
  readonly batchSize: number;
  readonly warmupSteps: number;
}

function settingsOf(model: PretrainedModel, dataset: Dataset, plan: Plan): RunSettings {
  const { method, beta, lr, weightDecay, maxGradNorm, seed } = plan;
  const batchSize = Math.min(plan.batchSize, dataset.trainCount);
  const steps = plan.steps ?? Math.ceil((plan.epochs * dataset.trainCount) / batchSize);
  const { warmupSteps = Math.floor(steps / 10) } = plan;
  const lora = adaptersOf(model).at(0)?.layer.settings ?? null;
  return {
    model: model.origin?.name ?? null,
    data: dataset.digest,
    examples: dataset.trainCount,
    heldOut: dataset.heldOutCount,
    method,
    beta,
    lora,
    batchSize,
    steps,
    lr,
    warmupSteps,
    weightDecay,
    maxGradNorm,
    seed,
  };
}

/** Holds SIGTERM back while `work` runs. If nothing else listens for it, it then ends the process. */
async function deferringSigterm<T>(work: (hasCome: () => boolean) => Promise<T>): Promise<T> {
  let [hasCome, isFatal] = [false, false];
  const listener = (): void => {
    isFatal ||= !hasCome && process.listenerCount('SIGTERM') === 1;
    hasCome = true;
  };
  process.prependListener('SIGTERM', listener);
  const result = await work(() => hasCome).finally(() => process.off('SIGTERM', listener));
  if (isFatal) process.kill(process.pid, 'SIGTERM');
  return result;
}

/** Takes the steps that `history` lacks, and adds their losses to it. */
async function takeSteps(
  trainer: Trainer,
  dataset: Dataset,
  plan: Plan,
  { steps, batchSize }: RunSettings,
  history: History,
  goesOn: () => Promise<boolean>,
): Promise<void> {
  const { evalEvery = Math.ceil(steps / 10), onProgress } = plan;
  const first = history.losses.length;
  const measure = async (step: number): Promise<number | undefined> => {
    const isDue =
      (step % evalEvery === 0 || step === steps) && history.heldOutLosses.at(-1)?.step !== step;
    if (dataset.heldOutCount === 0 || !isDue) return undefined;
    const loss = await trainer.heldOutLoss();
    history.heldOutLosses.push({ step, loss });
    return loss;
  };
  onProgress({
    step: first,
    steps,
    heldOutLoss: await measure(first),
    tokensPerSecond: 0,
    secondsLeft: NaN,
  });
  if (first === steps) return;

  const start = performance.now();
  let tokens = 0;
  for await (const batch of dataset.batches(batchSize, first)) {
    const loss = await trainer.step(batch);
    const step = history.losses.push(loss);
    const heldOutLoss = await measure(step);
    const seconds = (performance.now() - start) / 1000;
    for (const { example } of batch) tokens += tokensIn(example);
    onProgress({
      step,
      steps,
      loss,
      heldOutLoss,
      tokensPerSecond: tokens / seconds,
      secondsLeft: (seconds / (step - first)) * (steps - step),
    });
    if (step === steps || !(await goesOn())) return;
  }
}

/**
 * Trains a model in place, in full or with LoRA, and leaves it in eval mode. `output` gets the
 * model or its adapter, with the losses in `losses.json` and their plot in `losses.svg`. A step's
 * rows are packed end to end, and none attends to another. Float16 weights are refused, and so is a
 * mixture of experts whose config asks for a router loss or jitter.
 *
 * It writes `checkpoint.safetensors` in `output` on a timer. On SIGTERM, or when `signal` aborts,
 * it finishes the step, and saves the checkpoint and, unless `merge` is set, the model so far. If
 * the program has no listener of its own for SIGTERM, the signal then ends it.
 *
 * The same call resumes from the checkpoint, with the losses of an unbroken run, and other data or
 * settings are refused. With LoRA, a checkpoint holds no frozen weights. A finished run removes it.
 *
 * After `ft.distributed.init()`, every rank must call it. Each has the whole model and takes a share of
 * every batch, so the losses are those of one process, unless the model has dropout. Rank 0 writes.
 */
export async function finetune(
  model: PretrainedModel,
  options: FinetuneOptions,
): Promise<FinetuneResult> {
  const plan = planOf(expect('finetune', 'model', model, MODEL), options);
  expectNotQuantized('finetune', model);
  const { tokenizer, output, lora, merge, signal } = plan;
  const replicas = new Replicas(model.device);
  const folder = output === undefined ? undefined : await RunFolder.open(output, replicas);
  const dataset = await Dataset.scan(
    new ExampleReader(model, tokenizer, plan.method, plan.maxLength),
    plan,
  );

  ft.manualSeed(plan.seed);
  if (lora && !(folder?.resumes && adaptersOf(model).length > 0)) addLora(model, lora);
  const settings = settingsOf(model, dataset, plan);
  if (folder?.resumes) await folder.expectSameRun(settings);
  const trainer = new Trainer(model, dataset, plan, replicas, settings);
  if (!folder?.resumes) await trainer.prepare();
  const history = folder?.resumes
    ? await folder.restore(trainer.parts)
    : { losses: [], heldOutLosses: [] };

  if (settings.lora === null) model.storedAt = undefined;

  return deferringSigterm(async (isTerminated) => {
    let savedAt = performance.now();
    const goesOn = async (): Promise<boolean> => {
      // A signal or the timer reaches the ranks at different steps, and all must act at the same one.
      const [stops, saves] = await replicas.any(
        signal?.aborted === true || isTerminated(),
        performance.now() - savedAt >= 1000 * plan.saveEverySeconds,
      );
      if (stops || !saves) return !stops;
      await folder?.saveCheckpoint(trainer.parts, history, settings);
      savedAt = performance.now();
      return true;
    };
    // Dropout would blur DPO's comparison with the model's start.
    model.train(plan.method !== 'dpo');
    await takeSteps(trainer, dataset, plan, settings, history, goesOn).finally(() => {
      trainer.dropGradients();
      model.eval();
    });

    const stopped = history.losses.length < settings.steps;
    if (stopped) await folder?.saveCheckpoint(trainer.parts, history, settings);
    if (merge && !stopped) mergeLora(model);
    await replicas.onFirst(async () => {
      if (folder && !(merge && stopped))
        await saveModel(folder.path, model, { tokenizer, dtype: plan.saveDtype });
      if (folder && !stopped)
        await folder.saveLosses(history).then(() => folder.removeCheckpoint());
    });
    return { ...history, stopped };
  });
}
