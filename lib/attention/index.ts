export { attention, attentionWithLse, type AttentionOptions, type TensorPair } from './attention';
export type { Descale } from './float8';
export type { AttentionLayout } from './layout';
export { mergeAttention, type AttentionPart } from './merge';
export { createBlockMask, type BlockMask, type BlockMaskOptions } from './mods/block-mask';
export type { MaskMod, ScoreMod } from './mods/trace';
export { attentionPaths, setAttentionPath, type AttentionPath, type PathSetting } from './paths';

export * as attnBias from './front-ends/attn-bias';
export {
  flashAttnFunc,
  flashAttnKvpackedFunc,
  flashAttnQkvpackedFunc,
  flashAttnVarlenFunc,
  flashAttnVarlenKvpackedFunc,
  flashAttnVarlenQkvpackedFunc,
  type FlashAttnOptions,
  type FlashAttnVarlenOptions,
} from './front-ends/flash-attn';
export { andMasks, flexAttention, orMasks, type FlexOptions } from './front-ends/flex';
export { flashAttnWithKvcache, type KvcacheOptions } from './front-ends/kv-cache';
export { scaledDotProductAttention, type SdpaOptions } from './front-ends/sdpa';
export {
  splashAttention,
  SplashAttentionConfig,
  type SplashOptions,
  type SplashSettings,
} from './front-ends/splash';
export { memoryEfficientAttention, type MemoryEfficientOptions } from './front-ends/xformers';
