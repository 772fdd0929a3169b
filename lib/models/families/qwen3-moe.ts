import type * as ft from '../..';
import { Attention } from '../blocks/attention';
import { DecoderLayer } from '../blocks/decoder';
import { Experts, SoftmaxMixture } from '../blocks/experts';
import { MixtureDecoder } from '../blocks/mixture-decoder';
import { denseMlp } from '../blocks/layers';
import { KINDS, listOf } from '../checks';
import type { Family } from './family';
import { qwen3Attention, QWEN_DEFAULTS, qwenWindow } from './qwen';

export const qwen3Moe: Family = {
  defaults: {
    ...QWEN_DEFAULTS,
    num_key_value_heads: 4,
    decoder_sparse_step: 1,
    num_experts_per_tok: 8,
  },
  build(settings, at) {
    const count = settings.layers(
      'num_local_experts' in settings.values ? 'num_local_experts' : 'num_experts',
    );
    const dense = settings.optional('mlp_only_layers', listOf(KINDS.size)) ?? [];
    const mlp = (index: number): ft.nn.Layer => {
      if (dense.includes(index) || (index + 1) % settings.count('decoder_sparse_step') > 0)
        return denseMlp(settings, at);
      const experts = new Experts(settings, at, count, settings.count('moe_intermediate_size'));
      return new SoftmaxMixture(settings, at, experts, settings.flag('norm_topk_prob'));
    };
    const options = { ...qwen3Attention(settings, at), window: qwenWindow(settings) };
    return new MixtureDecoder(settings, at, {
      layer: (index) =>
        new DecoderLayer(settings, at, new Attention(settings, at, options), mlp(index)),
    });
  },
};
