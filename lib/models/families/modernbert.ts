import * as ft from '../..';
import { segmentsOf, slidingLayers, type Segments } from '../blocks/attention';
import { Encoder, labelCount, meanOverTokens } from '../blocks/encoder';
import { ACTIVATIONS, linear, runLayers, tokenEmbedding, type Activation } from '../blocks/layers';
import { ropeByLayerType, type Rope, type Rotation } from '../blocks/rope';
import { KINDS } from '../checks';
import { readForward, type ForwardOptions, type Placement } from '../model';
import type { Settings } from '../settings';
import type { Family } from './family';

const { Dropout, LayerNorm } = ft.nn;

const normOf = (settings: Settings, at: Placement): ft.nn.Layer =>
  new LayerNorm(settings.count('hidden_size'), {
    eps: settings.get('norm_eps', KINDS.nonNegative),
    bias: settings.flag('norm_bias'),
    ...at,
  });

class Layer extends ft.nn.Module {
  attn_norm?: ft.nn.Layer;
  attn: Record<'Wqkv' | 'Wo', ft.nn.Layer> & { drop: ft.nn.Dropout };
  mlp_norm: ft.nn.Layer;
  mlp: Record<'Wi' | 'drop' | 'Wo', ft.nn.Layer>;
  readonly window?: [number, number];
  private readonly activation: Activation;
  private readonly heads: number;

  constructor(settings: Settings, at: Placement, index: number, slides: boolean) {
    super();
    const [width, inner] = [settings.count('hidden_size'), settings.count('intermediate_size')];
    const [attentionBias, mlpBias] = [settings.flag('attention_bias'), settings.flag('mlp_bias')];
    if (index > 0) this.attn_norm = normOf(settings, at);
    this.attn = {
      Wqkv: linear(width, 3 * width, attentionBias, at),
      Wo: linear(width, width, attentionBias, at),
      drop: new Dropout(settings.rate('attention_dropout')),
    };
    this.mlp_norm = normOf(settings, at);
    this.mlp = {
      Wi: linear(width, 2 * inner, mlpBias, at),
      drop: new Dropout(settings.rate('mlp_dropout')),
      Wo: linear(inner, width, mlpBias, at),
    };
    const reach = Math.floor(settings.count('local_attention') / 2);
    if (slides) this.window = [reach, reach];
    this.activation = settings.choose('hidden_activation', ACTIVATIONS);
    this.heads = settings.count('num_attention_heads');
  }

  forward(x: ft.Tensor, rotate: Rotation, segmentIds: Segments): ft.Tensor {
    const { attn, mlp, window } = this;
    const projected = attn.Wqkv.forward(this.attn_norm?.forward(x) ?? x);
    const [q, k, v] = projected.view([x.shape[0], x.shape[1], 3, this.heads, -1]).unbind(2);
    const dropout = this.training ? attn.drop.p : 0;
    const attended = ft.attention(rotate(q), rotate(k), v, { window, segmentIds, dropout });
    x = x.add(attn.drop.forward(attn.Wo.forward(attended.flatten(2))));
    const both = mlp.Wi.forward(this.mlp_norm.forward(x));
    const [gate, up] = both.split(both.shape[2] / 2, 2);
    return x.add(mlp.Wo.forward(mlp.drop.forward(this.activation(gate).mul(up))));
  }
}

interface Body {
  embeddings: { tok_embeddings: ft.nn.Embedding; norm: ft.nn.Layer; drop: ft.nn.Layer };
  layers: Layer[];
  final_norm: ft.nn.Layer;
}

class ModernBert extends Encoder {
  readonly contextLength: number;
  declare head: Record<'dense' | 'norm' | 'drop', ft.nn.Layer> & { activation: Activation };
  declare classifier: ft.nn.Layer;
  readonly #body: Body;
  readonly #ropes: readonly Rope[];
  readonly #poolsByMean: boolean;

  constructor(settings: Settings, at: Placement) {
    super(settings, 'ModernBert');
    const width = settings.count('hidden_size');
    const headDim = width / settings.divisor('num_attention_heads', 'hidden_size');
    const slides = slidingLayers(
      settings,
      (index) => index % settings.count('global_attn_every_n_layers') > 0,
    );
    this.contextLength = settings.count('max_position_embeddings');
    this.#poolsByMean = settings.choose('classifier_pooling', { cls: false, mean: true });
    this.#ropes = [
      ropeByLayerType(settings, headDim, 'full_attention', {
        theta: 'global_rope_theta',
        scaled: true,
      }),
      ropeByLayerType(settings, headDim, 'sliding_attention', {
        theta: 'local_rope_theta',
        scaled: true,
      }),
    ];
    this.#body = {
      embeddings: {
        tok_embeddings: tokenEmbedding(settings, at),
        norm: normOf(settings, at),
        drop: new Dropout(settings.rate('embedding_dropout')),
      },
      layers: slides.map((isSliding, index) => new Layer(settings, at, index, isSliding)),
      final_norm: normOf(settings, at),
    };
    // As in `transformers`, the body's names have a prefix only beside a head.
    Object.assign(this, this.task === 'none' ? this.#body : { model: this.#body });
    if (this.task === 'none') return;
    this.head = {
      dense: linear(width, width, settings.flag('classifier_bias'), at),
      activation: settings.choose('classifier_activation', ACTIVATIONS),
      norm: normOf(settings, at),
      drop: new Dropout(settings.rate('classifier_dropout')),
    };
    this.classifier = linear(width, labelCount(settings), true, at);
  }

  get inputEmbeddings(): ft.nn.Embedding {
    return this.#body.embeddings.tok_embeddings;
  }

  encode(ids: ft.Tensor, options?: ForwardOptions): ft.Tensor {
    const read = readForward(ids, options, { positions: KINDS.tensor });
    const { embeddings, layers, final_norm } = this.#body;
    const positions = read.positions ?? ft.arange(ids.shape[1], { device: ids.device });
    const [full, sliding] = this.#ropes.map((rope) => rope.at(positions));
    const segments = segmentsOf(read, ids);
    const embedded = embeddings.drop.forward(
      embeddings.norm.forward(embeddings.tok_embeddings.forward(ids)),
    );
    return final_norm.forward(
      runLayers(layers, embedded, read.recompute, (layer, x) =>
        layer.forward(x, layer.window ? sliding : full, segments),
      ),
    );
  }

  protected classify(hidden: ft.Tensor, attentionMask?: ft.Tensor): ft.Tensor {
    const { dense, activation, norm, drop } = this.head;
    if (this.task === 'texts')
      hidden = this.#poolsByMean ? meanOverTokens(hidden, attentionMask) : hidden.select(1, 0);
    return this.classifier.forward(drop.forward(norm.forward(activation(dense.forward(hidden)))));
  }

  override nameOf(stored: string): string | undefined {
    if (this.task !== 'none') return stored;
    return /^(head|decoder)\./.test(stored) ? undefined : stored.replace(/^model\./, '');
  }
}

export const modernbert: Family = {
  defaults: {
    hidden_activation: 'gelu',
    norm_eps: 1e-5,
    max_position_embeddings: 8192,
    pad_token_id: 50283,
    local_attention: 128,
    global_attn_every_n_layers: 3,
    global_rope_theta: 160000,
    local_rope_theta: 10000,
    classifier_pooling: 'cls',
    classifier_activation: 'gelu',
  },
  build: (settings, at) => new ModernBert(settings, at),
};
