// Fine-tuning on several ranks. Each has the whole model and takes a share of every batch, and their
// gradients are summed. One process is the same with a single rank, and runs no collective.
import * as ft from '../..';

const BUCKET_ELEMENTS = 1 << 23;

/** Runs of tensors that each fill a bucket, so that small ones share a collective. */
function bucketsOf(tensors: readonly ft.Tensor[]): ft.Tensor[][] {
  const buckets: ft.Tensor[][] = [];
  let room = 0;
  for (const tensor of tensors) {
    if (tensor.numel() > room || buckets.length === 0) {
      buckets.push([]);
      room = BUCKET_ELEMENTS;
    }
    buckets[buckets.length - 1].push(tensor);
    room -= tensor.numel();
  }
  return buckets;
}

export class Replicas {
  readonly rank: number;
  readonly size: number;

  constructor(private readonly device: ft.Device) {
    ({ rank: this.rank, size: this.size } = ft.distributed.currentWorld() ?? { rank: 0, size: 1 });
  }

  /** Whether the `index`th piece of some work is this rank's. */
  owns(index: number): boolean {
    return index % this.size === this.rank;
  }

  /** Adds up each of the values over the ranks, in float32 where there are several. */
  async sum(values: ArrayLike<number>): Promise<number[]> {
    if (this.size === 1) return Array.from(values);
    const own = Float32Array.from(values);
    return Array.from(
      await ft.scope(() => this.#summed(ft.tensor(own, { device: this.device })).data()),
    );
  }

  /** For each flag, whether any rank has it set. */
  async any(...flags: boolean[]): Promise<boolean[]> {
    return (await this.sum(flags.map(Number))).map(Boolean);
  }

  /** A parameter that no rank has used keeps no gradient, as in one process. */
  async sumGradients(parameters: readonly ft.Tensor[]): Promise<void> {
    if (this.size === 1) return;
    const counts = await this.sum(parameters.map(({ grad }) => Number(grad !== null)));
    const used = parameters.filter((_, i) => counts[i] > 0);
    for (const bucket of bucketsOf(used)) {
      ft.scope(() => {
        const grads = bucket.map((weight) => (weight.grad ??= ft.keep(ft.zerosLike(weight))));
        const flat = this.#summed(ft.cat(grads.map((grad) => grad.flatten().to('float32'))));
        const sums = flat.split(grads.map((grad) => grad.numel()));
        grads.forEach((grad, i) => grad.copy_(sums[i].view(grad.shape)));
      });
    }
  }

  /** Rank 0 does `work`, while the others wait and learn whether it failed. */
  async onFirst(work: () => Promise<void>): Promise<void> {
    const [outcome] = await Promise.allSettled([this.rank === 0 && work()]);
    const [hasFailed] = await this.any(outcome.status === 'rejected');
    if (outcome.status === 'rejected') throw outcome.reason;
    if (hasFailed)
      throw new ft.FlashtraceError('DISTRIBUTED', 'finetune: rank 0 could not write the output');
  }

  #summed(x: ft.Tensor): ft.Tensor {
    return ft.ops.allReduce({ x, ranks: [...Array(this.size).keys()] }) as ft.Tensor;
  }
}
