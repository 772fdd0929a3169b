// Mixtures of experts. Each token goes through a few of many MLPs, whose weights are stacked.
import * as ft from '../..';
import { wholeNumber } from '../checks';
import type { Placement } from '../model';
import type { Settings } from '../settings';
import { ACTIVATIONS, randomParameter, type Activation } from './layers';

export const chosenCount = (settings: Settings, experts: number): number =>
  settings.get('num_experts_per_tok', wholeNumber(1, experts));

/** Takes the likeliest experts. With `normalise`, their weights add up to 1. */
export function routeBySoftmax(logits: ft.Tensor, chosen: number, normalise: boolean): ft.Routing {
  const { values, indices } = logits.softmax(-1, { dtype: 'float32' }).topk(chosen);
  return { indices, weights: normalise ? values.div(values.sum(-1, { keepdim: true })) : values };
}

/** Experts of two linear layers. `stacked` has the weights, `[experts, out, in]`, and then any biases. */
export function mixMlps(
  x: ft.Tensor,
  routing: ft.Routing,
  stacked: readonly ft.Tensor[],
  activate: Activation,
): ft.Tensor {
  const expert: ft.Expert = (rows, ...own) =>
    ft.linear(activate(ft.linear(rows, own[0], own.at(2))), own[1], own.at(3));
  return ft.mixExperts(x, routing, stacked, expert, {
    grouped(rows, offsets, weigh) {
      const layer = (input: ft.Tensor, i: number): ft.Tensor =>
        ft.groupedMatmul(input, stacked[i].transpose(1, 2), offsets, stacked.at(i + 2));
      const hidden = activate(layer(rows, 0));
      return layer(stacked.length > 2 ? hidden : weigh(hidden), 1);
    },
  });
}

export class Experts extends ft.nn.Module {
  gate_up_proj: ft.nn.Parameter;
  down_proj: ft.nn.Parameter;
  private readonly activation: Activation;

  constructor(settings: Settings, at: Placement, count: number, inner: number) {
    super();
    const width = settings.count('hidden_size');
    this.gate_up_proj = randomParameter([count, 2 * inner, width], at);
    this.down_proj = randomParameter([count, width, inner], at);
    this.activation = settings.choose('hidden_act', ACTIVATIONS);
  }

  forward(x: ft.Tensor, routing: ft.Routing): ft.Tensor {
    return mixMlps(x, routing, [this.gate_up_proj, this.down_proj], (both) => {
      const [gate, up] = both.chunk(2, 1);
      return this.activation(gate).mul(up);
    });
  }
}

export class SoftmaxMixture extends ft.nn.Module {
  gate: { weight: ft.nn.Parameter };
  private readonly chosen: number;

  constructor(
    settings: Settings,
    at: Placement,
    public experts: Experts,
    private readonly normalise: boolean,
  ) {
    super();
    const [count, width] = experts.down_proj.shape;
    this.gate = { weight: randomParameter([count, width], at) };
    this.chosen = chosenCount(settings, count);
  }

  forward(x: ft.Tensor): ft.Tensor {
    const tokens = x.flatten(0, 1);
    const routing = routeBySoftmax(
      ft.linear(tokens, this.gate.weight),
      this.chosen,
      this.normalise,
    );
    return this.experts.forward(tokens, routing).view(x.shape);
  }
}
