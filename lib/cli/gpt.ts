// A GPT, written as any user of the package would write it.
import * as ft from '..';

export interface GptConfig {
  readonly vocabulary: number;
  readonly context: number;
  readonly layers: number;
  readonly heads: number;
  readonly width: number;
  /** On the embeddings and the residual paths. */
  readonly dropout: number;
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

  forward(x: ft.Tensor): ft.Tensor {
    const [batch, length] = x.shape;
    const projected = this.qkv.forward(this.attentionNorm.forward(x));
    const [q, k, v] = projected.view([batch, length, 3, this.config.heads, -1]).unbind(2);
    const attended = ft.attention(q, k, v, { causal: true }).reshape(x.shape);
    x = x.add(this.drop.forward(this.mix.forward(attended)));
    const hidden = ft.gelu(this.up.forward(this.mlpNorm.forward(x)));
    return x.add(this.drop.forward(this.down.forward(hidden)));
  }
}

export class Gpt extends ft.nn.Module {
  readonly tokens: ft.nn.Embedding;
  readonly positions: ft.nn.Embedding;
  readonly drop: ft.nn.Dropout;
  readonly blocks: ft.nn.Sequential;
  readonly norm: ft.nn.LayerNorm;

  constructor(readonly config: GptConfig) {
    super();
    this.tokens = new ft.nn.Embedding(config.vocabulary, config.width);
    this.positions = new ft.nn.Embedding(config.context, config.width);
    this.drop = new ft.nn.Dropout(config.dropout);
    this.blocks = new ft.nn.Sequential(
      Array.from({ length: config.layers }, () => new Block(config)),
    );
    this.norm = new ft.nn.LayerNorm(config.width, { bias: false });

    // GPT-2's start: small weights, and smaller ones where they add to the residual stream.
    for (const [name, weight] of this.namedParameters()) {
      const depth = /\.(mix|down)\./.test(name) ? 2 * config.layers : 1;
      if (weight.ndim === 2) ft.nn.init.normal_(weight, { std: 0.02 / Math.sqrt(depth) });
    }
  }

  /** From ids `[batch, length]` to logits `[batch, length, vocabulary]`. */
  forward(ids: ft.Tensor): ft.Tensor {
    const x = this.tokens.forward(ids).add(this.positions.weight.narrow(0, 0, ids.shape[1]));
    const features = this.norm.forward(this.blocks.forward(this.drop.forward(x)));
    return ft.linear(features, this.tokens.weight);
  }
}
