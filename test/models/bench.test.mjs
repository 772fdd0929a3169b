import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { createModel } from 'flashtrace/models';
import { DIT, ditStep, VIT, Vit, vitStep } from '../../bench/image-models.mjs';
import { LLAMA, llamaStep } from '../../bench/models.mjs';
import { CASES } from '../../bench/step-cases.mjs';
import { medianTimes } from '../../bench/timing.mjs';
import { onEachDevice } from '../support/devices.mjs';

const TINY = {
  vocab_size: 99,
  hidden_size: 32,
  intermediate_size: 48,
  num_hidden_layers: 2,
  length: 16,
};

const TINY_IMAGES = { batch: 3, classes: 7, layers: 2, heads: 2, width: 32 };

const countOf = (model) => model.parameters().reduce((sum, each) => sum + each.numel(), 0);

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
    assert.equal(countOf(createModel(LLAMA, { device: 'meta' })), 1_235_814_400);
  });
});

onEachDevice("the benchmark's image models", (device) => {
  for (const [name, stepOf, sizes] of [
    ['ViT', vitStep, { ...VIT, side: 48 }],
    ['DiT', ditStep, { ...DIT, side: 6 }],
  ]) {
    it(`train the ${name} as one graph, as they do eagerly`, () => {
      const [compiled, eager] = [true, false].map((compiles) => {
        ft.manualSeed(1);
        const [step, args] = stepOf(device, { ...sizes, ...TINY_IMAGES });
        const run = compiles ? ft.compile(step, { fullgraph: true }) : step;
        return Array.from({ length: 10 }, () => run(...args).item());
      });
      assert.ok(compiled.at(-1) < compiled[0], `the losses were ${compiled}`);
      // One unit in bfloat16's last place.
      compiled.forEach((loss, i) =>
        assert.ok(Math.abs(loss / eager[i] - 1) < 2 ** -7, `${compiled} against ${eager}`),
      );
    });
  }

  it("have ViT-B/16's count of parameters, but for the class token's position", () => {
    assert.equal(countOf(new Vit(VIT, { device: 'meta' })), 86_567_656 - VIT.width);
  });
});

describe('the benchmark', () => {
  it('gives Llama a budget of half its temporaries', () => {
    const { measure, sizes } = CASES['llama-budget'];
    const deep = {
      num_hidden_layers: 6,
      num_attention_heads: 2,
      num_key_value_heads: 1,
      length: 64,
    };
    const { temporariesGib, unbounded } = measure('cpu', { ...sizes, ...TINY, ...deep });
    const share = temporariesGib / unbounded.temporariesGib;
    assert.ok(share > 0.4 && share <= 0.5, `the share was ${share}`);
  });

  it('joins its runs by the median of each side and pass', () => {
    const runs = [
      [3, 10],
      [1, 30],
      [2, 40],
    ].map(([forward, backward]) => ({ auto: { forward, backward }, cudnn: null }));
    assert.deepEqual(medianTimes(runs), { auto: { forward: 2, backward: 30 }, cudnn: null });
  });
});
