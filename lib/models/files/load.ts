import { existsSync } from 'node:fs';
import { join } from 'node:path';
import * as ft from '../..';
import { badFile, expect, kind, KINDS, readOptions, show } from '../checks';
import { buildModel } from '../families';
import type { FloatType, Placement, PretrainedModel } from '../model';
import { formatOf } from '../quantized/formats';
import { adoptQuantized, quantizedNames } from '../quantized/load';
import { Settings } from '../settings';
import { ADAPTER_CONFIG, loadAdapter } from './adapters';
import { parseObject, readObject } from './json';
import { COMPANION_FILES, openSource, readFiles, type Source, type SourceOptions } from './source';

export interface LoadModelOptions extends Placement, SourceOptions {}

const OPTIONS = { device: KINDS.device, dtype: KINDS.dtype, revision: KINDS.name };
export const [WEIGHTS, INDEX] = ['model.safetensors', 'model.safetensors.index.json'];

const SHARD = kind<string>(
  "the name of a .safetensors file in the index's folder",
  (value) => typeof value === 'string' && /^[^/\\]+\.safetensors$/.test(value),
);

/** Gives the folder that has them. */
async function fetchWeights(source: Source): Promise<string> {
  const folder = await source.fetch([INDEX]);
  if (existsSync(join(folder, INDEX))) {
    const index = new Settings(join(folder, INDEX), await readObject(join(folder, INDEX)));
    const shards = new Set(Object.values(index.get('weight_map', KINDS.object)));
    return source.fetch(
      [...shards].map((shard) => expect(index.file, 'each shard', shard, SHARD, 'BAD_FILE')),
    );
  }
  if (existsSync(join(await source.fetch([WEIGHTS]), WEIGHTS))) return folder;
  throw badFile(
    `${source.name} has neither ${WEIGHTS} nor ${INDEX}. Weights in other formats are not read`,
  );
}

/** The dtype that most of the stored numbers have. */
function mainDtype(stored: ft.nn.StateDict): FloatType {
  const count = (dtype: string): number =>
    Object.values(stored).reduce(
      (sum, tensor) => sum + (tensor.dtype === dtype ? tensor.numel() : 0),
      0,
    );
  return (['float32', 'bfloat16', 'float16'] as const).reduce((a, b) =>
    count(b) > count(a) ? b : a,
  );
}

function expectFits(name: string, model: PretrainedModel, state: ft.nn.StateDict): void {
  const wanted = model.stateDict();
  const missing = Object.keys(wanted).filter((key) => !(key in state));
  const spare = Object.keys(state).filter((key) => !(key in wanted));
  const reshaped = Object.keys(wanted).find(
    (key) => key in state && state[key].shape.join() !== wanted[key].shape.join(),
  );
  const faults = [
    missing.length > 0 && `they lack ${show(missing)}`,
    spare.length > 0 && `the model has no place for ${show(spare)}`,
    reshaped &&
      `${reshaped} must be ${show(wanted[reshaped].shape)}, but is ${show(state[reshaped].shape)}`,
  ].filter(Boolean);
  if (faults.length > 0)
    throw badFile(`the weights of ${name} do not fit its config.json: ${faults.join('; ')}`);
}

/** The weights go straight from the file to the device, with no random ones made first. */
async function loadWhole(
  source: Source,
  { device = 'cpu', dtype, revision }: LoadModelOptions,
): Promise<PretrainedModel> {
  const path = join(await source.fetch(['config.json']), 'config.json');
  const settings = new Settings(path, await readObject(path));
  const format = formatOf(settings);
  const model = buildModel(format ? settings.with({ quantization_config: undefined }) : settings, {
    device: 'meta',
  });
  const folder = await fetchWeights(source);
  const files = await readFiles(source, COMPANION_FILES);
  await ft.scope(async () => {
    const isUsed = (name: string): boolean => model.nameOf(name) !== undefined;
    const headers = await ft.load(folder, { device: 'meta', filter: isUsed, keepFloat8: !!format });
    const storedDtype = mainDtype(headers);
    const narrow = dtype ?? (device === 'cpu' ? 'float32' : storedDtype);
    const quantized = format ? [...quantizedNames(headers)] : [];
    // Buffers and scales are small, and choices of experts turn on their low bits.
    const wide = new Set([...model.namedBuffers().map(([name]) => name), ...quantized]);
    const stored = {
      ...(await ft.load(folder, {
        device,
        dtype: narrow,
        filter: (name) => isUsed(name) && !wide.has(name),
      })),
      ...(wide.size > 0 &&
        (await ft.load(folder, {
          device,
          dtype: 'float32',
          keepFloat8: !!format,
          filter: (name) => wide.has(name),
        }))),
    };
    const nameOf = (name: string): string => model.nameOf(name) as string;
    const renamed = Object.fromEntries(
      Object.entries(stored).map(([name, tensor]) => [nameOf(name), tensor]),
    );
    if (format) adoptQuantized(source.name, model, format, renamed, quantized.map(nameOf), narrow);
    const state = model.fromStored(renamed);
    expectFits(source.name, model, state);
    model.loadStateDict(state, { assign: true });
    model.origin = { name: source.name, dtype: storedDtype, files };
    model.storedAt = { name: source.name, revision };
  });
  return model;
}

/** An adapter's folder names the model that it changes, and may have a tokenizer of its own. */
async function loadAdapted(
  source: Source,
  path: string,
  { revision, ...at }: LoadModelOptions,
): Promise<PretrainedModel> {
  const settings = new Settings(path, await readObject(path));
  const name = settings.optional('base_model_name_or_path', KINDS.name);
  if (name === undefined)
    throw badFile(`${path} names no base model. Load that model, and then call loadAdapter`);
  const base = { ...at, revision: settings.optional('revision', KINDS.name) };
  const model = await loadWhole(await openSource('loadModel', name, base.revision), base);
  await loadAdapter(model, source.name, { revision });
  const { origin } = model;
  if (origin)
    model.origin = {
      ...origin,
      name: source.name,
      files: new Map([...origin.files, ...(await readFiles(source, COMPANION_FILES))]),
    };
  return model;
}

/**
 * Loads a model in eval mode from a folder or, if no such folder exists, from the Hugging Face Hub.
 * For an adapter it loads the base model too. By default `dtype` is float32 on the CPU, and that of
 * the files on a GPU.
 *
 * - `model_type` may be `gpt2`, `llama`, `mistral`, `qwen2`, `qwen3`, `gemma2`, `gemma3_text`,
 *   `phi3`, `mixtral`, `qwen3_moe`, `gpt_oss`, `deepseek_v3`, `bert`, `roberta`, `modernbert` or
 *   `t5`. The rotary scalings are `linear`, `llama3`, `yarn` and `longrope`. Anything else that
 *   would change the result is a `NOT_SUPPORTED` error.
 * - `quantization_config` may name 4-bit `gptq` or `awq` (its `gemm` version), or float8 as `fp8`,
 *   `fbgemm_fp8` or `compressed-tensors`. Only the weights are quantised, even where the files ask
 *   for float8 activations too. A mixture's experts are converted to `dtype` as they load.
 * - Weights must be safetensors, whole or in shards, and an index may name only files beside it.
 * - An encoder's pretraining heads are left out. A classifier's labels are in `config.id2label`.
 * - If the config ties the output layer to the embeddings but the files hold two that differ, both
 *   are kept.
 *
 * Downloads follow `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_HUB_OFFLINE` and
 * `HF_HUB_DISABLE_PROGRESS_BARS`. The token is `HF_TOKEN`, or the contents of `HF_TOKEN_PATH`,
 * which is by default the file that `hf auth login` writes.
 */
export async function loadModel(
  source: string,
  options?: LoadModelOptions,
): Promise<PretrainedModel> {
  const read = readOptions('loadModel', options, OPTIONS);
  const opened = await openSource('loadModel', source, read.revision);
  const folder = await opened.fetch(['config.json', ADAPTER_CONFIG]);
  const isAdapter =
    existsSync(join(folder, ADAPTER_CONFIG)) && !existsSync(join(folder, 'config.json'));
  const model = await (isAdapter
    ? loadAdapted(opened, join(folder, ADAPTER_CONFIG), read)
    : loadWhole(opened, read));
  const generation = model.origin?.files.get('generation_config.json');
  if (generation)
    model.generationConfig = { ...parseObject(join(folder, 'generation_config.json'), generation) };
  return model.eval();
}
