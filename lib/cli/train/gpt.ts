// A GPT, written as any user of the package would write it.
import * as ft from '../..';

export interface GptConfig {
  readonly vocabulary: number;
  readonly context: number;
  readonly layers: number;
  readonly heads: number;
  readonly width: number;
  /** On the embeddings and the residual paths. */
  readonly dropout: number;
}

/** What generation keeps between calls: each block's keys and values, and how many there are. */
export interface Cache {
  /** `[layers, 2, batch, context, heads, headDim]` */
  readonly slots: ft.Tensor;
  /** int32 `[batch]` */
  readonly lengths: ft.Tensor;
}

type Attend = (q: ft.Tensor, k: ft.Tensor, v: ft.Tensor) => ft.Tensor;

const attendCausally: Attend = (q, k, v) => ft.attention(q, k, v, { causal: true });

function attendThrough({ slots, lengths }: Cache, layer: number): Attend {
  const [keys, values] = slots.select(0, layer).unbind(0);
  return (q, k, v) =>
    ft.flashAttnWithKvcache(q, keys, values, { k, v, cacheSeqlens: lengths, causal: true });
}

class Block extends ft.nn.Module {
  readonly attentionNorm: ft.nn.LayerNorm;
  readonly qkv: ft.nn.Linear;
  readonly mix: ft.nn.Linear;
  readonly mlpNorm: ft.nn.LayerNorm;
  readonly up: ft.nn.Linear;
  readonly down: ft.nn.Linear;
  readonly drop: ft.nn.Dropout;

  constructor(private readonly config: GptConfig) {
    super();
    const { width } = config;
    const options = { bias: false };
    this.attentionNorm = new ft.nn.LayerNorm(width, options);
    this.qkv = new ft.nn.Linear(width, 3 * width, options);
    this.mix = new ft.nn.Linear(width, width, options);
    this.mlpNorm = new ft.nn.LayerNorm(width, options);
    this.up = new ft.nn.Linear(width, 4 * width, options);
    this.down = new ft.nn.Linear(4 * width, width, options);
    this.drop = new ft.nn.Dropout(config.dropout);
  }

  forward(x: ft.Tensor, attend: Attend): ft.Tensor {
    const [batch, length] = x.shape;
    const projected = this.qkv.forward(this.attentionNorm.forward(x));
    const [q, k, v] = projected.view([batch, length, 3, this.config.heads, -1]).unbind(2);
    const attended = attend(q, k, v).reshape(x.shape);
    x = x.add(this.drop.forward(this.mix.forward(attended)));
    const hidden = ft.gelu(this.up.forward(this.mlpNorm.forward(x)));
    return x.add(this.drop.forward(this.down.forward(hidden)));
  }
}

export class Gpt extends ft.nn.Module {
  readonly tokens: ft.nn.Embedding;
  readonly positions: ft.nn.Embedding;
  readonly drop: ft.nn.Dropout;
  readonly blocks: Block[];
  readonly norm: ft.nn.LayerNorm;

  constructor(readonly config: GptConfig) {
    super();
    this.tokens = new ft.nn.Embedding(config.vocabulary, config.width);
    this.positions = new ft.nn.Embedding(config.context, config.width);
    this.drop = new ft.nn.Dropout(config.dropout);
    this.blocks = Array.from({ length: config.layers }, () => new Block(config));
    this.norm = new ft.nn.LayerNorm(config.width, { bias: false });

    // GPT-2's start: small weights, and smaller ones where they add to the residual stream.
    for (const [name, weight] of this.namedParameters()) {
      const depth = /\.(mix|down)\./.test(name) ? 2 * config.layers : 1;
      if (weight.ndim === 2) ft.nn.init.normal_(weight, { std: 0.02 / Math.sqrt(depth) });
    }
  }

  /** From ids `[batch, length]` to logits `[batch, length, vocabulary]`. They follow what `cache` holds, and join it. */
  forward(ids: ft.Tensor, cache?: Cache): ft.Tensor {
    const places = ft
      .arange(ids.shape[1], { device: ids.device })
      .add(cache?.lengths.unsqueeze(1) ?? 0);
    let x = this.drop.forward(this.tokens.forward(ids).add(this.positions.forward(places)));
    for (const [layer, block] of this.blocks.entries())
      x = block.forward(x, cache ? attendThrough(cache, layer) : attendCausally);
    cache?.lengths.add_(ids.shape[1]);
    return ft.linear(this.norm.forward(x), this.tokens.weight);
  }

  makeCache(batch: number, dtype: ft.DType): Cache {
    const { layers, context, heads, width } = this.config;
    const { device } = this.tokens.weight;
    return {
      slots: ft.empty([layers, 2, batch, context, heads, width / heads], { dtype, device }),
      lengths: ft.zeros([batch], { dtype: 'int32', device }),
    };
  }
}
