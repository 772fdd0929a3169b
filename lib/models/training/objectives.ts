// What training lowers. Each loss is a sum over a group of examples, so that groups add up to a batch.
import * as ft from '../..';
import { evaluating, type PretrainedModel } from '../model';
import type { Item } from './dataset';
import { IGNORED } from './examples';
import type { Plan } from './options';
import { pack, type Packed } from './packing';
import type { Replicas } from './replicas';

export interface Objective {
  /** What a sum of losses is divided by. */
  weightOf(items: readonly Item[]): number;
  /** Gives the group's loss. With `scale`, it also adds that multiple of the loss's gradients. */
  lossOf(items: readonly Item[], scale?: number): ft.Tensor;
}

function tokenLosses(
  model: PretrainedModel,
  { ids, options, targets }: Packed,
  { autocast, recompute }: Plan,
): ft.Tensor {
  const run = (): ft.Tensor =>
    ft.crossEntropy(model.forward(ids, { ...options, recompute }), targets, {
      reduction: 'none',
      ignoreIndex: IGNORED,
    });
  return (autocast ? ft.autocast('bfloat16', run) : run()).to('float32');
}

/** Makes `lossOf` from a loss in ops. */
function differentiated<T>(
  model: PretrainedModel,
  loss: (inputs: T) => ft.Tensor,
): (inputs: T, scale?: number) => ft.Tensor {
  const learn = ft.compile((inputs: T, scale: ft.Tensor) => {
    const sum = loss(inputs);
    sum.mul(scale).backward();
    return sum.detach();
  });
  return (inputs, scale) =>
    scale === undefined
      ? evaluating(model, () => loss(inputs))
      : learn(inputs, ft.tensor(scale, { device: model.device }));
}

/** The mean cross-entropy of the learned tokens. */
export function supervised(model: PretrainedModel, plan: Plan): Objective {
  const run = differentiated(model, (packed: Packed) => tokenLosses(model, packed, plan).sum());
  return {
    weightOf: (items) =>
      items.reduce(
        (sum, { example }) => sum + example[0].targets.filter((token) => token !== IGNORED).length,
        0,
      ),
    lossOf: (items, scale) =>
      ft.scope(() => run(pack(items, model.device, plan.microBatchTokens), scale)),
  };
}

/**
 * Direct preference optimisation. A pair's margin is the log-probability of its chosen answer less
 * that of its rejected one. The margins of the model as it starts are measured once, so that no
 * second model is held.
 */
export class Preference implements Objective, ft.Stateful {
  #reference: Float32Array;
  readonly #run: (inputs: Packed & { reference: ft.Tensor }, scale?: number) => ft.Tensor;

  constructor(
    private readonly model: PretrainedModel,
    private readonly plan: Plan,
    count: number,
  ) {
    this.#reference = new Float32Array(count);
    this.#run = differentiated(model, (inputs) => {
      const { reference } = inputs;
      const gain = this.#margins(inputs, reference.shape[0]).sub(reference).mul(plan.beta);
      // -log sigmoid(gain) is the cross-entropy of the first of the logits [gain, 0].
      const first = ft.zeros(gain.shape, { dtype: 'int32', device: gain.device });
      return ft.crossEntropy(ft.stack([gain, ft.zerosLike(gain)], 1), first, { reduction: 'sum' });
    });
  }

  async measureReference(items: readonly Item[]): Promise<void> {
    const { model } = this;
    const margins = await ft.scope(() =>
      evaluating(model, () =>
        this.#margins(pack(items, model.device, this.plan.microBatchTokens), items.length),
      ).data(),
    );
    items.forEach(({ index }, i) => (this.#reference[index] = margins[i]));
  }

  /** Each rank has measured some of the margins, and has 0 for the others. */
  async shareReference(replicas: Replicas): Promise<void> {
    this.#reference.set(await replicas.sum(this.#reference));
  }

  weightOf(items: readonly Item[]): number {
    return items.length;
  }

  lossOf(items: readonly Item[], scale?: number): ft.Tensor {
    const { device } = this.model;
    const reference = items.map(({ index }) => this.#reference[index]);
    return ft.scope(() =>
      this.#run(
        {
          ...pack(items, device, this.plan.microBatchTokens),
          reference: ft.tensor(reference, { device }),
        },
        scale,
      ),
    );
  }

  stateDict(): ft.nn.StateDict {
    return { reference: ft.tensor(this.#reference) };
  }

  loadStateDict({ reference }: ft.nn.StateDict): void {
    this.#reference = Float32Array.from(reference.dataSync());
  }

  #margins(packed: Packed, pairs: number): ft.Tensor {
    const isOwn = packed.owners.eq(
      ft.arange(2 * pairs, { device: this.model.device }).unsqueeze(1),
    );
    const [chosen, rejected] = ft
      .where(isOwn, tokenLosses(this.model, packed, this.plan), 0)
      .sum(1)
      .view([pairs, 2])
      .unbind(1);
    return rejected.sub(chosen);
  }
}
