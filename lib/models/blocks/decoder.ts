// The frame of a causal language model, which each family fills with its own layers.
import * as ft from '../..';
import { KINDS } from '../checks';
import { PretrainedModel, readForward, type ForwardOptions, type Placement } from '../model';
import type { Settings } from '../settings';
import {
  causalAttention,
  headsOf,
  segmentsOf,
  type Attend,
  type AttentionLayer,
  type Heads,
  type LayerContext,
} from './attention';
import { languageHead, logitsOf, resolveTie } from './head';
import { rmsNorm, runLayers, tokenEmbedding } from './layers';
import { Rope } from './rope';

/** What a cache must hold for each token. */
export interface CacheShape extends Heads {
  readonly layers: number;
  /** A sequence that grows past this length has other keys from its start, and is computed again. */
  readonly staleAfter?: number;
}

export interface Pass extends Pick<ForwardOptions, 'lengths' | 'logitsAt' | 'recompute'> {
  readonly positions: ft.Tensor;
  readonly attention: (layer: number) => Attend;
}

const OPTIONS = { positions: KINDS.tensor, lengths: KINDS.tensor, logitsAt: KINDS.tensor };

export abstract class CausalModel extends PretrainedModel {
  abstract readonly cacheShape: CacheShape;
  abstract lm_head: ft.nn.Linear;

  /** `forward`, with attention left to the caller. An engine gives it attention over a cache. */
  abstract run(ids: ft.Tensor, pass: Pass): ft.Tensor;

  forward(ids: ft.Tensor, options?: ForwardOptions): ft.Tensor {
    const read = readForward(ids, options, OPTIONS);
    return ft.scope(() => {
      const { lengths, logitsAt, recompute } = read;
      const positions = read.positions ?? ft.arange(ids.shape[1], { device: ids.device });
      const attend = causalAttention(segmentsOf(read, ids));
      return this.run(ids, { positions, lengths, logitsAt, recompute, attention: () => attend });
    });
  }

  override fromStored(stored: ft.nn.StateDict): ft.nn.StateDict {
    return resolveTie(this, stored);
  }
}

/** Attention and then an MLP, each on the normalised input and added to it. */
export class DecoderLayer extends ft.nn.Module {
  input_layernorm: ft.nn.Layer;
  post_attention_layernorm: ft.nn.Layer;
  private readonly dropout?: ft.nn.Dropout;

  constructor(
    settings: Settings,
    at: Placement,
    public self_attn: AttentionLayer,
    public mlp: ft.nn.Layer,
    dropout = 0,
  ) {
    super();
    this.input_layernorm = rmsNorm(settings, settings.count('hidden_size'), at);
    this.post_attention_layernorm = rmsNorm(settings, settings.count('hidden_size'), at);
    if (dropout > 0) this.dropout = new ft.nn.Dropout(dropout);
  }

  forward(x: ft.Tensor, context: LayerContext): ft.Tensor {
    const dropped = (change: ft.Tensor): ft.Tensor => this.dropout?.forward(change) ?? change;
    x = x.add(dropped(this.self_attn.forward(this.input_layernorm.forward(x), context)));
    return x.add(dropped(this.mlp.forward(this.post_attention_layernorm.forward(x))));
  }
}

export interface DecoderParts {
  readonly layer: (index: number) => AttentionLayer;
  /** One for all layers, or one for each. */
  readonly rope?: Rope | readonly Rope[];
  readonly heads?: Heads;
  readonly norm?: ft.nn.Layer;
  readonly embeddingScale?: number;
  readonly logitSoftcap?: number;
}

export class Decoder extends CausalModel {
  readonly contextLength: number;
  readonly cacheShape: CacheShape;
  model: { embed_tokens: ft.nn.Embedding; layers: AttentionLayer[]; norm: ft.nn.Layer };
  lm_head: ft.nn.Linear;
  readonly #parts: Pick<DecoderParts, 'embeddingScale' | 'logitSoftcap'>;
  readonly #ropes: readonly Rope[];

  constructor(settings: Settings, at: Placement, parts: DecoderParts) {
    super(settings.values);
    const { heads = headsOf(settings), rope = new Rope(settings, heads.headDim) } = parts;
    const length = settings.layers('num_hidden_layers');
    this.#parts = { embeddingScale: parts.embeddingScale, logitSoftcap: parts.logitSoftcap };
    this.#ropes = rope instanceof Rope ? new Array<Rope>(length).fill(rope) : rope;
    this.contextLength = settings.count('max_position_embeddings');
    const staleAfter = this.#ropes.find(({ changesAfter }) => changesAfter)?.changesAfter;
    this.cacheShape = { ...heads, layers: length, staleAfter };
    this.model = {
      embed_tokens: tokenEmbedding(settings, at),
      layers: Array.from({ length }, (_, index) => parts.layer(index)),
      norm: parts.norm ?? rmsNorm(settings, settings.count('hidden_size'), at),
    };
    this.lm_head = languageHead(this.model.embed_tokens, settings.flag('tie_word_embeddings'), at);
  }

  get inputEmbeddings(): ft.nn.Embedding {
    return this.model.embed_tokens;
  }

  run(ids: ft.Tensor, { positions, lengths, logitsAt, recompute, attention }: Pass): ft.Tensor {
    const { embed_tokens, layers, norm } = this.model;
    const { embeddingScale, logitSoftcap: cap } = this.#parts;
    const distinct = [...new Set(this.#ropes)];
    const rotations = distinct.map((rope) => rope.at(positions, lengths));
    let x = embed_tokens.forward(ids);
    if (embeddingScale) x = x.mul(embeddingScale);
    x = runLayers(layers, x, recompute, (layer, input, index) => {
      const rotate = rotations[distinct.indexOf(this.#ropes[index])];
      return layer.forward(input, { attend: attention(index), rotate });
    });
    const logits = logitsOf(this.lm_head, norm.forward(x), logitsAt);
    return cap ? logits.div(cap).tanh().mul(cap) : logits;
  }
}
