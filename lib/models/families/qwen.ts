// Qwen2, which has biases on q, k and v, and Qwen3, which normalises the heads of q and k.
import { Attention, slidingLayers, type AttentionOptions } from '../blocks/attention';
import { Decoder, DecoderLayer } from '../blocks/decoder';
import { denseMlp, rmsNorm } from '../blocks/layers';
import { KINDS } from '../checks';
import type { Placement } from '../model';
import type { Settings } from '../settings';
import type { Family } from './family';

export const QWEN_DEFAULTS = {
  hidden_act: 'silu',
  rms_norm_eps: 1e-6,
  max_position_embeddings: 32768,
  num_key_value_heads: 32,
  sliding_window: 4096,
  max_window_layers: 28,
};

export const qwenWindow = (settings: Settings): number | undefined =>
  settings.flag('use_sliding_window')
    ? settings.optional('sliding_window', KINDS.count)
    : undefined;

export const qwen3Attention = (settings: Settings, at: Placement): AttentionOptions => ({
  bias: settings.flag('attention_bias'),
  headNorm: (size) => rmsNorm(settings, size, at),
});

function build(settings: Settings, at: Placement, options: AttentionOptions): Decoder {
  const slides = slidingLayers(
    settings,
    (index) => index >= settings.get('max_window_layers', KINDS.size),
  );
  return new Decoder(settings, at, {
    layer: (index) => {
      const window = slides[index] ? qwenWindow(settings) : undefined;
      return new DecoderLayer(
        settings,
        at,
        new Attention(settings, at, { ...options, window }),
        denseMlp(settings, at),
      );
    },
  });
}

export const qwen2: Family = {
  defaults: QWEN_DEFAULTS,
  build: (settings, at) => build(settings, at, { bias: true, outputBias: false }),
};

export const qwen3: Family = {
  defaults: { ...QWEN_DEFAULTS, head_dim: 128 },
  build: (settings, at) => build(settings, at, qwen3Attention(settings, at)),
};
