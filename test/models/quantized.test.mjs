import assert from 'node:assert/strict';
import { cpSync, existsSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import {
  addLora,
  Engine,
  finetune,
  loadAdapter,
  loadModel,
  loadTokenizer,
  quantize,
  saveModel,
} from 'flashtrace/models';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails, failure } from '../support/errors.mjs';
import { scratchFolder } from '../support/folder.mjs';
import {
  assertNear,
  copyModel,
  editJson,
  expectedOf,
  fixture,
  MODEL_NAMES,
  readJson,
} from '../support/models.mjs';
import { ROOT, runNode } from '../support/process.mjs';

const stored = (...names) => fixture('..', 'quantized', ...names);
const forward = (model, ids) => {
  const options = model.config.model_type === 't5' ? { decoderIds: ids } : {};
  return ft.noGrad(() => model.forward(ids, options));
};

onEachDevice('a quantised model', (device) => {
  const load = (folder) => loadModel(folder, { device, dtype: 'float32' });

  for (const format of readdirSync(stored())) {
    it(`loads from ${format}, and gives that format's logits`, async () => {
      const model = await load(stored(format));
      const { ids, output } = await ft.load(stored(format, 'expected.safetensors'), { device });
      assertNear(forward(model, ids), output);
      assertNear(forward(model.to('float16'), ids), output, 0.02);
      assert.ok(!model.namedParameters().some(([name]) => name.endsWith('proj.weight')));
    });
  }

  MODEL_NAMES.forEach((name, i) => {
    const weights = i % 2 ? 'int4' : 'float8_e4m3';
    it(`of the family ${name}, in ${weights}, equals the model with those rounded weights`, async () => {
      const [model, rounded] = [
        quantize(await load(fixture(name)), { weights }),
        await load(fixture(name)),
      ];
      const [parts, plain] = [model.stateDict(), rounded.stateDict()];
      const paths = Object.keys(parts).flatMap((key) => /^(.*)\.codes$/.exec(key)?.[1] ?? []);
      assert.ok(paths.length >= 4);
      for (const path of paths) {
        const [codes, scales, zeros] = ['codes', 'scales', 'zeros'].map(
          (part) => parts[`${path}.${part}`],
        );
        const weight =
          name === 'gpt2' ? plain[`${path}.weight`].transpose(0, 1) : plain[`${path}.weight`];
        const matrix = ft
          .dequantize({ codes, scales, zeros, groupSize: 128 })
          .narrow(1, 0, weight.shape[1]);
        assert.ok(matrix.sub(weight).abs().max().item() <= weight.abs().max().item() / 15, path);
        weight.copy_(matrix);
      }
      const { ids } = await expectedOf(name, device);
      assertNear(forward(model, ids), forward(rounded, ids));
    });
  });

  it('is what an engine that was made before runs, and frees the old weights', async () => {
    const [model, prompt] = [
      await load(fixture('llama-3')),
      Array.from({ length: 40 }, (_, i) => i),
    ];
    const [engine, options] = [new Engine(model), { maxNewTokens: 4, temperature: 0 }];
    const before = await engine.generate(prompt, options);
    const { weight } = model.model.layers[0].mlp.up_proj;
    quantize(model, { weights: 'int4' });
    const [after, fresh] = [
      await engine.generate(prompt, options),
      await new Engine(model).generate(prompt, options),
    ];
    assertNear(after.logprobs, fresh.logprobs);
    assert.notDeepEqual(after.logprobs, before.logprobs);
    assertFails(() => weight.sum(), 'DISPOSED');
  });
});

describe('a quantised model', () => {
  const at = scratchFolder();

  it("loads a mixture's float8 experts, which are converted", async () => {
    const folder = copyModel('qwen3-moe', at('mixture'));
    const [weights, plain] = [await ft.load(folder), {}];
    for (const [name, weight] of Object.entries(weights)) {
      plain[name] = weight;
      if (!name.endsWith('_proj.weight')) continue;
      const rounded = ft.quantizeWeight(weight, { weights: 'float8_e4m3' });
      [weights[name], weights[`${name}_scale`], plain[name]] = [
        rounded.codes,
        rounded.scales,
        ft.dequantize(rounded),
      ];
    }
    const { ids } = await expectedOf('qwen3-moe');
    await ft.save(join(folder, 'model.safetensors'), plain);
    const expected = forward(await loadModel(folder), ids);
    await ft.save(join(folder, 'model.safetensors'), weights);
    editJson(join(folder, 'config.json'), { quantization_config: { quant_method: 'fbgemm_fp8' } });
    assertNear(forward(await loadModel(folder), ids), expected);
  });

  it('is refused where its settings are not implemented, or do not fit its weights', async () => {
    for (const [format, changes, code, pattern] of [
      ['gptq', { bits: 8 }, 'NOT_SUPPORTED', /quantization_config: bits must be 4/],
      ['gptq', { checkpoint_format: 'marlin' }, 'NOT_SUPPORTED', /marlin/],
      ['awq', { version: 'gemv' }, 'NOT_SUPPORTED', /version.*gemv/],
      ['awq', { group_size: 32 }, 'BAD_FILE', /proj\.scales must be float32/],
      ['awq', { quant_method: 'gptq' }, 'BAD_FILE', /qweight must be/],
      ['fp8', { weight_block_size: [16, 16] }, 'BAD_FILE', /weight_scale_inv must be/],
      ['compressed-tensors', { format: 'pack-quantized' }, 'NOT_SUPPORTED', /pack-quantized/],
    ]) {
      cpSync(stored(format), at(format), { recursive: true });
      const { quantization_config: given } = readJson(at(format), 'config.json');
      editJson(join(at(format), 'config.json'), { quantization_config: { ...given, ...changes } });
      await assert.rejects(loadModel(at(format)), failure(code, pattern));
    }
  });

  it('cannot be trained, saved or quantised again', async () => {
    const model = quantize(await loadModel(fixture('llama-3')), { weights: 'int4' });
    const tokenizer = await loadTokenizer(fixture('tokenizer'));
    for (const call of [
      () => addLora(model),
      () => loadAdapter(model, fixture('lora')),
      () => finetune(model, { tokenizer, data: [{ text: 'the fox' }] }),
      () => saveModel(at('saved'), model),
      () => quantize(model, { weights: 'int4' }),
    ])
      await assert.rejects(async () => call(), failure('NOT_SUPPORTED', /is quantised/));
    assert.ok(!existsSync(at('saved')));
  });

  it('is made by the flag --quantize', () => {
    const args = [
      join(ROOT, 'dist/cli/main.js'),
      'generate',
      copyModel('llama-3', at('model')),
      'fox',
    ];
    const run = (...flags) => runNode([...args, '--max-new-tokens', '30', ...flags]);
    const [plain, rounded, wrong] = [run(), run('--quantize', 'int4'), run('--quantize', 'int5')];
    assert.deepEqual([rounded.status, wrong.status], [0, 2]);
    assert.notEqual(rounded.stdout, plain.stdout);
    assert.match(wrong.stderr, /--quantize .*int4/);
  });
});
