// Mixtures of experts. Each token goes through a few of many MLPs, whose weights are stacked.
import * as ft from '../..';
import { wholeNumber } from '../checks';
import type { Placement } from '../model';
import type { Settings } from '../settings';
import { Decoder, type DecoderParts } from './decoder';
import { ACTIVATIONS, randomParameter, type Activation } from './layers';

export const chosenCount = (settings: Settings, experts: number): number =>
  settings.get('num_experts_per_tok', wholeNumber(1, experts));

/** Takes the likeliest experts. With `normalise`, their weights add up to 1. */
export function routeBySoftmax(logits: ft.Tensor, chosen: number, normalise: boolean): ft.Routing {
  const { values, indices } = logits.softmax(-1, { dtype: 'float32' }).topk(chosen);
  return { indices, weights: normalise ? values.div(values.sum(-1, { keepdim: true })) : values };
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
    const stacked = [this.gate_up_proj, this.down_proj];
    return ft.mixExperts(x, routing, stacked, (rows, gateUp, down) => {
      const [gate, up] = ft.linear(rows, gateUp).split(down.shape[1], 1);
      return ft.linear(this.activation(gate).mul(up), down);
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

/** What files call a layer's mixture, and each expert's three matrices. */
export type StoredNames = Record<'mixture' | 'gate' | 'up' | 'down', string>;

const USUAL_NAMES = { mixture: 'mlp', gate: 'gate_proj', up: 'up_proj', down: 'down_proj' };

/** Its files hold each of the `Experts` by itself. */
export class MixtureDecoder extends Decoder {
  readonly #names: StoredNames;

  constructor(
    settings: Settings,
    at: Placement,
    parts: DecoderParts,
    names: StoredNames = USUAL_NAMES,
  ) {
    super(settings, at, parts);
    this.#names = names;
  }

  /** The groups' sizes are read to the host and differ on each call, so no trace would be used twice. */
  override compiled<F>(fn: F): F {
    return fn;
  }

  /** DeepSeek's files go on past the last layer, with those that guess further tokens. */
  override nameOf(stored: string): string | undefined {
    const layer = Number(/^model\.layers\.(\d+)\./.exec(stored)?.[1]);
    const spare = Number(this.config.num_nextn_predict_layers ?? 0);
    if (layer >= this.model.layers.length && layer < this.model.layers.length + spare)
      return undefined;
    return super.nameOf(stored.replace(`.${this.#names.mixture}.`, '.mlp.'));
  }

  /** For each stacked tensor, the names of its matrices: those of each expert in turn. */
  #stacks(): { name: string; shape: ft.Shape; parts: string[] }[] {
    const { gate, up, down } = this.#names;
    return this.model.layers.flatMap((layer, index) => {
      const experts = layer.modules().find((module) => module instanceof Experts);
      if (!experts) return [];
      const prefix = `model.layers.${index}.mlp.experts`;
      return (['gate_up_proj', 'down_proj'] as const).map((field) => {
        const { shape } = experts[field];
        const matrices = field === 'down_proj' ? [down] : [gate, up];
        const parts = Array.from({ length: shape[0] }, (_, expert) =>
          matrices.map((matrix) => `${prefix}.${expert}.${matrix}.weight`),
        );
        return { name: `${prefix}.${field}`, shape, parts: parts.flat() };
      });
    });
  }

  override fromStored(stored: ft.nn.StateDict): ft.nn.StateDict {
    const state = { ...super.fromStored(stored) };
    for (const { name, shape, parts } of this.#stacks()) {
      const partShape = [(shape[0] * shape[1]) / parts.length, shape[2]].join();
      if (!parts.every((part) => part in state && state[part].shape.join() === partShape)) continue;
      state[name] = ft.cat(parts.map((part) => state[part])).view(shape);
      for (const part of parts) {
        state[part].dispose();
        delete state[part];
      }
    }
    return state;
  }

  override toStored(stacked: ft.nn.StateDict): ft.nn.StateDict {
    const state = { ...stacked };
    for (const { name, shape, parts } of this.#stacks()) {
      const matrices = state[name].view([parts.length, -1, shape[2]]).unbind(0);
      parts.forEach((part, i) => (state[part] = matrices[i]));
      delete state[name];
    }
    return Object.fromEntries(
      Object.entries(state).map(([name, tensor]) => [
        name.replace('.mlp.', `.${this.#names.mixture}.`),
        tensor,
      ]),
    );
  }
}
