import { existsSync } from 'node:fs';
import { mkdir, rm } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import * as ft from '../..';
import { badFile, expect, KINDS, messageOf, readOptions } from '../checks';
import { adaptersOf } from '../lora';
import { MODEL, type FloatType, type PretrainedModel } from '../model';
import { expectNotQuantized } from '../quantized/layer';
import { TOKENIZER, type Tokenizer } from '../tokenizer';
import { ADAPTER_CONFIG, saveAdapter } from './adapters';
import { formatSettings, writeWhole } from './json';
import { INDEX, WEIGHTS } from './load';
import { COMPANION_FILES, TOKENIZER_FILES } from './source';

export interface SaveModelOptions {
  /** By default, the tokenizer's files that came with the model are written. */
  tokenizer?: Tokenizer;
  /** By default the model's. One that was widened to float32 as it loaded has its files' dtype again. */
  dtype?: FloatType;
}

const SHARD_BYTES = 5e9;

async function saveWeights(
  folder: string,
  model: PretrainedModel,
  given?: FloatType,
): Promise<void> {
  const dtype =
    given ?? (model.dtype === 'float32' ? (model.origin?.dtype ?? 'float32') : model.dtype);
  await ft.scope(async () => {
    // A converted copy waits in host memory, since the device may have no room for it.
    const converted = (tensor: ft.Tensor): ft.Tensor =>
      tensor.dtype === dtype
        ? tensor.detach()
        : ft.scope(() => tensor.detach().to(dtype).to('cpu'));
    const parameters = model
      .namedParameters()
      .map(([name, tensor]) => [name, converted(tensor)] as const);
    const state = model.toStored(Object.fromEntries([...parameters, ...model.namedBuffers()]));
    const bytes =
      parameters.reduce((sum, [, tensor]) => sum + tensor.numel(), 0) *
      (dtype === 'float32' ? 4 : 2);
    // `transformers` prefers a single file to an index, so the form that is not written must not stay.
    const isSharded = bytes > SHARD_BYTES || existsSync(join(folder, INDEX));
    await ft.save(join(folder, isSharded ? INDEX : WEIGHTS), state);
    if (isSharded) await rm(join(folder, WEIGHTS), { force: true });
  });
  const config = { ...model.config, dtype, torch_dtype: dtype };
  await writeWhole(join(folder, 'config.json'), formatSettings(config));
  model.storedAt ??= { name: resolve(folder) };
}

/**
 * Writes a folder that `transformers` loads, with the tokenizer, chat template, generation settings
 * and pooling that came with the model. For a model with LoRA, it writes an adapter that `peft`
 * loads.
 */
export async function saveModel(
  folder: string,
  model: PretrainedModel,
  options?: SaveModelOptions,
): Promise<void> {
  expect('saveModel', 'folder', folder, KINDS.name);
  expectNotQuantized('saveModel', expect('saveModel', 'model', model, MODEL));
  const { tokenizer, dtype } = readOptions('saveModel', options, {
    tokenizer: TOKENIZER,
    dtype: KINDS.dtype,
  });
  const isAdapter = adaptersOf(model).length > 0;
  const other = isAdapter ? 'config.json' : ADAPTER_CONFIG;
  if (existsSync(join(folder, other)))
    throw badFile(
      `${folder} has ${other}, and a folder holds a model or an adapter, not both. Save to another`,
    );
  await mkdir(folder, { recursive: true }).catch((cause: unknown) => {
    throw badFile(`${folder} cannot be made: ${messageOf(cause)}`, cause);
  });
  await (isAdapter ? saveAdapter : saveWeights)(folder, model, dtype);

  for (const name of COMPANION_FILES) {
    const from =
      tokenizer && TOKENIZER_FILES.includes(name) ? tokenizer.files : model.origin?.files;
    const bytes = from?.get(name);
    if (bytes && name !== 'generation_config.json') await writeWhole(join(folder, name), bytes);
  }
  if (Object.keys(model.generationConfig).length > 0)
    await writeWhole(
      join(folder, 'generation_config.json'),
      formatSettings(model.generationConfig),
    );
}
