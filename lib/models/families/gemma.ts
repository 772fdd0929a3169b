// Gemma 2, and Gemma 3's text models.
import * as ft from '../..';
import {
  Attention,
  headsOf,
  slidingLayers,
  type AttentionOptions,
  type LayerContext,
} from '../blocks/attention';
import { Decoder } from '../blocks/decoder';
import { ACTIVATIONS, GatedMlp } from '../blocks/layers';
import { ropeByLayerType, type Rope } from '../blocks/rope';
import { KINDS } from '../checks';
import type { Placement } from '../model';
import type { Settings } from '../settings';
import type { Family } from './family';

/** Its weight is stored less 1, and is applied in float32. */
class GemmaNorm extends ft.nn.Module {
  weight: ft.nn.Parameter;
  private readonly eps: number;

  constructor(settings: Settings, size: number, at: Placement) {
    super();
    this.weight = new ft.nn.Parameter(ft.zeros([size], at));
    this.eps = settings.get('rms_norm_eps', KINDS.nonNegative);
  }

  forward(x: ft.Tensor): ft.Tensor {
    const weight = this.weight.to('float32').add(1);
    return ft.rmsNorm(x.to('float32'), weight.shape, { weight, eps: this.eps }).to(x.dtype);
  }
}

/** Each half has a norm after it as well as before. */
class GemmaLayer extends ft.nn.Module {
  self_attn: Attention;
  mlp: GatedMlp;
  input_layernorm: GemmaNorm;
  post_attention_layernorm: GemmaNorm;
  pre_feedforward_layernorm: GemmaNorm;
  post_feedforward_layernorm: GemmaNorm;

  constructor(settings: Settings, at: Placement, options: AttentionOptions) {
    super();
    const [width, inner] = [settings.count('hidden_size'), settings.count('intermediate_size')];
    this.self_attn = new Attention(settings, at, options);
    this.mlp = new GatedMlp(width, inner, settings.choose('hidden_activation', ACTIVATIONS), at);
    this.input_layernorm = new GemmaNorm(settings, width, at);
    this.post_attention_layernorm = new GemmaNorm(settings, width, at);
    this.pre_feedforward_layernorm = new GemmaNorm(settings, width, at);
    this.post_feedforward_layernorm = new GemmaNorm(settings, width, at);
  }

  forward(x: ft.Tensor, context: LayerContext): ft.Tensor {
    const attended = this.self_attn.forward(this.input_layernorm.forward(x), context);
    x = x.add(this.post_attention_layernorm.forward(attended));
    const mixed = this.mlp.forward(this.pre_feedforward_layernorm.forward(x));
    return x.add(this.post_feedforward_layernorm.forward(mixed));
  }
}

function build(
  settings: Settings,
  at: Placement,
  slides: boolean[],
  options: AttentionOptions,
  rope?: Rope[],
): Decoder {
  settings.refuse({ use_bidirectional_attention: false });
  const width = settings.count('hidden_size');
  const scale = settings.get('query_pre_attn_scalar', KINDS.positive) ** -0.5;
  const bias = settings.flag('attention_bias');
  return new Decoder(settings, at, {
    rope,
    layer: (index) => {
      const window = slides[index] ? settings.count('sliding_window') : undefined;
      return new GemmaLayer(settings, at, { ...options, scale, bias, window });
    },
    norm: new GemmaNorm(settings, width, at),
    embeddingScale: Math.sqrt(width),
    logitSoftcap: settings.optional('final_logit_softcapping', KINDS.positive),
  });
}

const DEFAULTS = {
  hidden_activation: 'gelu_pytorch_tanh',
  rms_norm_eps: 1e-6,
  num_key_value_heads: 4,
  head_dim: 256,
  query_pre_attn_scalar: 256,
  sliding_window: 4096,
  tie_word_embeddings: true,
  pad_token_id: 0,
};

export const gemma2: Family = {
  defaults: {
    ...DEFAULTS,
    max_position_embeddings: 8192,
    attn_logit_softcapping: 50,
    final_logit_softcapping: 30,
  },
  build(settings, at) {
    const slides = slidingLayers(settings, (index) => index % 2 === 0);
    return build(settings, at, slides, {
      softcap: settings.optional('attn_logit_softcapping', KINDS.positive),
    });
  },
};

export const gemma3: Family = {
  defaults: {
    ...DEFAULTS,
    max_position_embeddings: 131072,
    sliding_window_pattern: 6,
    rope_theta: 1e6,
    rope_local_base_freq: 1e4,
  },
  build(settings, at) {
    settings.refuse({ attn_logit_softcapping: null });
    const { headDim } = headsOf(settings);
    const slides = slidingLayers(
      settings,
      (index) => (index + 1) % settings.count('sliding_window_pattern') > 0,
    );
    const full = ropeByLayerType(settings, headDim, 'full_attention', {
      theta: 'rope_theta',
      scaled: true,
    });
    const sliding = ropeByLayerType(settings, headDim, 'sliding_attention', {
      theta: 'rope_local_base_freq',
      scaled: false,
    });
    const headNorm = (size: number): GemmaNorm => new GemmaNorm(settings, size, at);
    return build(
      settings,
      at,
      slides,
      { headNorm },
      slides.map((isSliding) => (isSliding ? sliding : full)),
    );
  },
};
