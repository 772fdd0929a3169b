import { Attention, slidingLayers } from '../blocks/attention';
import { Decoder, DecoderLayer } from '../blocks/decoder';
import { denseMlp } from '../blocks/layers';
import { KINDS } from '../checks';
import type { Family } from './family';

export const mistral: Family = {
  defaults: {
    hidden_act: 'silu',
    rms_norm_eps: 1e-6,
    max_position_embeddings: 131072,
    num_key_value_heads: 8,
    sliding_window: 4096,
  },
  build(settings, at) {
    const slides = slidingLayers(settings, () => true);
    return new Decoder(settings, at, {
      layer: (index) => {
        const window = slides[index] ? settings.optional('sliding_window', KINDS.count) : undefined;
        return new DecoderLayer(
          settings,
          at,
          new Attention(settings, at, { window }),
          denseMlp(settings, at),
        );
      },
    });
  },
};
