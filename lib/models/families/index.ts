import * as ft from '../..';
import { expect, KINDS, readOptions } from '../checks';
import type { Placement, PretrainedModel } from '../model';
import { Settings } from '../settings';
import { asOwn } from '../snapshot';
import { bert, roberta } from './bert';
import { deepseekV3 } from './deepseek';
import type { Family } from './family';
import { gemma2, gemma3 } from './gemma';
import { gptOss } from './gpt-oss';
import { gpt2 } from './gpt2';
import { llama } from './llama';
import { mistral } from './mistral';
import { mixtral } from './mixtral';
import { modernbert } from './modernbert';
import { phi3 } from './phi3';
import { qwen2, qwen3 } from './qwen';
import { qwen3Moe } from './qwen3-moe';
import { t5 } from './t5';

/** By `model_type`. */
const FAMILIES: Record<string, Family> = {
  bert,
  deepseek_v3: deepseekV3,
  gemma2,
  gemma3_text: gemma3,
  gpt2,
  gpt_oss: gptOss,
  llama,
  mistral,
  mixtral,
  modernbert,
  phi3,
  qwen2,
  qwen3,
  qwen3_moe: qwen3Moe,
  roberta,
  t5,
};

export function buildModel(settings: Settings, at: Placement): PretrainedModel {
  const { defaults, build } = settings.choose('model_type', FAMILIES);
  settings.refuse({ quantization_config: null, pruned_heads: null, per_layer_config: null });
  return asOwn(ft.scope(() => build(settings.withDefaults(defaults), at)));
}

/** A model with random weights, from the contents of a `config.json`. It is in training mode. */
export function createModel(
  config: Readonly<Record<string, unknown>>,
  options?: Placement,
): PretrainedModel {
  const at = readOptions('createModel', options, { device: KINDS.device, dtype: KINDS.dtype });
  return buildModel(
    new Settings('config', expect('createModel', 'config', config, KINDS.object)),
    at,
  );
}
