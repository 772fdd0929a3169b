export { isBuiltIn } from './built-in';
export { AvgPool2d, Conv1d, Conv2d, GroupNorm, MaxPool2d, Upsample } from './images';
export * as init from './init';
export {
  Dropout,
  Embedding,
  GELU,
  LayerNorm,
  Linear,
  ReLU,
  RMSNorm,
  Sequential,
  SiLU,
  type Layer,
} from './layers';
export { Module } from './module';
export { MultiheadAttention } from './multihead-attention';
export { Buffer, Parameter } from './parameter';
export type { LoadResult, StateDict } from './state';
