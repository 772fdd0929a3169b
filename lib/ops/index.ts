// Loading these registers the ops and gives `Tensor` its methods.
import '../core/autograd';
import './binary';
import './collectives';
import './copies';
import './creation';
import './host';
import './in-place';
import './lookup';
import './matmul';
import './printing';
import './random';
import './reductions';
import './softmax';
import './unary';
import './views';

export { where, type AddOptions, type DivOptions } from './binary';
export { cat, stack, type Placement } from './copies';
export {
  arange,
  empty,
  full,
  ones,
  onesLike,
  zeros,
  zerosLike,
  type TensorOptions,
} from './creation';
export { bestDevice, deviceInfo, memoryStats, resetPeakMemoryStats, synchronize } from './devices';
export type { Operand } from './elementwise';
export { getRngState, manualSeed, setRngState, type RngState } from './generator';
export { tensor, type HostArray, type NestedArray, type TensorData } from './host';
export { embedding, type EmbeddingOptions } from './lookup';
export { crossEntropy, mseLoss, type LossOptions } from './losses';
export { linear } from './matmul';
export { layerNorm, rmsNorm, type NormOptions } from './norms';
export { dropout, rand, randint, randn, randnLike } from './random';
export { rotary, type RotaryOptions } from './rotary';
export { gelu, relu, silu, type GeluOptions } from './unary';
