// The training loop of `flashtrace train`, and the example of one.
import * as ft from '../..';
import type { Gpt } from './gpt';
import { activationDtype, type Precision } from './precision';

export interface TrainingConfig {
  readonly batch: number;
  readonly steps: number;
  readonly lr: number;
  readonly dtype: Precision;
}

/** A short warm-up, then half a cosine down to a tenth. */
function learningRate(step: number, { lr, steps }: TrainingConfig): number {
  const warmth = Math.min((step + 1) / Math.min(100, steps / 10), 1);
  return lr * warmth * (0.55 + 0.45 * Math.cos((Math.PI * step) / steps));
}

/** The loss of predicting each next token in the windows of `text` that begin at `starts`. */
function windowLoss(
  model: Gpt,
  text: ft.Tensor,
  starts: ft.Tensor,
  length: number,
  dtype: TrainingConfig['dtype'],
): ft.Tensor {
  const places = starts.add(ft.arange(length, { device: text.device }));
  return ft.autocast(dtype, () =>
    ft.crossEntropy(model.forward(text.at(places)), text.at(places.add(1))),
  );
}

export function makeOptimizer(model: Gpt): ft.optim.Optimizer {
  return new ft.optim.AdamW(model.parameters(), { betas: [0.9, 0.99], weightDecay: 0.1 });
}

/**
 * Trains on `text`, a tensor of ids, from step `first`. After each step it hands `report` the loss
 * and the count of steps, and stops if that answers false.
 */
export async function train(
  model: Gpt,
  optimizer: ft.optim.Optimizer,
  text: ft.Tensor,
  config: TrainingConfig & { readonly first: number; readonly mesh?: ft.Mesh },
  report: (loss: ft.Tensor, done: number) => Promise<boolean>,
): Promise<ft.CompileStats> {
  const { context } = model.config;
  const { mesh } = config;

  // All of this is one graph, the choice of the batch included.
  const step = ft.compile(
    () => {
      const all = ft.randint(0, text.shape[0] - context, [config.batch, 1], {
        device: text.device,
      });
      const starts = mesh ? ft.markSharding(all, mesh, ['data', null]) : all;
      optimizer.zeroGrad();
      const loss = windowLoss(model, text, starts, context, config.dtype);
      loss.backward();
      ft.optim.clipGradNorm(model.parameters(), 1);
      optimizer.step();
      return loss;
    },
    { fullgraph: true },
  );

  model.train();
  for (let done = config.first; done < config.steps; done++) {
    optimizer.lr = learningRate(done, config);
    if (!(await report(step(), done + 1))) break;
  }
  return step.stats;
}

const MAX_VALIDATION_TOKENS = 1 << 20;

/** The mean loss over windows laid end to end: all of them, or evenly spread ones of a long text. */
export async function validate(
  model: Gpt,
  text: ft.Tensor,
  { batch, dtype }: TrainingConfig,
): Promise<number> {
  const length = Math.min(model.config.context, text.shape[0] - 1);
  const available = Math.floor((text.shape[0] - 1) / length);
  const windows = Math.min(available, Math.ceil(MAX_VALIDATION_TOKENS / length));
  const spacing = Math.floor(available / windows) * length;
  model.eval();
  let total = 0;
  for (let first = 0; first < windows; first += batch) {
    const count = Math.min(batch, windows - first);
    const [loss] = await ft.scope(() => {
      const starts = ft
        .arange(first, first + count, { device: text.device })
        .mul(spacing)
        .unsqueeze(1);
      return ft.noGrad(() => windowLoss(model, text, starts, length, dtype)).data();
    });
    total += loss * count;
  }
  return total / windows;
}

/** Continues from the token `first` by `count` more, through a key-value cache. */
export async function sample(
  model: Gpt,
  first: number,
  count: number,
  { dtype }: TrainingConfig,
): Promise<number[]> {
  const { context } = model.config;
  const cache = model.eval().makeCache(1, activationDtype(dtype));
  const { device } = cache.slots;
  const draw = ft.compile((unseen: ft.Tensor) => {
    const logits = ft.noGrad(() => ft.autocast(dtype, () => model.forward(unseen, cache)));
    return logits.select(1, -1).to('float32').div(0.8).softmax().multinomial(1);
  });

  const ids = [first];
  for (let held = 0; ids.length <= count;) {
    // Positions are absolute, so a full cache starts again from the later half of its text.
    const full = held === context;
    if (full) cache.lengths.zero_();
    const unseen = ids.slice(full ? -Math.ceil(context / 2) : -1);
    held = (full ? 0 : held) + unseen.length;
    ids.push(
      ...(await ft.scope(() => draw(ft.tensor([unseen], { dtype: 'int32', device })).data())),
    );
  }
  return ids;
}
