// The optimizer's steps, and the held-out loss.
import { setImmediate as nextTurn } from 'node:timers/promises';
import * as ft from '../..';
import type { PretrainedModel } from '../model';
import { tokensIn, type Dataset, type Item } from './dataset';
import { Preference, supervised, type Objective } from './objectives';
import type { Plan } from './options';
import { groupsOf } from './packing';
import type { Replicas } from './replicas';
import { trainedPart } from './run-folder';

export class Trainer {
  /** What a checkpoint holds. */
  readonly parts: Record<string, ft.Stateful>;
  readonly #trained: ft.nn.Parameter[];
  readonly #optimizer: ft.optim.AdamW;
  readonly #scheduler: ft.optim.LambdaLR;
  readonly #objective: Objective;

  constructor(
    model: PretrainedModel,
    private readonly dataset: Dataset,
    private readonly plan: Plan,
    private readonly replicas: Replicas,
    { steps, warmupSteps }: { steps: number; warmupSteps: number },
  ) {
    this.#trained = model.parameters().filter(({ requiresGrad }) => requiresGrad);
    if (this.#trained.length === 0)
      throw new ft.FlashtraceError(
        'INVALID_ARGUMENT',
        "finetune: all of the model's parameters are frozen",
      );
    const groups = [
      { params: this.#trained.filter(({ ndim }) => ndim > 1), weightDecay: plan.weightDecay },
      { params: this.#trained.filter(({ ndim }) => ndim <= 1), weightDecay: 0 },
    ];
    this.#optimizer = new ft.optim.AdamW(
      groups.filter(({ params }) => params.length > 0),
      { lr: plan.lr },
    );
    this.#optimizer.zeroGrad();
    this.#scheduler = new ft.optim.LambdaLR(
      this.#optimizer,
      ft.optim.cosineSchedule(steps, { warmupSteps }),
    );
    this.parts = {
      model: trainedPart(model),
      optimizer: this.#optimizer,
      scheduler: this.#scheduler,
    };
    this.#objective =
      plan.method === 'dpo'
        ? (this.parts.preference = new Preference(
            model,
            plan,
            dataset.trainCount + dataset.heldOutCount,
          ))
        : supervised(model, plan);
  }

  /** What a new run does before its first step. */
  async prepare(): Promise<void> {
    if (!(this.#objective instanceof Preference)) return;
    for (const items of [this.dataset.training(), this.dataset.heldOut()]) {
      for await (const { group, isOwn } of this.#grouped(items)) {
        this.plan.signal?.throwIfAborted();
        if (isOwn) await this.#objective.measureReference(group);
      }
    }
    await this.#objective.shareReference(this.replicas);
  }

  /** Gives the batch's loss. A step that would make the weights NaN is not taken. */
  async step(batch: readonly Item[]): Promise<number> {
    const scale = 1 / this.#objective.weightOf(batch);
    try {
      const [own, norm] = await ft.scope(async () => {
        const sums = [ft.zeros([], { device: this.#trained[0].device })];
        for (const group of groupsOf(this.#shareOf(batch), this.plan.microBatchTokens)) {
          sums.push(this.#objective.lossOf(group, scale));
          await nextTurn();
        }
        await this.replicas.sumGradients(this.#trained);
        return ft
          .stack([
            ft.stack(sums).sum().mul(scale),
            ft.optim.clipGradNorm(this.#trained, this.plan.maxGradNorm),
          ])
          .data();
      });
      const [loss] = await this.replicas.sum([own]);
      if (!Number.isFinite(loss + norm))
        throw new ft.FlashtraceError(
          'INVALID_ARGUMENT',
          `finetune: the loss became ${loss}, and its gradient's norm ${norm}. Try a smaller lr`,
        );
      this.#optimizer.step();
      this.#scheduler.step();
      return loss;
    } finally {
      // Gradients that stay in place let every group of a shape use one trace and one CUDA graph.
      ft.noGrad(() => this.#trained.forEach(({ grad }) => grad?.zero_()));
    }
  }

  dropGradients(): void {
    this.#optimizer.zeroGrad();
  }

  async heldOutLoss(): Promise<number> {
    let [sum, weight] = [0, 0];
    for await (const { group, isOwn } of this.#grouped(this.dataset.heldOut())) {
      if (isOwn) sum += (await ft.scope(() => this.#objective.lossOf(group).data()))[0];
      weight += this.#objective.weightOf(group);
    }
    return (await this.replicas.sum([sum]))[0] / weight;
  }

  /** The ranks take examples in turn, longest first, so that they have similar numbers of tokens. */
  #shareOf(batch: readonly Item[]): Item[] {
    return batch
      .toSorted((a, b) => tokensIn(b.example) - tokensIn(a.example))
      .filter((_, index) => this.replicas.owns(index));
  }

  /** Groups of up to `microBatchTokens`, in order. The ranks own them in turn. */
  async *#grouped(items: AsyncIterable<Item>): AsyncGenerator<{ group: Item[]; isOwn: boolean }> {
    let [group, tokens, count] = [[] as Item[], 0, 0];
    for await (const item of items) {
      const size = tokensIn(item.example);
      if (group.length > 0 && tokens + size > this.plan.microBatchTokens) {
        yield { group, isOwn: this.replicas.owns(count++) };
        await nextTurn();
        [group, tokens] = [[], 0];
      }
      group.push(item);
      tokens += size;
    }
    if (group.length > 0) yield { group, isOwn: this.replicas.owns(count) };
  }
}
