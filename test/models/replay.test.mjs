// The engine replays a decoding step's kernels only while the model's code would queue the same ones.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { addLora, Engine, loadModel, quantize } from 'flashtrace/models';
import { onEachDevice } from '../support/devices.mjs';
import { fixture } from '../support/models.mjs';

const OPTIONS = { maxNewTokens: 12, temperature: 0, stopTokens: [] };

onEachDevice("an engine's decoding steps", (device) => {
  const load = () => loadModel(fixture('llama-2'), { device, dtype: 'float32' });

  /** The log-probabilities of an answer, with `change` made after its fifth token. */
  async function answer(model, change) {
    ft.manualSeed(1);
    const [engine, seen] = [new Engine(model, { overlapSteps: false }), []];
    for await (const { logprobs } of engine.stream([9, 20, 31], OPTIONS))
      if (seen.push(...logprobs) === 5) change?.(model);
    engine.dispose();
    return seen;
  }

  /** With code of the user's in it, a model's `run` is called at every step. */
  function neverReplayed(model) {
    const { run } = model;
    return Object.assign(model, { run: (...args) => run.apply(model, args) });
  }

  it('run the code of an unchanged model only for the first of them', async () => {
    for (const prepare of [(model) => model, addLora, (m) => quantize(m, { weights: 'int4' })]) {
      const model = await load();
      prepare(model);
      let passes = 0;
      const { layers } = model.model;
      // The getter counts passes, and is no field.
      const get = () => ((passes += 1), Array.prototype.reduce);
      Object.defineProperty(layers, 'reduce', { get });
      assert.equal((await answer(model)).length, 12);
      assert.equal(passes, 2);
    }
  });

  const held = [];
  const CHANGES = {
    'a weight that is written': ({ model }) => ft.noGrad(() => model.norm.weight.mul_(2)),
    'a weight that is replaced': ({ model: { norm } }) =>
      (norm.weight = new ft.nn.Parameter(norm.weight.detach().mul(2))),
    'a setting of a layer': ({ model }) => (model.norm.eps = 1),
    'layers in another order': ({ model }) => model.layers.reverse(),
    'a layer that is added': ({ model }) =>
      (model.layers[0].self_attn.q_norm = new ft.nn.RMSNorm(model.layers[0].self_attn.headDim, {
        device,
      })),
    'weights that have moved, while their old memory is held': (model) => {
      held.push(...model.parameters().map((parameter) => parameter.detach()));
      model.to('bfloat16').to('float32');
      ft.noGrad(() => model.model.norm.weight.mul_(2));
    },
    'weights that are quantised': (model) => quantize(model, { weights: 'int4' }),
  };
  for (const [name, change] of Object.entries(CHANGES)) {
    it(`see ${name} in the middle of an answer`, async () => {
      const changed = await answer(await load(), change);
      assert.deepEqual(changed, await answer(neverReplayed(await load()), change));
      assert.notDeepEqual(changed, await answer(await load()));
    });
  }

  const CLASSES = {
    'a layer of ft.nn': () => [ft.nn.RMSNorm.prototype, 'forward', 5],
    "a family's layer": ({ model }) => [Object.getPrototypeOf(model.layers[0].mlp), 'forward', 2],
    'the model': (model) => [Object.getPrototypeOf(model), 'run', 1],
  };
  for (const [name, find] of Object.entries(CLASSES)) {
    it(`call a method that was replaced on the class of ${name} before loading`, async () => {
      const [prototype, key, callsInPass] = find(await load());
      const original = prototype[key];
      let calls = 0;
      prototype[key] = function (...args) {
        calls += 1;
        return original.apply(this, args);
      };
      try {
        await answer(await load());
      } finally {
        prototype[key] = original;
      }
      assert.equal(calls, 12 * callsInPass);
    });
  }

  it("call a user's layer at every step, since it may read any variable", async () => {
    const model = await load();
    const { norm } = model.model;
    let calls = 0;
    model.model.norm = { forward: (x) => ((calls += 1), norm.forward(x)) };
    await answer(model);
    assert.equal(calls, 12);
  });
});

it("nn.isBuiltIn tells a layer of the package from one whose forward is a program's", () => {
  class Doubled extends ft.nn.Linear {
    forward(x) {
      return super.forward(x).mul(2);
    }
  }
  const replaced = Object.assign(new ft.nn.ReLU(), { forward: (x) => x });
  const layers = [new ft.nn.Linear(2, 2), new Doubled(2, 2), replaced];
  assert.deepEqual(layers.map(ft.nn.isBuiltIn), [true, false, false]);
  assert.throws(() => ft.nn.isBuiltIn({}), /layer must be an object with a forward method/);
});
