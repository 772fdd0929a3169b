// LoRA adapters in the files of `peft`.
import { join } from 'node:path';
import * as ft from '../..';
import { CausalModel } from '../blocks/decoder';
import { Conv1D } from '../blocks/layers';
import { badFile, expect, KINDS, oneOf, readOptions, show } from '../checks';
import { T5 } from '../families/t5';
import { adaptersOf, attachLora, endsWith, expectNoLora } from '../lora';
import { projectionsOf } from '../slots';
import { MODEL, type FloatType, type PretrainedModel } from '../model';
import { expectNotQuantized } from '../quantized/layer';
import { Settings } from '../settings';
import { formatJson, readObject, writeWhole } from './json';
import { openSource, type SourceOptions } from './source';

export const ADAPTER_CONFIG = 'adapter_config.json';
const WEIGHTS = 'adapter_model.safetensors';

const keyOf = (name: string, matrix: 'A' | 'B'): string =>
  `base_model.model.${name}.lora_${matrix}.weight`;

const UNIMPLEMENTED = {
  bias: 'none',
  use_dora: false,
  use_qalora: false,
  lora_bias: false,
  rank_pattern: null,
  alpha_pattern: null,
  modules_to_save: null,
  layer_replication: null,
  target_parameters: null,
  trainable_token_indices: null,
  alora_invocation_tokens: null,
  arrow_config: null,
};

/**
 * Adds a LoRA adapter in `peft`'s format, from a folder or the Hub. As after `addLora`, only the
 * adapter can then be trained. Other kinds of adapter, such as DoRA, are refused.
 */
export async function loadAdapter(
  model: PretrainedModel,
  source: string,
  options?: SourceOptions,
): Promise<void> {
  expectNoLora('loadAdapter', expect('loadAdapter', 'model', model, MODEL));
  expectNotQuantized('loadAdapter', model);
  const { revision } = readOptions('loadAdapter', options, { revision: KINDS.name });
  const folder = await (
    await openSource('loadAdapter', source, revision)
  ).fetch([ADAPTER_CONFIG, WEIGHTS]);
  const path = join(folder, ADAPTER_CONFIG);
  const settings = new Settings(path, await readObject(path)).withDefaults({ r: 8, lora_alpha: 8 });
  settings.choose('peft_type', { LORA: true });
  settings.refuse(UNIMPLEMENTED);
  // The other starts change the base model's weights too.
  expect(
    path,
    'init_lora_weights',
    settings.values.init_lora_weights ?? true,
    oneOf<unknown>(true, false, 'gaussian', 'eva', 'orthogonal'),
    'NOT_SUPPORTED',
  );
  const rank = settings.count('r');
  const alpha =
    settings.get('lora_alpha', KINDS.positive) *
    (settings.flag('use_rslora') ? Math.sqrt(rank) : 1);
  const dropout = settings.rate('lora_dropout');

  await ft.scope(async () => {
    const stored = await ft.load(join(folder, WEIGHTS), { device: model.device, dtype: 'float32' });
    const targets = projectionsOf(model).filter(({ name }) => keyOf(name, 'A') in stored);
    const shapes = new Map(
      targets.flatMap(({ name, layer }) => [
        [keyOf(name, 'A'), [rank, layer.inFeatures]],
        [keyOf(name, 'B'), [layer.outFeatures, rank]],
      ]),
    );
    const spare = Object.keys(stored).filter((key) => !shapes.has(key));
    if (spare.length > 0 || targets.length === 0)
      throw badFile(
        `the adapter ${source} does not fit the model, which has no place for ${show(spare)}`,
      );
    for (const [key, shape] of shapes) {
      const found = key in stored ? stored[key].shape : undefined;
      if (found?.join() !== shape.join())
        throw badFile(
          `the adapter ${source} does not fit the model: ${key} must be ${show(shape)}, but is ${show(found)}`,
        );
    }
    attachLora(model, targets, { rank, alpha, dropout }, 'meta');
    for (const { name, layer } of adaptersOf(model)) {
      layer.lora_A.loadStateDict({ weight: stored[keyOf(name, 'A')] }, { assign: true });
      layer.lora_B.loadStateDict({ weight: stored[keyOf(name, 'B')] }, { assign: true });
    }
  });
}

export async function saveAdapter(
  folder: string,
  model: PretrainedModel,
  dtype: FloatType = 'float32',
): Promise<void> {
  const adapters = adaptersOf(model);
  await ft.scope(() => {
    const matrices = adapters.flatMap(({ name, layer }) =>
      (['A', 'B'] as const).map(
        (matrix) =>
          [keyOf(name, matrix), layer[`lora_${matrix}`].weight.detach().to(dtype)] as const,
      ),
    );
    return ft.save(join(folder, WEIGHTS), Object.fromEntries(matrices));
  });
  // Other programs look for the short names, which serve unless they would match further layers.
  const short = [...new Set(adapters.map(({ field }) => field))];
  const isAmbiguous = projectionsOf(model).some(({ name }) =>
    short.some((end) => endsWith(name, end)),
  );
  const [{ layer }] = adapters;
  const config = {
    peft_type: 'LORA',
    task_type:
      model instanceof CausalModel ? 'CAUSAL_LM' : model instanceof T5 ? 'SEQ_2_SEQ_LM' : null,
    base_model_name_or_path: model.storedAt?.name ?? null,
    revision: model.storedAt?.revision ?? null,
    r: layer.settings.rank,
    lora_alpha: layer.settings.alpha,
    lora_dropout: layer.settings.dropout,
    target_modules:
      isAmbiguous || !(model instanceof CausalModel) ? adapters.map(({ name }) => name) : short,
    fan_in_fan_out: layer.base instanceof Conv1D,
    bias: 'none',
  };
  await writeWhole(join(folder, ADAPTER_CONFIG), formatJson(config));
}
