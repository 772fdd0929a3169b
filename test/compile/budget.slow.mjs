import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { gptStep } from '../../bench/models.mjs';
import { addonOf } from '../support/addon.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { argumentsFor, fusableProgram } from '../support/fusable-programs.mjs';
import { assertSame } from '../support/numbers.mjs';

const DEEP_GPT = { vocabulary: 32, batch: 4, length: 64, layers: 8, heads: 2, width: 32 };

/** The least budget that the error names for the first call of what `make` gives. */
function leastBudgetOf(make) {
  const [fn, args] = make();
  try {
    ft.compile(fn, { memoryBudget: 0 })(...args);
    return 0;
  } catch (error) {
    assert.equal(error.code, 'OUT_OF_MEMORY', error.stack);
    return Number(/memoryBudget must be at least (\d+)/.exec(error.message)[1]);
  }
}

function resultsOf(make, options, calls = 1) {
  const [fn, args] = make();
  const run = ft.compile(fn, options);
  return Array.from({ length: calls }, () => run(...args)).flat();
}

function assertSameWithin(make, memoryBudget, calls) {
  const actual = resultsOf(make, { memoryBudget }, calls);
  resultsOf(make, {}, calls).forEach((expected, i) => assertSame(actual[i], expected));
}

function kernelsOf(make, memoryBudget) {
  const [fn, args] = make();
  return ft
    .explain(ft.compile(fn, { memoryBudget }))(...args)
    .kernelsPerGraph.flat();
}

onEachDevice('memoryBudget', (device) => {
  const gpt = () => (ft.manualSeed(0), gptStep(device, DEEP_GPT));

  /** A deep network's gradients. `layer` takes the activation, a weight and the layer's number. */
  const network =
    (layer, width = 8, depth = 12) =>
    () => {
      ft.manualSeed(0);
      const weights = Array.from({ length: depth }, () =>
        ft.randn([width, width], { device, requiresGrad: true }),
      );
      const step = (x) => ft.grad(weights.reduce(layer, x).square().mean(), weights);
      return [step, [ft.randn([512, width], { device })]];
    };

  /** The size of the block that holds a call's temporaries, which is the largest that it allocates. */
  function peakOf(make, memoryBudget) {
    const [fn, args] = make();
    const addon = addonOf(device);
    const { allocate } = addon;
    const sizes = [];
    addon.allocate = (ordinal, owner, bytes) => (
      sizes.push(bytes),
      allocate(ordinal, owner, bytes)
    );
    try {
      ft.compile(fn, { memoryBudget })(...args);
    } finally {
      addon.allocate = allocate;
    }
    return Math.max(...sizes);
  }

  it('keeps the temporaries within it', () => {
    // A GPU recomputes the activations even with no budget, so only a deep network can halve the rest.
    const make = network((x, weight) => ft.gelu(x.matmul(weight)).tanh(), 8, 24);
    const [whole, least] = [peakOf(make), leastBudgetOf(make)];
    assert.ok(least < whole / 2, `${least} of ${whole}`);
    for (const budget of [least, Math.floor((least + whole) / 2), whole]) {
      const held = peakOf(make, budget);
      assert.ok(held <= budget && held > 0.7 * budget, `${held} for a budget of ${budget}`);
    }
  });

  it("changes no bit of a GPT's training", () => {
    ft.setDeterministic(device !== 'cpu'); // Attention's gradients vary from run to run on a GPU.
    try {
      const least = leastBudgetOf(gpt);
      for (const budget of [least, 2 * least]) assertSameWithin(gpt, budget, 3);
    } finally {
      ft.setDeterministic(false);
    }
  });

  it('runs nothing twice where all fits, and products only after cheaper kernels', () => {
    const make = network((x, weight) => ft.layerNorm(x.matmul(weight)), 32);
    const products = (budget) => kernelsOf(make, budget).filter((name) => name === 'matmul').length;
    const whole = peakOf(make);
    assert.deepEqual(kernelsOf(make, whole), kernelsOf(make));
    const tighter = Math.floor(0.8 * whole);
    assert.ok(kernelsOf(make, tighter).length > kernelsOf(make).length);
    assert.equal(products(tighter), products());
    assert.ok(products(leastBudgetOf(make)) > products());
  });

  it('changes no bit where tensors are changed in place, drawn, or chosen by their values', () => {
    const layers = [
      (x, weight) => ft.dropout(x.matmul(weight).tanh(), { p: 0.2 }),
      (x, weight) =>
        x
          .matmul(weight)
          .mul(ft.randn([512, 8], { device }))
          .tanh(),
      (x, weight) => x.matmul(weight).add_(1).tanh(),
      (x, weight) => x.sub(ft.layerNorm(x.matmul(weight)).max(-1, { keepdim: true })).tanh(),
      (x, weight) => x.matmul(weight).to('cpu').to(device).sort(-1).values.tanh(),
    ];
    // What a shift was computed from has changed by the time of the backward pass.
    const shifting = () => {
      const shift = ft.ones([8], { device });
      return network((x, weight) => {
        const shifted = x.matmul(weight).add(shift).sin();
        shift.add_(1);
        return shifted;
      })();
    };
    for (const make of [...layers.map((layer) => network(layer)), shifting])
      assertSameWithin(make, leastBudgetOf(make), 2);
  });

  it('changes no bit in random programs', () => {
    for (let seed = 1; seed <= 12; seed++) {
      const make = () => {
        ft.manualSeed(seed);
        return [fusableProgram(seed, true), [argumentsFor(seed, true, [2, 16, 24], device)]];
      };
      assertSameWithin(make, leastBudgetOf(make));
    }
  });

  it('is refused before any kernel runs if it is too small, with what holds the memory', () => {
    const [step, [x]] = network((x, weight) => x.matmul(weight).tanh())();
    const calls = ft.zeros([], { device });
    assert.throws(
      () => ft.compile((x) => (calls.add_(1), step(x)), { memoryBudget: 100 })(x),
      /memoryBudget must be at least \d+ \([\d.]+ KiB\) for this graph, but got 100.* KiB from tanh/,
    );
    assert.equal(calls.item(), 0);
    assert.throws(
      () => ft.compile(step, { memoryBudget: 0.5 }),
      /memoryBudget must be a whole number/,
    );
  });

  it('is suggested where a graph does not fit the device', () => {
    // Each activation takes a 32nd of the device's memory, and none is ever allocated.
    const rows = Math.floor(ft.deviceInfo(device).memoryBytes / 32 / 4 / 1024);
    const weight = ft.ones([1024], { device, requiresGrad: true });
    const step = (depth) => {
      let x = weight.expand([rows, 1024]);
      // A scan does not fuse, so no kernel computes its results again unasked.
      for (let i = 0; i < depth; i++) x = x.sin().cumsum(1);
      return ft.grad(x.sum(), [weight]);
    };
    assert.throws(() => ft.compile(step)(36), {
      code: 'OUT_OF_MEMORY',
      message: /[MG]iB from .*cumsum.*A memoryBudget from \d+ to about \d+ would fit/,
    });
  });
});
