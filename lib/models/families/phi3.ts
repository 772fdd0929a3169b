// Phi-3: a Llama whose projections are stored joined.
import * as ft from '../..';
import { headsOf, type Heads, type LayerContext, type Scoring } from '../blocks/attention';
import { Decoder, DecoderLayer } from '../blocks/decoder';
import { ACTIVATIONS, linear, splitHeads, type Activation } from '../blocks/layers';
import { Rope, ropeValues } from '../blocks/rope';
import { KINDS } from '../checks';
import type { Placement } from '../model';
import type { Settings } from '../settings';
import type { Family } from './family';

class JoinedAttention extends ft.nn.Module {
  qkv_proj: ft.nn.Layer;
  o_proj: ft.nn.Layer;
  private readonly sizes: Heads;
  private readonly scoring: Scoring;

  constructor(settings: Settings, at: Placement) {
    super();
    const { heads, kvHeads, headDim } = (this.sizes = headsOf(settings));
    const width = settings.count('hidden_size');
    this.qkv_proj = linear(width, (heads + 2 * kvHeads) * headDim, false, at);
    this.o_proj = linear(heads * headDim, width, false, at);
    this.scoring = {
      window: settings.optional('sliding_window', KINDS.count),
      dropout: settings.rate('attention_dropout'),
    };
  }

  forward(x: ft.Tensor, { attend, rotate }: LayerContext): ft.Tensor {
    const { heads, kvHeads, headDim } = this.sizes;
    const [q, k, v] = splitHeads(this.qkv_proj.forward(x), headDim).split(
      [heads, kvHeads, kvHeads],
      2,
    );
    const scoring = this.training ? this.scoring : { window: this.scoring.window };
    return this.o_proj.forward(attend(rotate(q), rotate(k), v, scoring).flatten(2));
  }
}

class JoinedMlp extends ft.nn.Module {
  gate_up_proj: ft.nn.Layer;
  down_proj: ft.nn.Layer;
  private readonly activation: Activation;

  constructor(settings: Settings, at: Placement) {
    super();
    const [width, inner] = [settings.count('hidden_size'), settings.count('intermediate_size')];
    this.gate_up_proj = linear(width, 2 * inner, false, at);
    this.down_proj = linear(inner, width, false, at);
    this.activation = settings.choose('hidden_act', ACTIVATIONS);
  }

  forward(x: ft.Tensor): ft.Tensor {
    const both = this.gate_up_proj.forward(x);
    const [gate, up] = both.split(both.shape[2] / 2, 2);
    return this.down_proj.forward(this.activation(gate).mul(up));
  }
}

export const phi3: Family = {
  defaults: {
    hidden_act: 'silu',
    rms_norm_eps: 1e-5,
    max_position_embeddings: 4096,
    original_max_position_embeddings: 4096,
    pad_token_id: 32000,
  },
  build(settings, at) {
    const given = ropeValues(settings);
    const type = given.rope_type ?? given.type;
    // The first files called longrope by these names.
    const values = type === 'su' || type === 'yarn' ? { ...given, rope_type: 'longrope' } : given;
    return new Decoder(settings, at, {
      rope: new Rope(settings, headsOf(settings).headDim, { values, partial: true }),
      layer: () =>
        new DecoderLayer(
          settings,
          at,
          new JoinedAttention(settings, at),
          new JoinedMlp(settings, at),
          settings.rate('resid_pdrop'),
        ),
    });
  },
};
