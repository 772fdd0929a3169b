// `flashtrace/models`: pretrained models, generation, adapters and fine-tuning.
import '..'; // First, so that a bundle gets the core's advice before any other import fails.

export type { FinishReason, Piece } from './engine/answer';
export { Engine, type EngineOptions, type Generation, type Prompt } from './engine/engine';
export type { GenerateOptions } from './engine/request';
export type { Choice } from './engine/run';
export type { Candidate } from './engine/sampling';
export { createModel } from './families';
export { loadAdapter } from './files/adapters';
export { loadModel, type LoadModelOptions } from './files/load';
export { saveModel, type SaveModelOptions } from './files/save';
export { addLora, mergeLora, type LoraOptions } from './lora';
export type { ChatMessage } from './messages';
export type { ForwardOptions, PretrainedModel } from './model';
export { quantize } from './quantized/quantize';
export { type ChatOptions, type Tokenizer } from './tokenizer';
export { loadTokenizer } from './files/tokenizer';
export { finetune, type FinetuneResult } from './training/finetune';
export type { FinetuneOptions } from './training/options';
export type { FinetuneProgress } from './training/report';
