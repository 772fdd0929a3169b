// GPT-2, with the parameter names and the config.json of transformers' GPT2Model.
import * as ft from 'flashtrace';
import { expectOneOf } from './config.mjs';

const { Dropout, Embedding, LayerNorm, Module, Parameter } = ft.nn;

const GELU_FORMS = { gelu_new: 'tanh', gelu_pytorch_tanh: 'tanh', gelu: 'none' };

const DEFAULTS = {
  activation_function: 'gelu_new',
  layer_norm_epsilon: 1e-5,
  scale_attn_weights: true,
  tie_word_embeddings: true,
  embd_pdrop: 0.1,
  attn_pdrop: 0.1,
  resid_pdrop: 0.1,
};

/** A linear layer whose weight is stored as `[in, out]`. */
class Conv1D extends Module {
  constructor(inputs, outputs, placement) {
    super();
    this.weight = new Parameter(ft.randn([inputs, outputs], placement).mul(0.02));
    this.bias = new Parameter(ft.zeros([outputs], placement));
  }

  forward(x) {
    return ft.linear(x, this.weight.transpose(0, 1), this.bias);
  }
}

class Block extends Module {
  constructor(config, index, placement) {
    super();
    const { n_embd: width, n_head: heads, layer_norm_epsilon: eps } = config;
    const inner = config.n_inner ?? 4 * width;
    const conv = (inputs, outputs) => new Conv1D(inputs, outputs, placement);
    this.config = config;
    this.scale =
      (config.scale_attn_weights ? Math.sqrt(heads / width) : 1) /
      (config.scale_attn_by_inverse_layer_idx ? index + 1 : 1);
    this.ln_1 = new LayerNorm(width, { eps, ...placement });
    this.attn = { c_attn: conv(width, 3 * width), c_proj: conv(width, width) };
    this.ln_2 = new LayerNorm(width, { eps, ...placement });
    this.mlp = { c_fc: conv(width, inner), c_proj: conv(inner, width) };
    this.drop = new Dropout(config.resid_pdrop);
  }

  forward(x, cached) {
    const { config, attn, mlp, scale } = this;
    const projected = attn.c_attn.forward(this.ln_1.forward(x));
    const [q, k, v] = projected.view([...x.shape.slice(0, 2), 3, config.n_head, -1]).unbind(2);
    const dropout = this.training ? config.attn_pdrop : 0;
    const attended =
      cached?.(q, k, v, scale) ?? ft.attention(q, k, v, { causal: true, scale, dropout });
    x = x.add(this.drop.forward(attn.c_proj.forward(attended.flatten(2))));
    const approximate = GELU_FORMS[config.activation_function];
    const hidden = ft.gelu(mlp.c_fc.forward(this.ln_2.forward(x)), { approximate });
    return x.add(this.drop.forward(mlp.c_proj.forward(hidden)));
  }
}

export class Gpt2 extends Module {
  /** The original files hold each block's causal mask, and some hold the tied head again. */
  static isStored = (name) => !/\.attn\.(masked_)?bias$|^lm_head\./.test(name);

  /** The original files lack the prefix. */
  static nameOf = (stored) => stored.replace(/^(transformer\.)?/, 'transformer.');

  constructor(given, placement) {
    super();
    const config = { ...DEFAULTS, ...given };
    expectOneOf('activation_function', config.activation_function, Object.keys(GELU_FORMS));
    expectOneOf('tie_word_embeddings', config.tie_word_embeddings, [true]);
    const { n_embd: width, n_head: heads, n_layer: layers, n_positions: context } = config;
    this.sizes = { layers, kvHeads: heads, headDim: width / heads, context };
    this.transformer = {
      wte: new Embedding(config.vocab_size, width, placement),
      wpe: new Embedding(context, width, placement),
      drop: new Dropout(config.embd_pdrop),
      h: Array.from({ length: layers }, (_, index) => new Block(config, index, placement)),
      ln_f: new LayerNorm(width, { eps: config.layer_norm_epsilon, ...placement }),
    };
  }

  /** From ids `[batch, length]` to logits. With a cache they follow what it holds, and only the last has logits. */
  forward(ids, cache) {
    const { wte, wpe, drop, h, ln_f } = this.transformer;
    const positions = cache?.positions() ?? ft.arange(ids.shape[1], { device: ids.device });
    let x = drop.forward(wte.forward(ids).add(wpe.forward(positions)));
    for (const [index, block] of h.entries()) x = block.forward(x, cache?.layer(index));
    return ft.linear(ln_f.forward(cache ? x.select(1, -1) : x), wte.weight);
  }
}
