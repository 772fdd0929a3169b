import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { addonCalls } from '../support/addon.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { assertSame, relativeError } from '../support/numbers.mjs';
import { smallStep } from '../support/small-step.mjs';

/** Twenty steps, each with a fresh batch and a new learning rate. */
function train(device, dtype, wrap) {
  const { model, optimizer, step, batch } = smallStep(device, dtype);
  const run = wrap(step);
  const losses = Array.from({ length: 20 }, (_, i) => {
    optimizer.lr = 1e-3 * (1 - i / 40);
    return ft.scope(() => run(...batch()).detach());
  });
  return { losses: ft.stack(losses), weights: model.stateDict(), stats: run.stats };
}

const eagerly = (step) => step;
const compiled = (step) => ft.compile(step, { fullgraph: true });

onEachDevice('a compiled training step', (device) => {
  afterEach(() => ft.setDeterministic(false));

  for (const dtype of device === 'cpu' ? ['float32', 'bfloat16'] : ['bfloat16', 'float16']) {
    it(`is one graph, and keeps eager's bits over 20 steps in ${dtype}`, () => {
      ft.setDeterministic(true);
      const [expected, actual] = [train(device, dtype, eagerly), train(device, dtype, compiled)];
      assert.deepEqual(actual.stats, { calls: 20, traces: 1, compiles: 1 });
      assertSame(actual.losses, expected.losses);
      for (const [name, weight] of Object.entries(expected.weights))
        assertSame(actual.weights[name], weight, name);
      const losses = actual.losses.toArray();
      assert.ok(losses[19] < losses[0], `the loss went from ${losses[0]} to ${losses[19]}`);
    });
  }

  it('agrees with eager when sums may come in any order', () => {
    const [expected, actual] = [
      train(device, 'bfloat16', eagerly),
      train(device, 'bfloat16', compiled),
    ];
    assert.ok(relativeError(actual.losses, expected.losses) < 2 ** -8);
    // The keys' bias is left out: its true gradient is 0, so Adam follows the rounding errors.
    for (const name of ['query.weight', 'key.weight', 'value.weight', 'value.bias'])
      assert.ok(relativeError(actual.weights[name], expected.weights[name]) < 2 ** -5, name);
  });

  it('replays with one call into the addon', () => {
    const { step, batch } = smallStep(device, 'bfloat16');
    const run = compiled(step);
    run(...batch());
    for (let i = 0; i < 4; i++) {
      const [x, target] = batch();
      assert.deepEqual(
        addonCalls(device, () => run(x, target)),
        ['runProgram'],
      );
    }
  });

  it('reads the learning rate as it runs', () => {
    const { model, optimizer, step, batch } = smallStep(device, 'bfloat16');
    const run = compiled(step);
    run(...batch());
    const before = model.value.bias.detach().clone();
    optimizer.lr = 0;
    run(...batch());
    assertSame(model.value.bias, before);
    optimizer.lr = 0.1;
    run(...batch());
    assert.ok(relativeError(model.value.bias, before) > 0.1);
    assert.equal(run.stats.traces, 1);
  });
});
