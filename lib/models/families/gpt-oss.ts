// gpt-oss: attention with sinks, and experts with biases and a clamped gate.
import * as ft from '../..';
import { Attention, headsOf, slidingLayers } from '../blocks/attention';
import { DecoderLayer } from '../blocks/decoder';
import { chosenCount, mixMlps, routeBySoftmax } from '../blocks/experts';
import { MixtureDecoder } from '../blocks/mixture-decoder';
import { randomParameter } from '../blocks/layers';
import { Rope, ropeValues } from '../blocks/rope';
import { KINDS } from '../checks';
import type { Placement } from '../model';
import type { Settings } from '../settings';
import type { Family } from './family';

class Mixture extends ft.nn.Module {
  router: Record<'weight' | 'bias', ft.nn.Parameter>;
  experts: Record<`${'gate_up' | 'down'}_proj${'' | '_bias'}`, ft.nn.Parameter>;
  private readonly chosen: number;
  private readonly alpha: number;
  private readonly limit: number;

  constructor(settings: Settings, at: Placement) {
    super();
    const [width, inner] = [settings.count('hidden_size'), settings.count('intermediate_size')];
    const count = settings.layers('num_local_experts');
    const parameter = (...shape: number[]): ft.nn.Parameter =>
      randomParameter([count, ...shape], at);
    this.router = { weight: parameter(width), bias: parameter() };
    this.experts = {
      gate_up_proj: parameter(width, 2 * inner),
      gate_up_proj_bias: parameter(2 * inner),
      down_proj: parameter(inner, width),
      down_proj_bias: parameter(width),
    };
    this.chosen = chosenCount(settings, count);
    this.alpha = settings.get('swiglu_alpha', KINDS.positive);
    this.limit = settings.get('swiglu_limit', KINDS.positive);
  }

  forward(x: ft.Tensor): ft.Tensor {
    const { router, experts, alpha, limit } = this;
    const tokens = x.flatten(0, 1);
    const routing = routeBySoftmax(
      ft.linear(tokens, router.weight, router.bias),
      this.chosen,
      true,
    );
    const weights = [experts.gate_up_proj, experts.down_proj].map((all) => all.transpose(1, 2));
    const stacked = [...weights, experts.gate_up_proj_bias, experts.down_proj_bias];
    return mixMlps(tokens, routing, stacked, (both) => {
      const [wide, up] = both.view([both.shape[0], both.shape[1] / 2, 2]).unbind(2);
      const gate = wide.minimum(limit);
      return gate.mul(gate.mul(alpha).sigmoid()).mul(up.clamp(-limit, limit).add(1));
    }).view(x.shape);
  }
}

const YARN = {
  rope_type: 'yarn',
  factor: 32,
  truncate: false,
  original_max_position_embeddings: 4096,
};

export const gptOss: Family = {
  defaults: {
    rms_norm_eps: 1e-5,
    max_position_embeddings: 131072,
    rope_theta: 150000,
    num_key_value_heads: 8,
    head_dim: 64,
    sliding_window: 128,
    attention_bias: true,
    num_experts_per_tok: 4,
    swiglu_alpha: 1.702,
    swiglu_limit: 7,
  },
  build(settings, at) {
    const slides = slidingLayers(settings, (index) => index % 2 === 0);
    const given = ropeValues(settings);
    const values = Object.keys(given).length > 0 ? given : YARN;
    return new MixtureDecoder(settings, at, {
      rope: new Rope(settings, headsOf(settings).headDim, { values }),
      layer: (index) => {
        const window = slides[index] ? settings.count('sliding_window') : undefined;
        const options = { window, bias: settings.flag('attention_bias'), hasSinks: true };
        return new DecoderLayer(
          settings,
          at,
          new Attention(settings, at, options),
          new Mixture(settings, at),
        );
      },
    });
  },
};
