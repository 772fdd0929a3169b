// DeepSeek-V3 and R1: latent attention, and experts that are chosen by group.
import * as ft from '../..';
import type { Heads, LayerContext } from '../blocks/attention';
import { DecoderLayer } from '../blocks/decoder';
import { chosenCount, Experts } from '../blocks/experts';
import { MixtureDecoder } from '../blocks/mixture-decoder';
import {
  ACTIVATIONS,
  denseMlp,
  GatedMlp,
  linear,
  randomParameter,
  splitHeads,
} from '../blocks/layers';
import { Rope, ropeValues } from '../blocks/rope';
import { yarnGain } from '../blocks/rope-scaling';
import { KINDS, wholeNumber } from '../checks';
import type { Placement } from '../model';
import { Settings } from '../settings';
import type { Family } from './family';

function headsOf(settings: Settings): Required<Heads> {
  const heads = settings.count('num_attention_heads');
  const headDim = settings.count('qk_nope_head_dim') + settings.count('qk_rope_head_dim');
  return { heads, kvHeads: heads, headDim, valueDim: settings.count('v_head_dim') };
}

/** Keys and values come from one narrow vector. Only the end of each head turns, and all keys share it. */
class LatentAttention extends ft.nn.Module {
  q_proj?: ft.nn.Layer;
  declare q_a_proj: ft.nn.Layer;
  declare q_a_layernorm: ft.nn.Layer;
  declare q_b_proj: ft.nn.Layer;
  kv_a_proj_with_mqa: ft.nn.Layer;
  kv_a_layernorm: ft.nn.Layer;
  kv_b_proj: ft.nn.Layer;
  o_proj: ft.nn.Layer;
  private readonly sizes: Record<'rank' | 'still' | 'turned' | 'valueDim', number>;
  private readonly scale: number;
  private readonly dropout: number;

  constructor(settings: Settings, at: Placement) {
    super();
    const { heads, headDim, valueDim } = headsOf(settings);
    const [width, rank, turned] = ['hidden_size', 'kv_lora_rank', 'qk_rope_head_dim'].map((name) =>
      settings.count(name),
    );
    const queryRank = settings.optional('q_lora_rank', KINDS.count);
    const bias = settings.flag('attention_bias');
    const norm = (size: number): ft.nn.Layer => new ft.nn.RMSNorm(size, { eps: 1e-6, ...at });
    this.sizes = { rank, still: headDim - turned, turned, valueDim };
    if (queryRank) {
      this.q_a_proj = linear(width, queryRank, bias, at);
      this.q_a_layernorm = norm(queryRank);
      this.q_b_proj = linear(queryRank, heads * headDim, false, at);
    } else {
      this.q_proj = linear(width, heads * headDim, false, at);
    }
    this.kv_a_proj_with_mqa = linear(width, rank + turned, bias, at);
    this.kv_a_layernorm = norm(rank);
    this.kv_b_proj = linear(rank, heads * (this.sizes.still + valueDim), false, at);
    this.o_proj = linear(heads * valueDim, width, bias, at);
    const rope = new Settings(settings.file, ropeValues(settings));
    const weight = rope.optional('mscale_all_dim', KINDS.nonNegative);
    this.scale =
      (weight ? yarnGain(rope.get('factor', KINDS.positive), weight) : 1) ** 2 / Math.sqrt(headDim);
    this.dropout = settings.rate('attention_dropout');
  }

  forward(x: ft.Tensor, { attend, rotate }: LayerContext): ft.Tensor {
    const { rank, still, turned, valueDim } = this.sizes;
    const queries: ft.Tensor =
      this.q_proj?.forward(x) ??
      this.q_b_proj.forward(this.q_a_layernorm.forward(this.q_a_proj.forward(x)));
    const [qStill, qTurned] = splitHeads(queries, still + turned).split([still, turned], 3);
    const [latent, kTurned] = this.kv_a_proj_with_mqa.forward(x).split([rank, turned], 2);
    const expanded = this.kv_b_proj.forward(this.kv_a_layernorm.forward(latent));
    const [kStill, v] = splitHeads(expanded, still + valueDim).split([still, valueDim], 3);
    const q = ft.cat([qStill, rotate(qTurned)], 3);
    const k = ft.cat([kStill, rotate(kTurned.unsqueeze(2)).expand(qTurned.shape)], 3);
    const scoring = { scale: this.scale, dropout: this.training ? this.dropout : 0 };
    return this.o_proj.forward(attend(q, k, v, scoring).flatten(2));
  }
}

class GroupedMixture extends ft.nn.Module {
  experts: Experts;
  gate: { weight: ft.nn.Parameter; e_score_correction_bias: ft.nn.Buffer };
  shared_experts: GatedMlp;
  private readonly choice: Record<'groups' | 'chosenGroups' | 'chosen' | 'gain', number> & {
    normalise: boolean;
  };

  constructor(settings: Settings, at: Placement) {
    super();
    const [width, inner] = [settings.count('hidden_size'), settings.count('moe_intermediate_size')];
    const [count, groups] = [
      settings.layers('n_routed_experts'),
      settings.divisor('n_group', 'n_routed_experts'),
    ];
    const chosenGroups = settings.get('topk_group', wholeNumber(1, groups));
    this.experts = new Experts(settings, at, count, inner);
    this.gate = {
      weight: randomParameter([count, width], at),
      e_score_correction_bias: new ft.nn.Buffer(ft.zeros([count], { device: at.device })),
    };
    this.shared_experts = new GatedMlp(
      width,
      inner * settings.count('n_shared_experts'),
      settings.choose('hidden_act', ACTIVATIONS),
      at,
    );
    this.choice = {
      groups,
      chosenGroups,
      chosen: chosenCount(settings, (count / groups) * chosenGroups),
      gain: settings.get('routed_scaling_factor', KINDS.positive),
      normalise: settings.flag('norm_topk_prob'),
    };
  }

  /** A group ranks by its two best experts. The bias steers the choice, and not the weights. */
  private route(tokens: ft.Tensor): ft.Routing {
    const { groups, chosenGroups, chosen, gain, normalise } = this.choice;
    const range = (length: number): ft.Tensor => ft.arange(length, { device: tokens.device });
    const scores = ft
      .linear(tokens.to('float32'), this.gate.weight.to('float32'))
      .to('float32')
      .sigmoid();
    const ranks = scores
      .detach()
      .add(this.gate.e_score_correction_bias)
      .view([tokens.shape[0], groups, -1]);
    const best = ranks.topk(2).values.sum(-1).topk(chosenGroups).indices;
    const isOpen = best
      .unsqueeze(1)
      .eq(range(groups).unsqueeze(1))
      .to('int32')
      .sum(-1, { keepdim: true })
      .gt(0);
    const { indices } = ft.where(isOpen, ranks, -Infinity).flatten(1).topk(chosen);
    const weights = scores.gather(1, indices);
    const total = normalise ? weights.sum(-1, { keepdim: true }).add(1e-20) : 1;
    return { indices, weights: weights.div(total).mul(gain) };
  }

  forward(x: ft.Tensor): ft.Tensor {
    const tokens = x.flatten(0, 1);
    return this.experts
      .forward(tokens, this.route(tokens))
      .view(x.shape)
      .add(this.shared_experts.forward(x));
  }
}

export const deepseekV3: Family = {
  defaults: {
    hidden_act: 'silu',
    rms_norm_eps: 1e-6,
    max_position_embeddings: 4096,
    rope_interleave: true,
    q_lora_rank: 1536,
    first_k_dense_replace: 3,
    n_shared_experts: 1,
    n_group: 8,
    topk_group: 4,
    num_experts_per_tok: 8,
    norm_topk_prob: true,
    routed_scaling_factor: 2.5,
  },
  build(settings, at) {
    settings.refuse({ scoring_func: 'sigmoid', topk_method: 'noaux_tc', moe_layer_freq: 1 });
    const dense = settings.get('first_k_dense_replace', KINDS.size);
    return new MixtureDecoder(settings, at, {
      heads: headsOf(settings),
      rope: new Rope(settings, settings.count('qk_rope_head_dim'), {
        interleaved: settings.flag('rope_interleave'),
      }),
      layer: (index) =>
        new DecoderLayer(
          settings,
          at,
          new LatentAttention(settings, at),
          index < dense ? denseMlp(settings, at) : new GroupedMixture(settings, at),
        ),
    });
  },
};
