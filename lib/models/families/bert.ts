// BERT, and RoBERTa, which counts positions from after its padding token and has another head.
import * as ft from '../..';
import { segmentsOf, type Segments } from '../blocks/attention';
import { Encoder, labelCount } from '../blocks/encoder';
import {
  ACTIVATIONS,
  linear,
  runLayers,
  splitHeads,
  tokenEmbedding,
  type Activation,
} from '../blocks/layers';
import { KINDS } from '../checks';
import { readForward, type ForwardOptions, type Placement } from '../model';
import type { Settings } from '../settings';
import type { Family } from './family';

const { Dropout, Embedding, Module } = ft.nn;

const normOf = (settings: Settings, at: Placement): ft.nn.Layer =>
  new ft.nn.LayerNorm(settings.count('hidden_size'), {
    eps: settings.get('layer_norm_eps', KINDS.nonNegative),
    ...at,
  });

/** Projects, adds the residual, and then normalises. */
class Output extends Module {
  dense: ft.nn.Layer;
  LayerNorm: ft.nn.Layer;
  private readonly dropout: ft.nn.Dropout;

  constructor(settings: Settings, at: Placement, inputs: number) {
    super();
    this.dense = linear(inputs, settings.count('hidden_size'), true, at);
    this.LayerNorm = normOf(settings, at);
    this.dropout = new Dropout(settings.rate('hidden_dropout_prob'));
  }

  forward(x: ft.Tensor, residual: ft.Tensor): ft.Tensor {
    return this.LayerNorm.forward(this.dropout.forward(this.dense.forward(x)).add(residual));
  }
}

class Layer extends Module {
  attention: { self: Record<'query' | 'key' | 'value', ft.nn.Layer>; output: Output };
  intermediate: { dense: ft.nn.Layer };
  output: Output;
  private readonly activation: Activation;
  private readonly headDim: number;
  private readonly dropout: number;

  constructor(settings: Settings, at: Placement) {
    super();
    const [width, inner] = [settings.count('hidden_size'), settings.count('intermediate_size')];
    const [query, key, value] = [0, 1, 2].map(() => linear(width, width, true, at));
    this.attention = { self: { query, key, value }, output: new Output(settings, at, width) };
    this.intermediate = { dense: linear(width, inner, true, at) };
    this.output = new Output(settings, at, inner);
    this.activation = settings.choose('hidden_act', ACTIVATIONS);
    this.headDim = width / settings.divisor('num_attention_heads', 'hidden_size');
    this.dropout = settings.rate('attention_probs_dropout_prob');
  }

  forward(x: ft.Tensor, segmentIds: Segments): ft.Tensor {
    const { query, key, value } = this.attention.self;
    const [q, k, v] = [query, key, value].map((layer) =>
      splitHeads(layer.forward(x), this.headDim),
    );
    const attended = ft.attention(q, k, v, {
      segmentIds,
      dropout: this.training ? this.dropout : 0,
    });
    x = this.attention.output.forward(attended.flatten(2), x);
    return this.output.forward(this.activation(this.intermediate.dense.forward(x)), x);
  }
}

interface Body {
  embeddings: Record<
    'word_embeddings' | 'position_embeddings' | 'token_type_embeddings',
    ft.nn.Embedding
  > &
    Record<'LayerNorm' | 'dropout', ft.nn.Layer>;
  encoder: { layer: Layer[] };
  pooler?: { dense: ft.nn.Layer };
}

const OPTIONS = { positions: KINDS.tensor, tokenTypeIds: KINDS.tensor };

class Bert extends Encoder {
  readonly contextLength: number;
  declare classifier: ft.nn.Linear | Record<'dense' | 'out_proj', ft.nn.Layer>;
  private readonly dropout: ft.nn.Dropout;
  readonly #body: Body;
  readonly #prefix: string;
  /** RoBERTa's padding token. */
  readonly #pad: number | undefined;

  constructor(settings: Settings, at: Placement, name: 'Bert' | 'Roberta') {
    super(settings, name);
    settings.refuse({
      position_embedding_type: 'absolute',
      is_decoder: false,
      add_cross_attention: false,
    });
    const [width, places] = [
      settings.count('hidden_size'),
      settings.count('max_position_embeddings'),
    ];
    this.#prefix = name.toLowerCase();
    this.#pad = name === 'Roberta' ? settings.get('pad_token_id', KINDS.size) : undefined;
    this.contextLength = places - (this.#pad ?? -1) - 1;
    const body: Body = {
      embeddings: {
        word_embeddings: tokenEmbedding(settings, at),
        position_embeddings: new Embedding(places, width, { paddingIdx: this.#pad, ...at }),
        token_type_embeddings: new Embedding(settings.count('type_vocab_size'), width, at),
        LayerNorm: normOf(settings, at),
        dropout: new Dropout(settings.rate('hidden_dropout_prob')),
      },
      encoder: {
        layer: Array.from(
          { length: settings.layers('num_hidden_layers') },
          () => new Layer(settings, at),
        ),
      },
      pooler: { dense: linear(width, width, true, at) },
    };
    this.dropout = new Dropout(
      settings.optional('classifier_dropout', KINDS.rate) ?? settings.rate('hidden_dropout_prob'),
    );
    // As in `transformers`, the body's names have a prefix only beside a head.
    this.#body = this.task === 'none' ? Object.assign(this, body) : body;
    if (this.task === 'none') return;
    Object.assign(this, { [this.#prefix]: body });
    const out_proj = linear(width, labelCount(settings), true, at);
    const hasOwnPooler = name === 'Roberta' && this.task === 'texts';
    this.classifier = hasOwnPooler ? { dense: linear(width, width, true, at), out_proj } : out_proj;
    if (hasOwnPooler || this.task === 'tokens') body.pooler = undefined;
  }

  get inputEmbeddings(): ft.nn.Embedding {
    return this.#body.embeddings.word_embeddings;
  }

  encode(ids: ft.Tensor, options?: ForwardOptions): ft.Tensor {
    const read = readForward(ids, options, OPTIONS);
    const { embeddings, encoder } = this.#body;
    const sum = embeddings.word_embeddings
      .forward(ids)
      .add(embeddings.token_type_embeddings.forward(read.tokenTypeIds ?? ft.zerosLike(ids)))
      .add(embeddings.position_embeddings.forward(this.#placesOf(ids, read.positions)));
    const embedded = embeddings.dropout.forward(embeddings.LayerNorm.forward(sum));
    const segments = segmentsOf(read, ids);
    return runLayers(encoder.layer, embedded, read.recompute, (layer, x) =>
      layer.forward(x, segments),
    );
  }

  #placesOf(ids: ft.Tensor, positions?: ft.Tensor): ft.Tensor {
    if (this.#pad === undefined)
      return positions ?? ft.arange(ids.shape[1], { device: ids.device });
    const isToken = ids.ne(this.#pad).to('int32');
    return (positions?.add(1) ?? isToken.cumsum(1)).mul(isToken).add(this.#pad);
  }

  protected classify(hidden: ft.Tensor): ft.Tensor {
    const { classifier, dropout } = this;
    if (classifier instanceof Module) {
      const pooled = this.#body.pooler?.dense.forward(hidden.select(1, 0)).tanh();
      return classifier.forward(dropout.forward(pooled ?? hidden));
    }
    const pooled = classifier.dense.forward(dropout.forward(hidden.select(1, 0))).tanh();
    return classifier.out_proj.forward(dropout.forward(pooled));
  }

  override nameOf(stored: string): string | undefined {
    const name = stored.replace(/\.gamma$/, '.weight').replace(/\.beta$/, '.bias');
    if (/^(cls|lm_head)\.|\.(position|token_type)_ids$/.test(name)) return undefined;
    if (!this.#body.pooler && /(^|\.)pooler\./.test(name)) return undefined;
    return this.task === 'none' ? name.replace(`${this.#prefix}.`, '') : name;
  }

  override fromStored(stored: ft.nn.StateDict): ft.nn.StateDict {
    if (this.task === 'none' && !('pooler.dense.weight' in stored)) this.#body.pooler = undefined;
    return stored;
  }
}

const DEFAULTS = {
  hidden_act: 'gelu',
  layer_norm_eps: 1e-12,
  hidden_dropout_prob: 0.1,
  attention_probs_dropout_prob: 0.1,
  max_position_embeddings: 512,
  type_vocab_size: 2,
};

export const bert: Family = {
  defaults: { ...DEFAULTS, pad_token_id: 0 },
  build: (settings, at) => new Bert(settings, at, 'Bert'),
};

export const roberta: Family = {
  defaults: { ...DEFAULTS, pad_token_id: 1 },
  build: (settings, at) => new Bert(settings, at, 'Roberta'),
};
