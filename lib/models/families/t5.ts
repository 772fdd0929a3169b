// T5, and its later versions with gated MLPs, such as FLAN-T5.
import * as ft from '../..';
import { segmentsOf, type Segments } from '../blocks/attention';
import { languageHead, logitsOf, resolveTie } from '../blocks/head';
import { ACTIVATIONS, linear, runLayers, splitHeads, type Activation } from '../blocks/layers';
import { relativeBias, type Buckets } from '../blocks/relative-bias';
import { KINDS } from '../checks';
import {
  expectIds,
  PretrainedModel,
  readForward,
  type ForwardOptions,
  type Placement,
} from '../model';
import type { Settings } from '../settings';
import type { Family } from './family';

const { Dropout, Embedding, Module, RMSNorm } = ft.nn;

const normOf = (settings: Settings, at: Placement): ft.nn.Layer =>
  new RMSNorm(settings.count('d_model'), {
    eps: settings.get('layer_norm_epsilon', KINDS.nonNegative),
    ...at,
  });

export type KeysAndValues = readonly [ft.Tensor, ft.Tensor];

class Attention extends Module {
  q: ft.nn.Layer;
  k: ft.nn.Layer;
  v: ft.nn.Layer;
  o: ft.nn.Layer;
  relative_attention_bias?: ft.nn.Embedding;
  private readonly headDim: number;
  private readonly dropout: number;

  constructor(settings: Settings, at: Placement) {
    super();
    this.headDim = settings.count('d_kv');
    this.dropout = settings.rate('dropout_rate');
    const [width, inner] = [settings.count('d_model'), settings.count('num_heads') * this.headDim];
    [this.q, this.k, this.v] = [0, 1, 2].map(() => linear(width, inner, false, at));
    this.o = linear(inner, width, false, at);
  }

  keysAndValues(x: ft.Tensor): KeysAndValues {
    return [
      splitHeads(this.k.forward(x), this.headDim),
      splitHeads(this.v.forward(x), this.headDim),
    ];
  }

  forward(x: ft.Tensor, [k, v]: KeysAndValues, { causal, bias, segmentIds }: Visible): ft.Tensor {
    const q = splitHeads(this.q.forward(x), this.headDim);
    const dropout = this.training ? this.dropout : 0;
    return this.o.forward(
      ft.attention(q, k, v, { scale: 1, causal, bias, segmentIds, dropout }).flatten(2),
    );
  }
}

interface Visible {
  readonly causal?: boolean;
  readonly bias?: ft.Tensor;
  readonly segmentIds?: Segments;
}

const FORMS: Record<string, { activation: Activation; gated: boolean }> = {
  relu: { activation: ACTIVATIONS.relu, gated: false },
  gelu: { activation: ACTIVATIONS.gelu, gated: false },
  'gated-relu': { activation: ACTIVATIONS.relu, gated: true },
  'gated-gelu': { activation: ACTIVATIONS.gelu_new, gated: true },
  'gated-silu': { activation: ACTIVATIONS.silu, gated: true },
};

class Mlp extends Module {
  wi?: ft.nn.Layer;
  declare wi_0: ft.nn.Layer;
  declare wi_1: ft.nn.Layer;
  wo: ft.nn.Layer;
  private readonly activation: Activation;
  private readonly dropout: ft.nn.Dropout;

  constructor(settings: Settings, at: Placement) {
    super();
    const [width, inner] = [settings.count('d_model'), settings.count('d_ff')];
    const { activation, gated } = settings.choose('feed_forward_proj', FORMS);
    for (const name of gated ? (['wi_0', 'wi_1'] as const) : (['wi'] as const))
      this[name] = linear(width, inner, false, at);
    this.wo = linear(inner, width, false, at);
    this.activation = activation;
    this.dropout = new Dropout(settings.rate('dropout_rate'));
  }

  forward(x: ft.Tensor): ft.Tensor {
    const hidden = this.wi
      ? this.activation(this.wi.forward(x))
      : this.activation(this.wi_0.forward(x)).mul(this.wi_1.forward(x));
    return this.wo.forward(this.dropout.forward(hidden));
  }
}

type Normed<Name extends string, T> = Record<Name, T> & { layer_norm: ft.nn.Layer };
type Own = Normed<'SelfAttention', Attention>;
type Cross = Normed<'EncDecAttention', Attention>;
type Dense = Normed<'DenseReluDense', Mlp>;

/** What a decoder attends to, besides the tokens in hand. */
export interface Memory {
  /** For each layer, of the encoder's output. */
  readonly source: readonly KeysAndValues[];
  readonly sourceSegments?: Segments;
  /** Adds a layer's keys and values to those of the `length` tokens before, and gives them all. */
  readonly past?: {
    readonly length: number;
    extend(layer: number, fresh: KeysAndValues): KeysAndValues;
  };
}

class Stack extends Module {
  block: { layer: [Own, Dense] | [Own, Cross, Dense] }[];
  final_layer_norm: ft.nn.Layer;
  private readonly dropout: ft.nn.Dropout;
  private readonly buckets: Buckets;
  readonly #table: ft.nn.Embedding;

  constructor(settings: Settings, at: Placement, length: number, isDecoder: boolean) {
    super();
    this.block = Array.from({ length }, () => {
      const own = { SelfAttention: new Attention(settings, at), layer_norm: normOf(settings, at) };
      const dense = { DenseReluDense: new Mlp(settings, at), layer_norm: normOf(settings, at) };
      if (!isDecoder) return { layer: [own, dense] };
      return {
        layer: [
          own,
          { EncDecAttention: new Attention(settings, at), layer_norm: normOf(settings, at) },
          dense,
        ],
      };
    });
    this.final_layer_norm = normOf(settings, at);
    this.dropout = new Dropout(settings.rate('dropout_rate'));
    this.buckets = {
      count: settings.count('relative_attention_num_buckets'),
      maxDistance: settings.count('relative_attention_max_distance'),
      bidirectional: !isDecoder,
    };
    this.#table = new Embedding(this.buckets.count, settings.count('num_heads'), at);
    this.block[0].layer[0].SelfAttention.relative_attention_bias = this.#table;
  }

  forward(
    embedded: ft.Tensor,
    segmentIds: Segments,
    recompute?: boolean,
    memory?: Memory,
  ): ft.Tensor {
    const { dropout } = this;
    const [, length] = embedded.shape;
    const bias = relativeBias(
      this.#table,
      this.buckets,
      length,
      length + (memory?.past?.length ?? 0),
    );
    const hidden = runLayers(
      this.block,
      dropout.forward(embedded),
      recompute,
      ({ layer }, x, index) => {
        const [{ SelfAttention, layer_norm }] = layer;
        const input = layer_norm.forward(x);
        const fresh = SelfAttention.keysAndValues(input);
        const all = memory?.past?.extend(index, fresh) ?? fresh;
        x = x.add(
          dropout.forward(
            SelfAttention.forward(input, all, { causal: !!memory, bias, segmentIds }),
          ),
        );
        if (memory && layer.length === 3) {
          const [, cross] = layer;
          const visible = { segmentIds: memory.sourceSegments };
          x = x.add(
            dropout.forward(
              cross.EncDecAttention.forward(
                cross.layer_norm.forward(x),
                memory.source[index],
                visible,
              ),
            ),
          );
        }
        const dense = layer.at(-1) as Dense;
        return x.add(dropout.forward(dense.DenseReluDense.forward(dense.layer_norm.forward(x))));
      },
    );
    return dropout.forward(this.final_layer_norm.forward(hidden));
  }
}

const OPTIONS = {
  decoderIds: KINDS.tensor,
  decoderSegmentIds: KINDS.tensor,
  logitsAt: KINDS.tensor,
};

export class T5 extends PretrainedModel {
  /** Positions are relative, so the model sets no limit. This one bounds the bias, which is quadratic. */
  readonly contextLength = 4096;
  /** The decoder's first input. */
  readonly startToken: number;
  shared: ft.nn.Embedding;
  encoder: Stack;
  decoder: Stack;
  lm_head: ft.nn.Linear;
  private readonly outputScale: number;

  constructor(settings: Settings, at: Placement) {
    super(settings.values);
    const [width, tied] = [settings.count('d_model'), settings.flag('tie_word_embeddings')];
    const decoderLayers = settings.optional('num_decoder_layers', KINDS.count)
      ? 'num_decoder_layers'
      : 'num_layers';
    this.startToken = settings.get('decoder_start_token_id', KINDS.size);
    this.shared = new Embedding(settings.count('vocab_size'), width, at);
    this.encoder = new Stack(settings, at, settings.layers('num_layers'), false);
    this.decoder = new Stack(settings, at, settings.layers(decoderLayers), true);
    this.lm_head = languageHead(this.shared, tied, at);
    const scales = settings.optional('scale_decoder_outputs', KINDS.boolean) ?? tied;
    this.outputScale = scales ? width ** -0.5 : 1;
    this.amendConfig({ scale_decoder_outputs: scales });
  }

  get inputEmbeddings(): ft.nn.Embedding {
    return this.shared;
  }

  /** Runs the encoder, and gives each of the decoder's layers its keys and values. */
  encode(ids: ft.Tensor, segments?: Segments, recompute?: boolean): KeysAndValues[] {
    const hidden = this.encoder.forward(this.shared.forward(ids), segments, recompute);
    return this.decoder.block.map(({ layer }) =>
      (layer[1] as Cross).EncDecAttention.keysAndValues(hidden),
    );
  }

  decode(
    ids: ft.Tensor,
    memory: Memory,
    { decoderSegmentIds, logitsAt, recompute }: ForwardOptions = {},
  ): ft.Tensor {
    const segments = segmentsOf({ segmentIds: decoderSegmentIds }, ids);
    const hidden = this.decoder.forward(this.shared.forward(ids), segments, recompute, memory);
    return logitsOf(this.lm_head, hidden.mul(this.outputScale), logitsAt);
  }

  forward(ids: ft.Tensor, options?: ForwardOptions): ft.Tensor {
    const read = readForward(ids, options, OPTIONS);
    const decoderIds = expectIds('decoderIds', read.decoderIds);
    return ft.scope(() => {
      const source = this.encode(ids, segmentsOf(read, ids), read.recompute);
      const sourceSegments = read.segmentIds
        ? { q: expectIds('decoderSegmentIds', read.decoderSegmentIds), kv: read.segmentIds }
        : segmentsOf(read, decoderIds);
      return this.decode(decoderIds, { source, sourceSegments }, read);
    });
  }

  /** Some files repeat the embeddings in each stack, or hold a bias that was never used. */
  override nameOf(stored: string): string | undefined {
    return /\.embed_tokens\.|EncDecAttention\.relative_attention_bias/.test(stored)
      ? undefined
      : stored;
  }

  override fromStored(stored: ft.nn.StateDict): ft.nn.StateDict {
    return resolveTie(this, stored);
  }
}

export const t5: Family = {
  defaults: {
    relative_attention_num_buckets: 32,
    relative_attention_max_distance: 128,
    dropout_rate: 0.1,
    layer_norm_epsilon: 1e-6,
    feed_forward_proj: 'relu',
    tie_word_embeddings: true,
    decoder_start_token_id: 0,
    eos_token_id: 1,
  },
  build: (settings, at) => new T5(settings, at),
};
