// The layers for images and sound, initialised as PyTorch's are.
import { badArgument } from '../backend/errors';
import { expect, KINDS, readOptions } from '../core/checks';
import { countOf } from '../core/shape';
import type { Tensor } from '../core/tensor';
import { conv1d, conv2d, convOptions, type ConvOptions } from '../ops/layers/convolution';
import {
  interpolate,
  INTERPOLATE_OPTIONS,
  type InterpolateOptions,
} from '../ops/layers/interpolate';
import { groupNorm, LAYER_NORM_EPS } from '../ops/layers/norms';
import {
  AVG_POOL_OPTIONS,
  avgPool2d,
  KERNEL_SIZE,
  MAX_POOL_OPTIONS,
  maxPool2d,
  type AvgPoolOptions,
  type MaxPoolOptions,
} from '../ops/layers/pooling';
import { eachDim, extentOf, type Extent } from '../ops/layers/spatial';
import { PLACEMENT, type Placement } from '../ops/layout/copies';
import { ones_, uniform_, zeros_ } from './init';
import { makeParameter } from './layers';
import { Module } from './module';
import type { Parameter } from './parameter';

export interface ConvLayerOptions extends ConvOptions, Placement {
  bias?: boolean;
}

abstract class Convolution extends Module {
  /** `[outChannels, inChannels / groups, ...kernelSize]` */
  weight: Parameter;
  bias: Parameter | null;
  protected readonly settings: ConvOptions;

  constructor(
    rank: number,
    readonly inChannels: number,
    readonly outChannels: number,
    readonly kernelSize: Extent,
    options: unknown,
  ) {
    super();
    const name = `Conv${rank}d`;
    const spec = { ...convOptions(rank), bias: KINDS.boolean, ...PLACEMENT };
    const { bias = true, dtype, device, ...settings } = readOptions(name, options, spec);
    const { groups = 1 } = settings;
    for (const [key, channels] of Object.entries({ inChannels, outChannels })) {
      if (expect(name, key, channels, KINDS.count) % groups !== 0)
        throw badArgument(name, key, `a multiple of groups, ${groups}`, channels);
    }
    const taps = eachDim(rank, expect(name, 'kernelSize', kernelSize, extentOf(rank, KINDS.count)));
    const filter = [inChannels / groups, ...taps];
    const bound = 1 / Math.sqrt(countOf(filter));
    const make = (shape: number[]): Parameter =>
      makeParameter(name, shape, { dtype, device }, (x) => uniform_(x, { a: -bound, b: bound }));
    this.weight = make([outChannels, ...filter]);
    this.bias = bias ? make([outChannels]) : null;
    this.settings = settings;
  }
}

export class Conv1d extends Convolution {
  constructor(
    inChannels: number,
    outChannels: number,
    kernelSize: Extent,
    options?: ConvLayerOptions,
  ) {
    super(1, inChannels, outChannels, kernelSize, options);
  }

  forward(x: Tensor): Tensor {
    return conv1d(x, this.weight, this.bias, this.settings);
  }
}

export class Conv2d extends Convolution {
  constructor(
    inChannels: number,
    outChannels: number,
    kernelSize: Extent,
    options?: ConvLayerOptions,
  ) {
    super(2, inChannels, outChannels, kernelSize, options);
  }

  forward(x: Tensor): Tensor {
    return conv2d(x, this.weight, this.bias, this.settings);
  }
}

export class GroupNorm extends Module {
  readonly eps: number;
  weight: Parameter | null;
  bias: Parameter | null;

  constructor(
    readonly numGroups: number,
    readonly numChannels: number,
    options?: Placement & { eps?: number; affine?: boolean },
  ) {
    super();
    const spec = { eps: KINDS.nonNegative, affine: KINDS.boolean, ...PLACEMENT };
    const {
      eps = LAYER_NORM_EPS,
      affine = true,
      ...placement
    } = readOptions('GroupNorm', options, spec);
    expect('GroupNorm', 'numGroups', numGroups, KINDS.count);
    if (expect('GroupNorm', 'numChannels', numChannels, KINDS.count) % numGroups !== 0)
      throw badArgument('GroupNorm', 'numChannels', `a multiple of ${numGroups}`, numChannels);
    this.eps = eps;
    this.weight = affine ? makeParameter('GroupNorm', [numChannels], placement, ones_) : null;
    this.bias = affine ? makeParameter('GroupNorm', [numChannels], placement, zeros_) : null;
  }

  forward(x: Tensor): Tensor {
    const { numGroups, weight, bias, eps } = this;
    return groupNorm(x, numGroups, { weight: weight ?? undefined, bias: bias ?? undefined, eps });
  }
}

export class MaxPool2d extends Module {
  private readonly settings: MaxPoolOptions;

  constructor(
    readonly kernelSize: Extent,
    options?: MaxPoolOptions,
  ) {
    super();
    this.settings = { ...readOptions('MaxPool2d', options, MAX_POOL_OPTIONS) };
    expect('MaxPool2d', 'kernelSize', kernelSize, KERNEL_SIZE);
  }

  forward(x: Tensor): Tensor {
    return maxPool2d(x, this.kernelSize, this.settings);
  }
}

export class AvgPool2d extends Module {
  private readonly settings: AvgPoolOptions;

  constructor(
    readonly kernelSize: Extent,
    options?: AvgPoolOptions,
  ) {
    super();
    this.settings = { ...readOptions('AvgPool2d', options, AVG_POOL_OPTIONS) };
    expect('AvgPool2d', 'kernelSize', kernelSize, KERNEL_SIZE);
  }

  forward(x: Tensor): Tensor {
    return avgPool2d(x, this.kernelSize, this.settings);
  }
}

/** `interpolate` as a layer. */
export class Upsample extends Module {
  private readonly settings: InterpolateOptions;

  constructor(options: InterpolateOptions) {
    super();
    this.settings = { ...readOptions('Upsample', options, INTERPOLATE_OPTIONS) };
  }

  forward(x: Tensor): Tensor {
    return interpolate(x, this.settings);
  }
}
