import { Attention } from '../blocks/attention';
import { DecoderLayer } from '../blocks/decoder';
import { Experts, SoftmaxMixture } from '../blocks/experts';
import { MixtureDecoder } from '../blocks/mixture-decoder';
import { KINDS } from '../checks';
import type { Family } from './family';

const STORED = { mixture: 'block_sparse_moe', gate: 'w1', up: 'w3', down: 'w2' };

export const mixtral: Family = {
  defaults: {
    hidden_act: 'silu',
    rms_norm_eps: 1e-5,
    max_position_embeddings: 131072,
    rope_theta: 1e6,
    num_key_value_heads: 8,
    num_local_experts: 8,
    num_experts_per_tok: 2,
  },
  build(settings, at) {
    const window = settings.optional('sliding_window', KINDS.count);
    const layer = (): DecoderLayer => {
      const experts = new Experts(
        settings,
        at,
        settings.layers('num_local_experts'),
        settings.count('intermediate_size'),
      );
      return new DecoderLayer(
        settings,
        at,
        new Attention(settings, at, { window }),
        new SoftmaxMixture(settings, at, experts, true),
      );
    };
    return new MixtureDecoder(settings, at, { layer }, STORED);
  },
};
