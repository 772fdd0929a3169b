import * as ft from '../..';
import type { Attend } from '../blocks/attention';
import { CausalModel, type CacheShape, type Pass } from '../blocks/decoder';
import { languageHead, logitsOf } from '../blocks/head';
import { ACTIVATIONS, Conv1D, runLayers, type Activation } from '../blocks/layers';
import { KINDS } from '../checks';
import type { Placement } from '../model';
import type { Settings } from '../settings';
import type { Family } from './family';

const { Dropout, Embedding, LayerNorm } = ft.nn;

const normOf = (settings: Settings, at: Placement): ft.nn.Layer =>
  new LayerNorm(settings.count('n_embd'), {
    eps: settings.get('layer_norm_epsilon', KINDS.nonNegative),
    ...at,
  });

class Block extends ft.nn.Module {
  ln_1: ft.nn.Layer;
  attn: Record<'c_attn' | 'c_proj', ft.nn.Layer>;
  ln_2: ft.nn.Layer;
  mlp: Record<'c_fc' | 'c_proj', ft.nn.Layer>;
  private readonly drop: ft.nn.Dropout;
  private readonly activation: Activation;
  private readonly heads: number;
  private readonly scale: number;
  private readonly attentionDropout: number;

  constructor(settings: Settings, at: Placement, index: number) {
    super();
    const width = settings.count('n_embd');
    const inner = settings.optional('n_inner', KINDS.count) ?? 4 * width;
    this.ln_1 = normOf(settings, at);
    this.attn = { c_attn: new Conv1D(width, 3 * width, at), c_proj: new Conv1D(width, width, at) };
    this.ln_2 = normOf(settings, at);
    this.mlp = { c_fc: new Conv1D(width, inner, at), c_proj: new Conv1D(inner, width, at) };
    this.drop = new Dropout(settings.rate('resid_pdrop'));
    this.activation = settings.choose('activation_function', ACTIVATIONS);
    this.heads = settings.count('n_head');
    this.scale =
      (settings.flag('scale_attn_weights') ? Math.sqrt(this.heads / width) : 1) /
      (settings.flag('scale_attn_by_inverse_layer_idx') ? index + 1 : 1);
    this.attentionDropout = settings.rate('attn_pdrop');
  }

  forward(x: ft.Tensor, attend: Attend): ft.Tensor {
    const { attn, mlp, drop, scale } = this;
    const projected = attn.c_attn.forward(this.ln_1.forward(x));
    const [q, k, v] = projected.view([x.shape[0], x.shape[1], 3, this.heads, -1]).unbind(2);
    const attended = attend(q, k, v, { scale, dropout: this.training ? this.attentionDropout : 0 });
    x = x.add(drop.forward(attn.c_proj.forward(attended.flatten(2))));
    const hidden = this.activation(mlp.c_fc.forward(this.ln_2.forward(x)));
    return x.add(drop.forward(mlp.c_proj.forward(hidden)));
  }
}

class Gpt2 extends CausalModel {
  readonly contextLength: number;
  readonly cacheShape: CacheShape;
  transformer: {
    wte: ft.nn.Embedding;
    wpe: ft.nn.Embedding;
    drop: ft.nn.Dropout;
    h: Block[];
    ln_f: ft.nn.Layer;
  };
  lm_head: ft.nn.Linear;

  constructor(settings: Settings, at: Placement) {
    super(settings.values);
    settings.refuse({ add_cross_attention: false });
    const [width, heads] = [settings.count('n_embd'), settings.divisor('n_head', 'n_embd')];
    const layers = settings.layers('n_layer');
    this.contextLength = settings.count('n_positions');
    this.cacheShape = { layers, heads, kvHeads: heads, headDim: width / heads };
    this.transformer = {
      wte: new Embedding(settings.count('vocab_size'), width, at),
      wpe: new Embedding(this.contextLength, width, at),
      drop: new Dropout(settings.rate('embd_pdrop')),
      h: Array.from({ length: layers }, (_, index) => new Block(settings, at, index)),
      ln_f: normOf(settings, at),
    };
    this.lm_head = languageHead(this.transformer.wte, settings.flag('tie_word_embeddings'), at);
  }

  get inputEmbeddings(): ft.nn.Embedding {
    return this.transformer.wte;
  }

  run(ids: ft.Tensor, { positions, logitsAt, recompute, attention }: Pass): ft.Tensor {
    const { wte, wpe, drop, h, ln_f } = this.transformer;
    const embedded = drop.forward(wte.forward(ids).add(wpe.forward(positions)));
    const hidden = runLayers(h, embedded, recompute, (block, x, index) =>
      block.forward(x, attention(index)),
    );
    return logitsOf(this.lm_head, ln_f.forward(hidden), logitsAt);
  }

  /** The first files lack the prefix, and hold each block's causal mask. */
  override nameOf(stored: string): string | undefined {
    if (/\.attn\.(masked_)?bias$/.test(stored)) return undefined;
    return /^(transformer|lm_head)\./.test(stored) ? stored : `transformer.${stored}`;
  }
}

export const gpt2: Family = {
  defaults: {
    n_positions: 1024,
    activation_function: 'gelu_new',
    layer_norm_epsilon: 1e-5,
    scale_attn_weights: true,
    tie_word_embeddings: true,
    embd_pdrop: 0.1,
    attn_pdrop: 0.1,
    resid_pdrop: 0.1,
  },
  build: (settings, at) => new Gpt2(settings, at),
};
