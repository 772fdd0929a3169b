// The standard layers, initialised as PyTorch's are.
import { badArgument } from '../backend/errors';
import type { Shape } from '../backend/view';
import { expect, KINDS, readOptions } from '../core/checks';
import { listOf } from '../core/dispatch/arguments';
import { isFloating } from '../core/dtype';
import { refuseFloat8 } from '../core/float8';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { empty } from '../ops/creation';
import { embedding, readPaddingIdx, type EmbeddingOptions } from '../ops/indexing/lookup';
import { LAYER_NORM_EPS, layerNorm, RMS_NORM_EPS, rmsNorm } from '../ops/layers/norms';
import { PLACEMENT, type Placement } from '../ops/layout/copies';
import { gelu, GELU_OPTIONS, relu, silu, type GeluOptions } from '../ops/pointwise/activations';
import { linear } from '../ops/products/matmul';
import { dropout, DROPOUT_P } from '../ops/random/dropout';
import { normal_, ones_, uniform_, zeros_ } from './init';
import { Module } from './module';
import { Parameter } from './parameter';

export function makeParameter(
  where: string,
  shape: Shape,
  placement: Placement,
  initialise: (tensor: Tensor) => Tensor,
): Parameter {
  if (placement.dtype) refuseFloat8(where, 'the parameters', placement.dtype);
  if (placement.dtype && !isFloating(placement.dtype))
    throw badArgument(where, 'dtype', 'floating', placement.dtype, 'DTYPE_MISMATCH');
  return temporaries(() => new Parameter(initialise(empty(shape, placement))));
}

export class Linear extends Module {
  /** `[outFeatures, inFeatures]` */
  weight: Parameter;
  bias: Parameter | null;

  constructor(
    readonly inFeatures: number,
    readonly outFeatures: number,
    options?: Placement & { bias?: boolean },
  ) {
    super();
    const { bias = true, ...placement } = readOptions('Linear', options, {
      bias: KINDS.boolean,
      ...PLACEMENT,
    });
    const bound = 1 / Math.sqrt(expect('Linear', 'inFeatures', inFeatures, KINDS.count));
    expect('Linear', 'outFeatures', outFeatures, KINDS.count);
    const initialise = (tensor: Tensor): Tensor => uniform_(tensor, { a: -bound, b: bound });
    this.weight = makeParameter('Linear', [outFeatures, inFeatures], placement, initialise);
    this.bias = bias ? makeParameter('Linear', [outFeatures], placement, initialise) : null;
  }

  forward(x: Tensor): Tensor {
    return linear(x, this.weight, this.bias);
  }
}

export class Embedding extends Module {
  weight: Parameter;
  /** A row that starts as zeros, and gets no gradient. */
  readonly paddingIdx: number | undefined;

  constructor(
    readonly numEmbeddings: number,
    readonly embeddingDim: number,
    options?: Placement & EmbeddingOptions,
  ) {
    super();
    expect('Embedding', 'numEmbeddings', numEmbeddings, KINDS.count);
    expect('Embedding', 'embeddingDim', embeddingDim, KINDS.count);
    const { paddingIdx, ...placement } = readOptions('Embedding', options, {
      paddingIdx: KINDS.int,
      ...PLACEMENT,
    });
    this.paddingIdx = readPaddingIdx('Embedding', paddingIdx, numEmbeddings);
    this.weight = makeParameter('Embedding', [numEmbeddings, embeddingDim], placement, (table) => {
      normal_(table);
      if (this.paddingIdx !== undefined) table.select(0, this.paddingIdx).zero_();
      return table;
    });
  }

  forward(ids: Tensor): Tensor {
    return embedding(ids, this.weight, { paddingIdx: this.paddingIdx });
  }
}

export interface NormLayerOptions extends Placement {
  eps?: number;
  elementwiseAffine?: boolean;
}

const NORM_OPTIONS = { eps: KINDS.nonNegative, elementwiseAffine: KINDS.boolean, ...PLACEMENT };

export class LayerNorm extends Module {
  readonly normalizedShape: Shape;
  readonly eps: number;
  weight: Parameter | null;
  bias: Parameter | null;

  constructor(normalizedShape: number | Shape, options?: NormLayerOptions & { bias?: boolean }) {
    super();
    const {
      eps = LAYER_NORM_EPS,
      elementwiseAffine = true,
      bias = true,
      ...placement
    } = readOptions('LayerNorm', options, { bias: KINDS.boolean, ...NORM_OPTIONS });
    this.normalizedShape = [
      ...expect('LayerNorm', 'normalizedShape', listOf(normalizedShape), KINDS.shape),
    ];
    this.eps = eps;
    this.weight = elementwiseAffine
      ? makeParameter('LayerNorm', this.normalizedShape, placement, ones_)
      : null;
    this.bias =
      elementwiseAffine && bias
        ? makeParameter('LayerNorm', this.normalizedShape, placement, zeros_)
        : null;
  }

  forward(x: Tensor): Tensor {
    return layerNorm(x, this.normalizedShape, {
      weight: this.weight ?? undefined,
      bias: this.bias ?? undefined,
      eps: this.eps,
    });
  }
}

export class RMSNorm extends Module {
  readonly normalizedShape: Shape;
  readonly eps: number;
  weight: Parameter | null;

  constructor(normalizedShape: number | Shape, options?: NormLayerOptions) {
    super();
    const {
      eps = RMS_NORM_EPS,
      elementwiseAffine = true,
      ...placement
    } = readOptions('RMSNorm', options, NORM_OPTIONS);
    this.normalizedShape = [
      ...expect('RMSNorm', 'normalizedShape', listOf(normalizedShape), KINDS.shape),
    ];
    this.eps = eps;
    this.weight = elementwiseAffine
      ? makeParameter('RMSNorm', this.normalizedShape, placement, ones_)
      : null;
  }

  forward(x: Tensor): Tensor {
    return rmsNorm(x, this.normalizedShape, { weight: this.weight ?? undefined, eps: this.eps });
  }
}

export class Dropout extends Module {
  constructor(readonly p = 0.5) {
    super();
    expect('Dropout', 'p', p, DROPOUT_P);
  }

  forward(x: Tensor): Tensor {
    return dropout(x, { p: this.p, training: this.training });
  }
}

export class GELU extends Module {
  readonly approximate: GeluOptions['approximate'];

  constructor(options?: GeluOptions) {
    super();
    this.approximate = readOptions('GELU', options, GELU_OPTIONS).approximate ?? 'none';
  }

  forward(x: Tensor): Tensor {
    return gelu(x, { approximate: this.approximate });
  }
}

export class ReLU extends Module {
  forward(x: Tensor): Tensor {
    return relu(x);
  }
}

export class SiLU extends Module {
  forward(x: Tensor): Tensor {
    return silu(x);
  }
}

export type Layer = Module & { forward(x: Tensor): Tensor };

/** Its layers are its fields `0`, `1`, …, so their parameters are named as in PyTorch. */
export class Sequential extends Module {
  [index: number]: Layer;
  readonly length: number;

  constructor(...layers: readonly (Layer | readonly Layer[])[]) {
    super();
    const all = layers.flat();
    all.forEach((layer, i) => {
      if (!(layer instanceof Module))
        throw badArgument('Sequential', `layer ${i}`, 'a module', layer);
      this[i] = layer;
    });
    this.length = all.length;
  }

  *[Symbol.iterator](): Iterator<Layer> {
    for (let i = 0; i < this.length; i++) yield this[i];
  }

  forward(x: Tensor): Tensor {
    for (const layer of this) x = layer.forward(x);
    return x;
  }
}
