// The language models' training steps that bench/steps.mjs times. bench/step_models.py has the same
// models in PyTorch.
import * as ft from 'flashtrace';
import { addLora, createModel } from 'flashtrace/models';

const { Embedding, LayerNorm, Linear, Module, Sequential } = ft.nn;

/** A transformer's layer without its norms, which differ between models. */
export class Sublayers extends Module {
  constructor({ width, heads, causal = false }, options) {
    super();
    this.heads = heads;
    this.causal = causal;
    this.qkv = new Linear(width, 3 * width, options);
    this.mix = new Linear(width, width, options);
    this.up = new Linear(width, 4 * width, options);
    this.down = new Linear(4 * width, width, options);
  }

  attend(x) {
    const [batch, length] = x.shape;
    const [q, k, v] = this.qkv.forward(x).view([batch, length, 3, this.heads, -1]).unbind(2);
    return this.mix.forward(ft.attention(q, k, v, { causal: this.causal }).reshape(x.shape));
  }

  mlp(x) {
    return this.down.forward(ft.gelu(this.up.forward(x), { approximate: 'tanh' }));
  }
}

export class Block extends Sublayers {
  constructor(sizes, options) {
    super(sizes, options);
    this.norms = [new LayerNorm(sizes.width, options), new LayerNorm(sizes.width, options)];
  }

  forward(x) {
    x = x.add(this.attend(this.norms[0].forward(x)));
    return x.add(this.mlp(this.norms[1].forward(x)));
  }
}

class Gpt extends Module {
  constructor({ vocabulary, length, layers, heads, width }, options) {
    super();
    this.tokens = new Embedding(vocabulary, width, options);
    this.positions = new Embedding(length, width, options);
    ft.nn.init.normal_(this.tokens.weight, { std: 0.02 });
    const block = () => new Block({ width, heads, causal: true }, options);
    this.blocks = new Sequential(...Array.from({ length: layers }, block));
    this.norm = new LayerNorm(width, options);
  }

  forward(ids) {
    const x = this.blocks.forward(this.tokens.forward(ids).add(this.positions.weight));
    return ft.linear(this.norm.forward(x), this.tokens.weight);
  }
}

export const GPT2 = {
  vocabulary: 50304,
  batch: 16,
  length: 1024,
  layers: 12,
  heads: 12,
  width: 768,
};

/** Llama-3.2-1B's config.json, then the batch's shape and LoRA's rank. */
export const LLAMA = {
  model_type: 'llama',
  vocab_size: 128256,
  hidden_size: 2048,
  intermediate_size: 8192,
  num_hidden_layers: 16,
  num_attention_heads: 32,
  num_key_value_heads: 8,
  head_dim: 64,
  rms_norm_eps: 1e-5,
  tie_word_embeddings: true,
  max_position_embeddings: 131072,
  rope_theta: 500000,
  rope_scaling: {
    rope_type: 'llama3',
    factor: 32,
    low_freq_factor: 1,
    high_freq_factor: 4,
    original_max_position_embeddings: 8192,
  },
  batch: 2,
  length: 4096,
  rank: 16,
};

/** Changes to LLAMA for a mixture of 1.3 billion parameters, of which a token uses a third. */
export const MIXTURE = {
  model_type: 'mixtral',
  vocab_size: 49152,
  hidden_size: 1024,
  intermediate_size: 512,
  num_hidden_layers: 24,
  num_attention_heads: 16,
  num_local_experts: 32,
  num_experts_per_tok: 8,
  rank: 0,
};

/** Each of these gives a step, and the arguments to call it with. */
export function gptStep(device, sizes = GPT2) {
  return languageStep(new Gpt(sizes, { device }), 6e-4, sizes, device);
}

/** With a rank of 0, all the weights learn. */
export function llamaStep(device, { batch, length, rank, ...config }, autocast) {
  const placement = { device, dtype: rank ? 'bfloat16' : 'float32' };
  const model = createModel({ ...config, max_position_embeddings: length }, placement);
  ft.nn.init.normal_(model.model.embed_tokens.weight, { std: 0.02 });
  if (rank) addLora(model, { rank });
  return languageStep(
    model,
    1e-4,
    { vocabulary: config.vocab_size, batch, length },
    device,
    autocast,
  );
}

/** Mixed precision, clipping and AdamW around `lossOf`, which takes the step's arguments. */
export function trainingStep(model, lr, lossOf, autocast = 'bfloat16') {
  const parameters = model.parameters().filter(({ requiresGrad }) => requiresGrad);
  const optimizer = new ft.optim.AdamW(parameters, { lr });
  return function step(...batch) {
    optimizer.zeroGrad();
    const loss = ft.autocast(autocast, () => lossOf(...batch));
    loss.backward();
    ft.optim.clipGradNorm(parameters, 1);
    optimizer.step();
    return loss;
  };
}

function languageStep(model, lr, sizes, device, autocast) {
  const lossOf = (ids, targets) => ft.crossEntropy(model.forward(ids), targets);
  const draw = () => ft.randint(0, sizes.vocabulary, [sizes.batch, sizes.length], { device });
  return [trainingStep(model, lr, lossOf, autocast), [draw(), draw()]];
}

export function smallStep(device, dtype) {
  const layers = [0, 1, 2].map(() => new Linear(1024, 1024, { device }));
  const parameters = layers.flatMap((layer) => layer.parameters());
  const optimizer = new ft.optim.Adam(parameters, { lr: 1e-4 });
  const forward = (x) => {
    const [q, k, v] = layers.map((layer) => layer.forward(x).view([8, -1, 8, 128]).transpose(1, 2));
    const attended = ft.attention(q, k, v, { layout: 'bhsd' });
    return attended.transpose(1, 2).contiguous().view(x.shape);
  };
  const step = (x, target) => {
    optimizer.zeroGrad();
    const loss = ft.autocast(dtype, () => ft.mseLoss(forward(x), target));
    loss.backward();
    optimizer.step();
    return loss;
  };
  return [step, [0, 1].map(() => ft.randn([8, 256, 1024], { device }))];
}

export const LLAMAS = {
  '1B': LLAMA,
  '8B': {
    ...LLAMA,
    ...{ hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, head_dim: 128 },
    tie_word_embeddings: false,
  },
};

/** One of `LLAMAS` for generation, with no end token. `sizes` changes fields of its config.json. */
export function randomLlama(name, sizes, device) {
  const config = { ...LLAMAS[name], eos_token_id: null, ...sizes };
  const model = createModel(config, { device, dtype: 'bfloat16' }).eval();
  ft.nn.init.normal_(model.inputEmbeddings.weight, { std: 0.02 });
  return model;
}
