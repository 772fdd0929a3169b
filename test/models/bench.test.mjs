import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { createModel } from 'flashtrace/models';
import { LLAMA, llamaStep } from '../../bench/models.mjs';
import { onEachDevice } from '../support/devices.mjs';

const TINY = {
  vocab_size: 99,
  hidden_size: 32,
  intermediate_size: 48,
  num_hidden_layers: 2,
  length: 16,
};

onEachDevice("the benchmark's Llama", (device) => {
  for (const rank of [0, 2]) {
    it(`trains as one graph, ${rank ? 'with LoRA' : 'in full'}`, () => {
      ft.manualSeed(1);
      const [step, args] = llamaStep(device, { ...LLAMA, ...TINY, rank });
      const run = ft.compile(step, { fullgraph: true });
      const losses = Array.from({ length: 10 }, () => run(...args).item());
      assert.ok(losses.at(-1) < losses[0], `the losses were ${losses}`);
    });
  }

  it("has Llama-3.2-1B's count of parameters", () => {
    const parameters = createModel(LLAMA, { device: 'meta' }).parameters();
    assert.equal(
      parameters.reduce((sum, parameter) => sum + parameter.numel(), 0),
      1_235_814_400,
    );
  });
});
