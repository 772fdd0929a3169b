import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { addLora, Engine, loadModel, mergeLora, saveModel } from 'flashtrace/models';
import { onEachDevice } from '../support/devices.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { assertNear, expectedOf, fixture, MODEL_NAMES, readJson } from '../support/models.mjs';

/** The fixed mixture of a tensor's values that make-models.py takes. */
const mixed = (x) =>
  x
    .flatten()
    .mul(
      ft.tensor(
        Float32Array.from({ length: x.numel() }, (_, i) => Math.sin(i)),
        { device: x.device },
      ),
    )
    .sum();

for (const name of MODEL_NAMES) {
  const isT5 = name.startsWith('t5');
  const isEncoder = name.includes('bert');

  onEachDevice(name, (device) => {
    const at = scratchFolder();
    const load = (dtype = 'float32') => loadModel(fixture(name), { device, dtype });
    let expected, decoderIds;
    const run = (model, options) => model.forward(expected.ids, { decoderIds, ...options });
    before(async () => {
      expected = await expectedOf(name, device);
      if (isT5)
        decoderIds = ft.tensor(
          expected.ids.toArray().map((row) => row.reverse()),
          { dtype: 'int32', device },
        );
    });

    it('has the outputs and gradients of transformers', async () => {
      const model = await load();
      const output = run(model, { recompute: MODEL_NAMES.indexOf(name) % 2 === 1 });
      assert.deepEqual(output.shape, expected.output.shape);
      assertNear(output, expected.output);
      mixed(output).backward();
      assertNear(model.inputEmbeddings.weight.grad, expected.embeddingGrad);
      const gradients = readJson(fixture(name, 'gradients.json'));
      const own = model.namedParameters().filter(([, { grad }]) => grad !== null);
      assert.deepEqual(own.map(([key]) => key).sort(), Object.keys(gradients).sort());
      for (const [key, { grad }] of own)
        assertNear(
          [mixed(grad).item(), grad.pow(2).sum().sqrt().item()],
          gradients[key],
          1e-4,
          key,
        );
    });

    it('saves the tensors that it loaded, under their names and in their dtype', async () => {
      await saveModel(at('saved'), await load());
      const [saved, stored] = [await ft.load(at('saved')), await ft.load(fixture(name))];
      assert.deepEqual(Object.keys(saved).sort(), Object.keys(stored).sort());
      for (const [key, tensor] of Object.entries(saved)) {
        assert.deepEqual(tensor.dataSync(), stored[key].dataSync(), key);
        assert.equal(tensor.dtype, key.endsWith('correction_bias') ? 'float32' : 'bfloat16', key);
      }
      assertNear(run(await loadModel(at('saved'), { device, dtype: 'float32' })), expected.output);
    });

    it('takes LoRA, and keeps its change through a saved adapter and a merge', async () => {
      ft.manualSeed(1);
      const model = addLora(await load(), { rank: 2 });
      assertNear(run(model), expected.output);
      for (const [key, parameter] of model.namedParameters()) {
        assert.equal(parameter.requiresGrad, key.includes('.lora_'), key);
        if (key.includes('lora_B')) ft.nn.init.normal_(parameter, { std: 0.1 });
      }
      const changed = run(model);
      assert.ok(changed.sub(expected.output).abs().max().item() > 0.01);
      await saveModel(at('adapter'), model);
      assertNear(run(await loadModel(at('adapter'), { device, dtype: 'float32' })), changed);
      assertNear(run(mergeLora(model)), changed);
      assert.ok(
        model.namedParameters().every(([key, p]) => p.requiresGrad && !key.includes('lora')),
      );
    });

    it('runs in bfloat16, and under autocast', async () => {
      const [narrow, wide] = [await load('bfloat16'), await load()];
      for (const output of [run(narrow), ft.autocast('bfloat16', () => run(wide))]) {
        const error = output.to('float32').sub(expected.output).abs().mean().item();
        assert.ok(error < 0.1 * expected.output.abs().mean().item(), `the mean error is ${error}`);
      }
    });

    it('does not see padding', async () => {
      const model = await load();
      const ids = expected.ids.narrow(0, 0, 1);
      const attentionMask = ft.arange(14, { device }).lt(12).unsqueeze(0);
      const options = { decoderIds: decoderIds?.narrow(0, 0, 1).narrow(1, 0, 12) };
      const padded = model.forward(ids, { attentionMask, ...options });
      const alone = model.forward(ids.narrow(1, 0, 12), options);
      assertNear(padded.narrow(1, 0, alone.shape[1]), alone);
    });

    if (isEncoder) return;

    it('has the greedy tokens of transformers through the cache, past any window', async () => {
      const engine = new Engine(await load(), { pageSize: 3, prefillTokens: 4 });
      const prompt = expected.ids.toArray()[0].slice(0, 7);
      const options = { maxNewTokens: 14, temperature: 0, stopTokens: [] };
      const [{ tokens }] = await Promise.all(
        [prompt, [5, 6]].map((ids) => engine.generate(ids, options)),
      );
      assert.deepEqual(tokens, expected.greedy.toArray());
    });
  });
}
