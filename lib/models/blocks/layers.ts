// Small layers that several families share.
import * as ft from '../..';
import { KINDS } from '../checks';
import type { Placement } from '../model';
import type { Settings } from '../settings';

const { Embedding, Linear, Module, Parameter, RMSNorm } = ft.nn;

export type Activation = (x: ft.Tensor) => ft.Tensor;

const tanhGelu: Activation = (x) => ft.gelu(x, { approximate: 'tanh' });

export const ACTIVATIONS: Record<string, Activation> = {
  silu: (x) => ft.silu(x),
  swish: (x) => ft.silu(x),
  relu: (x) => ft.relu(x),
  gelu: (x) => ft.gelu(x),
  gelu_new: tanhGelu,
  gelu_fast: tanhGelu,
  gelu_pytorch_tanh: tanhGelu,
};

export const linear = (
  inputs: number,
  outputs: number,
  bias: boolean,
  at: Placement,
): ft.nn.Linear => new Linear(inputs, outputs, { bias, ...at });

export const rmsNorm = (settings: Settings, size: number, at: Placement): ft.nn.Layer =>
  new RMSNorm(size, { eps: settings.get('rms_norm_eps', KINDS.nonNegative), ...at });

export function tokenEmbedding(settings: Settings, at: Placement): ft.nn.Embedding {
  const vocabulary = settings.count('vocab_size');
  const pad = settings.optional('pad_token_id', KINDS.int);
  const paddingIdx = pad !== undefined && pad >= 0 && pad < vocabulary ? pad : undefined;
  return new Embedding(vocabulary, settings.count('hidden_size'), { paddingIdx, ...at });
}

/** From `[batch, length, heads * headDim]` to `[batch, length, heads, headDim]`. */
export const splitHeads = (x: ft.Tensor, headDim: number): ft.Tensor =>
  x.view([x.shape[0], x.shape[1], x.shape[2] / headDim, headDim]);

/** Applies layers in turn, and frees each one's temporaries as it ends. */
export function runLayers<L>(
  layers: readonly L[],
  x: ft.Tensor,
  recompute: boolean | undefined,
  apply: (layer: L, x: ft.Tensor, index: number) => ft.Tensor,
): ft.Tensor {
  return layers.reduce(
    (input, layer, index) =>
      recompute
        ? ft.checkpoint((h: ft.Tensor) => apply(layer, h, index), input)
        : ft.scope(() => apply(layer, input, index)),
    x,
  );
}

/** GPT-2's linear layer, whose weight is stored as `[in, out]`. */
export class Conv1D extends Module {
  weight: ft.nn.Parameter;
  bias: ft.nn.Parameter;

  constructor(
    readonly inFeatures: number,
    readonly outFeatures: number,
    at: Placement,
  ) {
    super();
    this.weight = randomParameter([inFeatures, outFeatures], at);
    this.bias = new Parameter(ft.zeros([outFeatures], at));
  }

  forward(x: ft.Tensor): ft.Tensor {
    return ft.linear(x, this.weight.transpose(0, 1), this.bias);
  }
}

export const randomParameter = (shape: ft.Shape, at: Placement): ft.nn.Parameter =>
  ft.nn.init.normal_(new Parameter(ft.empty(shape, at)), { std: 0.02 });

export class GatedMlp extends Module {
  gate_proj: ft.nn.Layer;
  up_proj: ft.nn.Layer;
  down_proj: ft.nn.Layer;

  constructor(
    width: number,
    inner: number,
    private readonly activation: Activation,
    at: Placement,
    bias = false,
  ) {
    super();
    this.gate_proj = linear(width, inner, bias, at);
    this.up_proj = linear(width, inner, bias, at);
    this.down_proj = linear(inner, width, bias, at);
  }

  forward(x: ft.Tensor): ft.Tensor {
    const [gate, up] = [this.gate_proj.forward(x), this.up_proj.forward(x)];
    return this.down_proj.forward(this.activation(gate).mul(up));
  }
}

/** The `GatedMlp` of `intermediate_size` and `hidden_act`. */
export function denseMlp(settings: Settings, at: Placement, bias = false): GatedMlp {
  const [width, inner] = [settings.count('hidden_size'), settings.count('intermediate_size')];
  return new GatedMlp(width, inner, settings.choose('hidden_act', ACTIVATIONS), at, bias);
}
