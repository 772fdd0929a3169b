import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import { LLAMA, llamaStep } from '../../bench/models.mjs';
import { loadModel } from '../../examples/pretrained/folder.mjs';
import { generate } from '../../examples/pretrained/generation.mjs';
import { Llama } from '../../examples/pretrained/llama.mjs';
import { addLora, mergeLora } from '../../examples/pretrained/lora.mjs';
import { PagedCache } from '../../examples/pretrained/paged-cache.mjs';
import { fineTune } from '../../examples/pretrained/training.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { fixture, fixturePath } from '../support/fixtures.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { relativeError } from '../support/numbers.mjs';
import { runNode } from '../support/process.mjs';

const NAMES = ['gpt2', 'llama-2', 'llama-3.2'];
const folderOf = (name) => fixturePath(`models/${name}`);
const expectedOf = (name, device) =>
  ft.load(join(folderOf(name), 'expected.safetensors'), { device });

/** Both sides work in float32. Leaving out the rope scaling gives a thousand times as much. */
function assertNear(actual, expected) {
  assert.deepEqual(actual.shape, expected.shape);
  const error = relativeError(actual, expected);
  assert.ok(error < 1e-5, `the relative error is ${error}`);
}

async function lossesOf(model, device, options) {
  ft.manualSeed(1);
  const text = ft.arange(200, { device }).remainder(9);
  const config = { steps: 80, batch: 2, length: 16, accumulate: 2, lr: 0.02, dtype: 'bfloat16' };
  const losses = [];
  for await (const loss of fineTune(model, text, { ...config, ...options })) losses.push(loss);
  return losses;
}

for (const name of NAMES) {
  onEachDevice(`a ${name} that transformers saved`, (device) => {
    let model, expected;
    beforeEach(async () => {
      ({ model } = await loadModel(folderOf(name), { device }));
      expected = await expectedOf(name, device);
    });

    it('gives its logits and gradients', () => {
      const { ids } = expected;
      const logits = model.forward(ids);
      assertNear(logits, expected.logits);
      ft.crossEntropy(logits.narrow(1, 0, 23), ids.narrow(1, 1, 23)).backward();
      assertNear(model.parameters()[0].grad, expected.embeddingGrad);
    });

    it('gives its logits through a cache whose pages interleave', () => {
      const cache = new PagedCache(model.sizes, [24, 24], { pageSize: 5, device });
      let held = 0;
      for (const count of [7, 1, 1, 1, 1, 12, 1]) {
        for (const sequence of [1, 0]) cache.reserve(sequence, held + count);
        const logits = cache.advance(model, expected.ids.narrow(1, held, count));
        assertNear(logits, expected.logits.select(1, (held += count) - 1));
      }
    });

    it('generates its greedy tokens, beside a prompt of another length', async () => {
      const { prompt, ids } = fixture(`models/${name}/greedy`);
      const options = { temperature: 0, stops: [0], pageSize: 4 };
      const [other, output] = await generate(model, [[5, 6], prompt], 12, options);
      assert.deepEqual([...prompt, ...output], ids);
      assert.deepEqual([other], await generate(model, [[5, 6]], 12, options));
    });

    it('is fine-tuned in full', async () => {
      const losses = await lossesOf(model, device);
      assert.ok(losses.at(-1) < losses[0] / 4, `the losses were ${losses}`);
    });
  });
}

onEachDevice('the pretrained examples', (device) => {
  const at = scratchFolder();

  /** A fixture under another config, and with other names for its tensors. */
  async function variantOf(name, changes, rename = (state) => state) {
    const config = { ...fixture(`models/${name}/config`), ...changes };
    writeFileSync(at('config.json'), `\uFEFF${JSON.stringify(config)}`);
    await ft.save(at('model.safetensors'), rename(await ft.load(folderOf(name))));
    const { ids, logits } = await expectedOf(name, device);
    return [(await loadModel(at(), { device })).model.forward(ids), logits];
  }

  it("read the layout of GPT-2's original files", async () => {
    const original = (state) => ({
      ...Object.fromEntries(
        Object.entries(state).map(([key, t]) => [key.replace('transformer.', ''), t]),
      ),
      'h.0.attn.bias': ft.ones([1, 1, 64, 64]),
    });
    assertNear(...(await variantOf('gpt2', { tie_word_embeddings: undefined }, original)));
  });

  it('read the rope settings as transformers 4 wrote them, and refuse unknown ones', async () => {
    const { rope_theta, ...rope_scaling } = fixture('models/llama-3.2/config').rope_parameters;
    const older = { rope_parameters: undefined, rope_theta };
    assertNear(...(await variantOf('llama-3.2', { ...older, rope_scaling })));
    assert.ok(
      relativeError(...(await variantOf('llama-3.2', { ...older, rope_scaling: null }))) > 1e-2,
    );
    await assert.rejects(
      variantOf('llama-3.2', { ...older, rope_scaling: { type: 'yarn' } }),
      /rope_type.*but got yarn/,
    );
  });

  it('learn with LoRA, change no frozen weight, and merge to the same logits', async () => {
    const { model } = await loadModel(folderOf('llama-3.2'), { device });
    const { ids, logits } = await expectedOf('llama-3.2', device);
    const [names, frozen] = [Object.keys(model.stateDict()), model.parameters()];
    const before = frozen.map((weight) => weight.toArray());
    addLora(model, 4);
    assertNear(model.forward(ids), logits);
    const losses = await lossesOf(model, device);
    assert.ok(losses.at(-1) < losses[0] / 2, `the losses were ${losses}`);
    assert.deepEqual(
      frozen.map((weight) => weight.toArray()),
      before,
    );
    const adapted = model.forward(ids);
    mergeLora(model);
    assertNear(model.forward(ids), adapted);
    assert.deepEqual(Object.keys(model.stateDict()), names);
  });

  it('accumulate over compiled calls the gradient of one larger batch', async () => {
    const { model } = await loadModel(folderOf('llama-3.2'), { device });
    const { ids, embeddingGrad } = await expectedOf('llama-3.2', device);
    const add = ft.compile((row) =>
      ft
        .crossEntropy(model.forward(row).narrow(1, 0, 23), row.narrow(1, 1, 23))
        .div(2)
        .backward(),
    );
    for (const row of ids.split(1)) add(row);
    assertNear(model.parameters()[0].grad, embeddingGrad);
  });

  for (const rank of [0, 2]) {
    it(`train as the benchmark does, ${rank ? 'with LoRA' : 'in full'}`, () => {
      ft.manualSeed(1);
      const tiny = {
        vocab_size: 99,
        hidden_size: 32,
        intermediate_size: 48,
        num_hidden_layers: 2,
        length: 16,
      };
      const [step, args] = llamaStep(device, { ...LLAMA, ...tiny, rank });
      const run = ft.compile(step, { fullgraph: true });
      const losses = Array.from({ length: 10 }, () => run(...args).item());
      assert.ok(losses.at(-1) < losses[0], `the losses were ${losses}`);
    });
  }
});

describe("the benchmark's Llama", () => {
  it("has Llama-3.2-1B's count of parameters", () => {
    const parameters = new Llama(LLAMA, { device: 'meta' }).parameters();
    assert.equal(
      parameters.reduce((sum, parameter) => sum + parameter.numel(), 0),
      1_235_814_400,
    );
  });
});

onEachDevice('examples/generate.mjs and fine-tune.mjs', (device) => {
  const at = scratchFolder();
  before(function () {
    return import('@huggingface/tokenizers').catch(() => this.skip());
  });

  const run = (name, ...args) => runNode([join('examples', name), ...args, '--device', device]);
  function printed(...args) {
    const { status, stdout, stderr } = run(...args);
    assert.equal(status, 0, stderr);
    return stdout;
  }
  const greedy = (folder, prompt) =>
    printed('generate.mjs', folder, prompt, ...'--tokens 12 --top-k 1 --dtype float32'.split(' '));

  function tuned(name, flags) {
    writeFileSync(at('text'), 'the quick brown fox jumps over the lazy dog\n'.repeat(20));
    printed(
      'fine-tune.mjs',
      folderOf(name),
      at('text'),
      at('out'),
      ...`--length 32 --lr 0.02 ${flags}`.split(' '),
    );
    return at('out');
  }

  it('print the text that transformers generates', () => {
    assert.equal(
      greedy(folderOf('llama-3.2'), 'the lazy fox'),
      `${fixture('models/llama-3.2/greedy').text}\n`,
    );
  });

  for (const [name, flags] of [
    ['gpt2', '--steps 150'],
    ['llama-2', '--lora 8 --dtype bfloat16'],
  ]) {
    it(`teach a ${name} a sentence, with ${flags}`, () => {
      assert.match(greedy(tuned(name, flags), 'the quick'), /^the quick brown fox/);
    });
  }

  it('write a folder that transformers loads', async function () {
    const python = process.env.FLASHTRACE_PYTHON;
    if (!python) this.skip();
    const folder = tuned('llama-3.2', '--steps 3 --lora 2 --dtype float32');
    const theirs = execFileSync(python, [fixturePath('make-models.py'), folder, '[[3, 1, 4]]'], {
      stdio: 'pipe',
    });
    const ours = (await loadModel(folder)).model.forward(
      ft.tensor([[3, 1, 4]], { dtype: 'int32' }),
    );
    assertNear(ours.flatten(), ft.tensor(JSON.parse(theirs)));
  });

  it('name what is wrong, and overwrite nothing', () => {
    writeFileSync(at('text'), 'the fox');
    for (const [args, pattern] of [
      [['generate.mjs', folderOf('gpt2')], /FOLDER PROMPT/],
      [['generate.mjs', folderOf('gpt2'), 'the', '--tokens', '64'], /the model's 64/],
      [['fine-tune.mjs', folderOf('gpt2'), at('text'), at()], /new or empty folder/],
      [['fine-tune.mjs', folderOf('gpt2'), at('text'), at('out')], /has \d tokens/],
    ]) {
      const { status, stderr } = run(...args);
      assert.equal(status, 1);
      assert.match(stderr, pattern);
    }
    assert.equal(readFileSync(at('text'), 'utf8'), 'the fox');
  });
});
