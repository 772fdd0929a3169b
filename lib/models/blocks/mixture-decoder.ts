import * as ft from '../..';
import type { Placement } from '../model';
import type { Settings } from '../settings';
import { Decoder, type DecoderParts } from './decoder';
import { Experts } from './experts';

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
