// Loading these registers the ops and gives `Tensor` its methods.
import '../core/autograd/grad';
import './arrange';
import './binary';
import './collectives';
import './copies';
import './creation';
import './distributions';
import './einsum';
import './host';
import './in-place';
import './indexing';
import './lookup';
import './matmul';
import './order';
import './printing';
import './random';
import './reductions';
import './scans';
import './scatter';
import './softmax';
import './special';
import './statistics';
import './unary';
import './views';
import './windows';

export { meshgrid, pad, type PadOptions } from './arrange';
export { where, type AddOptions, type DivOptions } from './binary';
export { allclose, assertClose, equal, type ToleranceOptions } from './comparing';
export { conv1d, conv2d, type ConvOptions } from './convolution';
export { cat, stack, type Placement } from './copies';
export {
  arange,
  empty,
  eye,
  full,
  fullLike,
  linspace,
  ones,
  onesLike,
  zeros,
  zerosLike,
  type TensorOptions,
} from './creation';
export { bestDevice, deviceInfo, memoryStats, resetPeakMemoryStats, synchronize } from './devices';
export { einsum } from './einsum';
export type { Operand } from './elementwise';
export { Generator, getRngState, manualSeed, setRngState, type RngState } from './generator';
export { groupedMatmul } from './grouped-matmul';
export { tensor, type HostArray, type NestedArray, type TensorData } from './host';
export { avgPool2d, groupNorm, interpolate, maxPool2d, type InterpolateOptions } from './images';
export { oneHot } from './indexing';
export { embedding, type EmbeddingOptions } from './lookup';
export {
  binaryCrossEntropyWithLogits,
  crossEntropy,
  klDiv,
  l1Loss,
  mseLoss,
  nllLoss,
  smoothL1Loss,
  type LossOptions,
} from './losses';
export { linear } from './matmul';
export { layerNorm, rmsNorm, type NormOptions } from './norms';
export { searchsorted } from './order';
export { dropout, rand, randint, randn, randnLike, randperm, type RandomOptions } from './random';
export { rotary, type RotaryOptions } from './rotary';
export { elu, leakyRelu, logSigmoid, softplus } from './special';
export { cosineSimilarity, normalize } from './statistics';
export { gelu, relu, silu, type GeluOptions } from './unary';
