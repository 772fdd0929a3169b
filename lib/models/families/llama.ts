// Llama 2 and 3, and SmolLM2.
import { Attention } from '../blocks/attention';
import { Decoder, DecoderLayer } from '../blocks/decoder';
import { denseMlp } from '../blocks/layers';
import type { Family } from './family';

export const llama: Family = {
  defaults: { hidden_act: 'silu', rms_norm_eps: 1e-6, max_position_embeddings: 2048 },
  build: (settings, at) =>
    new Decoder(settings, at, {
      layer: () => {
        const attention = new Attention(settings, at, { bias: settings.flag('attention_bias') });
        return new DecoderLayer(
          settings,
          at,
          attention,
          denseMlp(settings, at, settings.flag('mlp_bias')),
        );
      },
    }),
};
