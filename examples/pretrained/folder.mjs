// A model's folder, as Hugging Face lays it out: config.json, safetensors and tokenizer.json.
import { existsSync } from 'node:fs';
import { copyFile, mkdir, readFile } from 'node:fs/promises';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import { expectOneOf } from './config.mjs';
import { Gpt2 } from './gpt2.mjs';
import { Llama } from './llama.mjs';

const MODELS = { gpt2: Gpt2, llama: Llama };
const SETTINGS = [
  'config.json',
  'generation_config.json',
  'tokenizer.json',
  'tokenizer_config.json',
];

export async function readText(path) {
  const bytes = await readFile(path);
  try {
    return new TextDecoder('utf-8', { fatal: true }).decode(bytes).replace(/\r\n?/g, '\n');
  } catch (cause) {
    throw new Error(`${path} is not UTF-8 text. Save it as UTF-8`, { cause });
  }
}

async function readJson(folder, name) {
  const text = await readText(join(folder, name));
  try {
    return JSON.parse(text);
  } catch (cause) {
    throw new Error(`${join(folder, name)} is not JSON: ${cause.message}`, { cause });
  }
}

/** The weights go straight from the file to the device, with no random ones made first. */
export async function loadModel(folder, { device = 'cpu', dtype = 'float32' } = {}) {
  const config = await readJson(folder, 'config.json');
  const Model = MODELS[expectOneOf('model_type', config.model_type, Object.keys(MODELS))];
  expectOneOf('quantization_config', config.quantization_config ? 'present' : 'absent', ['absent']);
  const model = new Model(config, { device: 'meta' }, device);
  await ft.scope(async () => {
    const stored = await ft.load(folder, {
      device,
      dtype,
      filter: (name) => Model.isStored(name, config),
    });
    const state = Object.entries(stored).map(([name, tensor]) => [Model.nameOf(name), tensor]);
    model.loadStateDict(Object.fromEntries(state), { assign: true });
  });
  return { model: model.eval(), config };
}

export async function loadTokenizer(folder) {
  // Imported here, so that the models run without it.
  const { Tokenizer } = await import('@huggingface/tokenizers');
  const hasSettings = existsSync(join(folder, 'tokenizer_config.json'));
  return new Tokenizer(
    await readJson(folder, 'tokenizer.json'),
    hasSettings ? await readJson(folder, 'tokenizer_config.json') : {},
  );
}

/** Writes a folder that `transformers` loads too, with the settings of the folder `source`. */
export async function saveModel(folder, model, source) {
  await mkdir(folder, { recursive: true });
  await ft.save(join(folder, 'model.safetensors'), model.stateDict());
  for (const name of SETTINGS)
    if (existsSync(join(source, name))) await copyFile(join(source, name), join(folder, name));
}
