import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertClose, assertSame, FLOATS, valuesOf } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

const { Adam, AdamW, SGD } = ft.optim;
const SETTINGS = { SGD: { momentum: 0.9 }, Adam: {}, AdamW: {} };

/** One weight after AdamW, with the default betas and eps, has seen these gradients. */
function adamW(weight, grads, { lr, weightDecay }) {
  let [mean, square] = [0, 0];
  grads.forEach((grad, i) => {
    mean = 0.9 * mean + 0.1 * grad;
    square = 0.999 * square + 0.001 * grad * grad;
    const step = mean / (1 - 0.9 ** (i + 1)) / (Math.sqrt(square / (1 - 0.999 ** (i + 1))) + 1e-8);
    weight -= lr * (weightDecay * weight + step);
  });
  return weight;
}

onEachDevice('optimizers', (device) => {
  // A GPU takes about 60 tensors to a launch, 4096 elements to a block, and eight at a time if it can.
  it('AdamW matches float64 over many tensors of mixed sizes, dtypes and alignments', () => {
    const sample = sampler(device);
    const sizes = [0, 1, 7, 8, 64, 4096, 4099, 8200];
    const weights = Array.from({ length: 200 }, (_, i) =>
      sample([sizes[i % (i < 24 ? 8 : 5)]], {
        dtype: FLOATS[i % 3],
        layout: i % 7 ? 'dense' : 'misaligned',
        requiresGrad: true,
      }),
    );
    const options = { lr: 0.05, weightDecay: 0.1 };
    const optimizer = new AdamW(weights, options);
    const [starts, histories] = [weights.map(valuesOf), weights.map(() => [])];
    for (let step = 0; step < 3; step++) {
      optimizer.zeroGrad();
      weights.forEach((weight, i) => {
        if (i % 11 === step) return; // Without a gradient it sits the step out.
        weight.grad = sample(weight.shape, {
          dtype: weight.dtype,
          layout: i % 4 ? 'dense' : 'gapped',
        });
        histories[i].push(valuesOf(weight.grad));
      });
      optimizer.step();
    }
    weights.forEach((weight, i) => {
      const expected = starts[i].map((start, j) =>
        adamW(
          start,
          histories[i].map((grads) => grads[j]),
          options,
        ),
      );
      assertClose(weight, expected, { scale: 1, label: `weight ${i}` });
    });
  });

  for (const [name, settings] of Object.entries(SETTINGS)) {
    const Optimizer = ft.optim[name];

    it(`${name} keeps small updates of 16-bit weights in float32 masters`, () => {
      const after = (dtype, masterWeights) => {
        const weight = ft.ones([9], { dtype, device, requiresGrad: true });
        const optimizer = new Optimizer([weight], { ...settings, lr: 1e-4, masterWeights });
        weight.grad = ft.ones([9], { dtype, device });
        for (let i = 0; i < 60; i++) optimizer.step();
        return { weight, master: optimizer.stateDict()['0.masterWeight'] };
      };
      const [exact, mastered, bare] = [
        after('float32'),
        after('bfloat16'),
        after('bfloat16', false),
      ];
      assertClose(mastered.master, valuesOf(exact.weight));
      assertSame(mastered.weight, mastered.master.to('bfloat16'));
      assert.ok(mastered.weight.max().item() < 1);
      assert.deepEqual(
        [bare.weight.min().item(), bare.master, exact.master],
        [1, undefined, undefined],
      );
    });

    it(`${name} takes up a 16-bit weight that was changed behind its master`, () => {
      const weight = ft.ones([8], { dtype: 'bfloat16', device, requiresGrad: true });
      const optimizer = new Optimizer([weight], settings);
      weight.grad = ft.onesLike(weight);
      optimizer.step();
      ft.nn.init.constant_(weight, 64);
      optimizer.step();
      assert.deepEqual(valuesOf(weight), new Array(8).fill(64));
    });

    it(`${name} resumes from its state exactly, even under a step compiled earlier`, () => {
      for (const dtype of ['float32', 'bfloat16']) {
        const start = (lr) => {
          const model = new ft.nn.Linear(3, 2, { dtype, device });
          const optimizer = new Optimizer(model.parameters(), { ...settings, lr });
          const step = ft.compile(() => {
            optimizer.zeroGrad();
            model.weight.sin().sum().add(model.bias.pow(2).sum()).backward();
            optimizer.step();
          });
          return { model, optimizer, step };
        };
        const [original, resumed] = [start(0.125), start(0.5)];
        for (const { step } of [original, original, original, resumed]) step();
        const onHost = Object.entries(original.optimizer.stateDict()).map(([key, value]) => [
          key,
          value.to('cpu'),
        ]);
        resumed.model.loadStateDict(original.model.stateDict());
        resumed.optimizer.loadStateDict(Object.fromEntries(onHost));
        for (const { step } of [original, resumed, original, resumed]) step();
        assert.deepEqual([resumed.optimizer.lr, resumed.step.stats.traces], [0.125, 1]);
        const [expected, actual] = [original, resumed].map(({ model, optimizer }) => ({
          ...model.stateDict(),
          ...optimizer.stateDict(),
        }));
        for (const key of Object.keys(expected)) assertSame(actual[key], expected[key], key);
      }
    });
  }

  it('step a repeated parameter once, and a frozen one never', () => {
    const [weight, frozen] = [true, false].map((requiresGrad) =>
      ft.ones([], { device, requiresGrad }),
    );
    const optimizer = new SGD([weight, frozen, weight], { lr: 0.25 });
    weight.mul(frozen).backward();
    optimizer.step();
    assert.deepEqual([weight.item(), frozen.item()], [0.75, 1]);
  });

  it('refuse a state that does not fit, and change nothing', () => {
    const optimizerOf = (Optimizer, size) =>
      new Optimizer([ft.ones([size], { device, requiresGrad: true })], { lr: size });
    const optimizer = optimizerOf(Adam, 1);
    assertFails(
      () => optimizer.loadStateDict(optimizerOf(Adam, 2).stateDict()),
      'SHAPE_MISMATCH',
      /0\.expAvg/,
    );
    assertFails(
      () => optimizer.loadStateDict(optimizerOf(SGD, 2).stateDict()),
      'INVALID_ARGUMENT',
      /missingKeys/,
    );
    assert.equal(optimizer.lr, 1);
  });
});
