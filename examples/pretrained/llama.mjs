// Llama 2 and 3, with the parameter names and the config.json of transformers' LlamaForCausalLM.
import * as ft from 'flashtrace';
import { expectOneOf } from './config.mjs';
import { makeRope } from './rope.mjs';

const { Embedding, Linear, Module, RMSNorm } = ft.nn;

const normOf = (config, placement) =>
  new RMSNorm(config.hidden_size, { eps: config.rms_norm_eps ?? 1e-6, ...placement });

class Layer extends Module {
  constructor(config, { kvHeads, headDim }, placement) {
    super();
    const { hidden_size: width, intermediate_size: inner, num_attention_heads: heads } = config;
    const attention = { bias: config.attention_bias ?? false, ...placement };
    const mlp = { bias: config.mlp_bias ?? false, ...placement };
    this.headDim = headDim;
    this.dropout = config.attention_dropout ?? 0;
    this.input_layernorm = normOf(config, placement);
    this.self_attn = {
      q_proj: new Linear(width, heads * headDim, attention),
      k_proj: new Linear(width, kvHeads * headDim, attention),
      v_proj: new Linear(width, kvHeads * headDim, attention),
      o_proj: new Linear(heads * headDim, width, attention),
    };
    this.post_attention_layernorm = normOf(config, placement);
    this.mlp = {
      gate_proj: new Linear(width, inner, mlp),
      up_proj: new Linear(width, inner, mlp),
      down_proj: new Linear(inner, width, mlp),
    };
  }

  forward(x, turn, cached) {
    const { q_proj, k_proj, v_proj, o_proj } = this.self_attn;
    const { gate_proj, up_proj, down_proj } = this.mlp;
    const input = this.input_layernorm.forward(x);
    const heads = (projection) =>
      projection.forward(input).view([...x.shape.slice(0, 2), -1, this.headDim]);
    const [q, k, v] = [turn(heads(q_proj)), turn(heads(k_proj)), heads(v_proj)];
    const dropout = this.training ? this.dropout : 0;
    const attended = cached?.(q, k, v) ?? ft.attention(q, k, v, { causal: true, dropout });
    x = x.add(o_proj.forward(attended.flatten(2)));
    const hidden = this.post_attention_layernorm.forward(x);
    return x.add(
      down_proj.forward(ft.silu(gate_proj.forward(hidden)).mul(up_proj.forward(hidden))),
    );
  }
}

export class Llama extends Module {
  /** Older files hold the rotary frequencies, and some hold a tied head again. */
  static isStored = (name, config) =>
    !name.endsWith('.inv_freq') && !(config.tie_word_embeddings && name === 'lm_head.weight');

  static nameOf = (stored) => stored;

  /** `device` is where it will run, if its weights start on 'meta'. */
  constructor(config, placement, device = placement.device) {
    super();
    expectOneOf('hidden_act', config.hidden_act ?? 'silu', ['silu']);
    const { vocab_size: vocabulary, hidden_size: width, num_attention_heads: heads } = config;
    this.sizes = {
      layers: config.num_hidden_layers,
      kvHeads: config.num_key_value_heads ?? heads,
      headDim: config.head_dim ?? width / heads,
      context: config.max_position_embeddings,
    };
    this.rope = makeRope(config, this.sizes.headDim, device);
    this.model = {
      embed_tokens: new Embedding(vocabulary, width, placement),
      layers: Array.from(
        { length: this.sizes.layers },
        () => new Layer(config, this.sizes, placement),
      ),
      norm: normOf(config, placement),
    };
    this.lm_head = config.tie_word_embeddings
      ? null
      : new Linear(width, vocabulary, { bias: false, ...placement });
  }

  /** From ids `[batch, length]` to logits. With a cache they follow what it holds, and only the last has logits. */
  forward(ids, cache) {
    const { embed_tokens, layers, norm } = this.model;
    const positions = cache?.positions();
    const turn = (x) => this.rope(x, positions);
    let x = embed_tokens.forward(ids);
    for (const [index, layer] of layers.entries()) x = layer.forward(x, turn, cache?.layer(index));
    return ft.linear(
      norm.forward(cache ? x.select(1, -1) : x),
      (this.lm_head ?? embed_tokens).weight,
    );
  }
}
