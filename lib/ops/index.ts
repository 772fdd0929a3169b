// Loading these registers the ops and gives `Tensor` its methods.
import '../core/autograd/deferred-gradient';
import '../core/autograd/grad';
import './layout/arrange';
import './pointwise/binary';
import './collectives';
import './layout/copies';
import './creation';
import './random/distributions';
import './products/einsum';
import './host/data';
import './pointwise/in-place';
import './indexing/slices';
import './indexing/masks';
import './indexing/counting';
import './indexing/lookup';
import './products/matmul';
import './indexing/sorting';
import './host/printing';
import './random/multinomial';
import './reductions/reduce';
import './reductions/scans';
import './indexing/scatter';
import './layers/softmax';
import './pointwise/special';
import './reductions/statistics';
import './pointwise/unary';
import './layout/views';
import './layout/windows';

export { meshgrid } from './layout/arrange';
export { pad, type PadOptions } from './layout/padding';
export { where, type AddOptions, type DivOptions } from './pointwise/binary';
export { allclose, assertClose, equal, type ToleranceOptions } from './reductions/comparing';
export { conv1d, conv2d, type ConvOptions } from './layers/convolution';
export type { Placement } from './layout/copies';
export { cat, stack } from './layout/joins';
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
export { deviceInfo, memoryStats, resetPeakMemoryStats, synchronize } from './devices';
export { bestDevice } from './best-device';
export { einsum } from './products/einsum';
export type { Operand } from './shared/elementwise';
export { Generator, getRngState, manualSeed, setRngState, type RngState } from './random/generator';
export { groupedMatmul } from './products/grouped-matmul';
export { tensor, type HostArray, type NestedArray, type TensorData } from './host/data';
export { interpolate, type InterpolateOptions } from './layers/interpolate';
export { avgPool2d, maxPool2d } from './layers/pooling';
export { oneHot } from './indexing/counting';
export { embedding, type EmbeddingOptions } from './indexing/lookup';
export {
  binaryCrossEntropyWithLogits,
  klDiv,
  l1Loss,
  mseLoss,
  smoothL1Loss,
  type LossOptions,
} from './layers/losses';
export { crossEntropy, nllLoss } from './layers/cross-entropy';
export { linearCrossEntropy, type LinearCrossEntropyOptions } from './layers/linear-cross-entropy';
export { linear } from './products/matmul';
export { dequantize, quantizedLinear, type QuantizedWeight } from './products/quantized';
export { quantizeWeight, type QuantizeOptions } from './products/quantize';
export { groupNorm, layerNorm, rmsNorm, type NormOptions } from './layers/norms';
export { searchsorted } from './indexing/sorting';
export { rand, randint, randn, randnLike, randperm, type RandomOptions } from './random/draws';
export { dropout } from './random/dropout';
export { rotary, type RotaryOptions } from './layers/rotary';
export { cosineSimilarity, normalize } from './reductions/statistics';
export {
  elu,
  gelu,
  leakyRelu,
  logSigmoid,
  relu,
  silu,
  softplus,
  type GeluOptions,
} from './pointwise/activations';
