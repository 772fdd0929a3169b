import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSame } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

const { Adam, AdamW, clipGradNorm, GradScaler, SGD } = ft.optim;

const OPTIMIZERS = {
  Adam: (weights) => new Adam(weights, { lr: 0.1, weightDecay: 0.1 }),
  AdamW: (weights) => new AdamW(weights, { lr: 0.1 }),
  SGD: (weights) => new SGD(weights, { lr: 0.1, momentum: 0.9, nesterov: true, weightDecay: 0.1 }),
};
const WRAPS = { eagerly: (fn) => fn, 'in one graph': (fn) => ft.compile(fn, { fullgraph: true }) };

onEachDevice('GradScaler', (device) => {
  beforeEach(() => ft.setDeterministic(true));
  afterEach(() => ft.setDeterministic(false));

  /** A step whose gradients are x times the weights, and all that it may change. */
  function trainer(makeOptimizer, options, wrap = (fn) => fn) {
    const sample = sampler(device);
    const weights = ['float32', 'bfloat16'].map((dtype) =>
      sample([3], { dtype, requiresGrad: true }),
    );
    const optimizer = makeOptimizer(weights);
    const scaler = new GradScaler(options);
    const step = wrap((x) => {
      optimizer.zeroGrad();
      scaler.scale(ft.cat(weights).pow(2).mul(x).sum()).backward();
      scaler.unscale_(optimizer);
      clipGradNorm(weights, 4);
      scaler.step(optimizer);
      scaler.update();
    });
    const state = () =>
      [...weights, ...Object.values(optimizer.stateDict())].map((tensor) =>
        tensor.detach().clone(),
      );
    return { scaler, state, step, feed: (x) => step(ft.full([], x, { device })) };
  }

  for (const [name, makeOptimizer] of Object.entries(OPTIMIZERS))
    for (const [mode, wrap] of Object.entries(WRAPS))
      it(`gives ${name} the steps that do not overflow, and no trace of the others, ${mode}`, () => {
        const plain = trainer(makeOptimizer, { enabled: false });
        const scaled = trainer(makeOptimizer, { initScale: 1024, growthInterval: 2 }, wrap);
        const scales = [Infinity, 1, 0.25, 2, NaN, 1e38, 1, 3].map((x) => {
          scaled.feed(x);
          if (x < 10) plain.feed(x);
          const expected = plain.state();
          scaled.state().forEach((tensor, i) => assertSame(tensor, expected[i], `after ${x}`));
          return scaled.scaler.getScale();
        });
        assert.deepEqual(scales, [512, 512, 1024, 1024, 512, 256, 256, 512]);
        assert.equal(scaled.step.stats?.traces ?? 1, 1);
      });

  it('saves float16 gradients that would underflow', () => {
    const updates = [false, true].map((enabled) => {
      const weight = ft.zeros([8, 8], { device, requiresGrad: true });
      const optimizer = new SGD([weight], { lr: 1 });
      const scaler = new GradScaler({ enabled });
      const y = ft.autocast('float16', () => ft.ones([1, 8], { device }).matmul(weight).sum());
      scaler.scale(y.mul(2 ** -30)).backward();
      scaler.step(optimizer);
      return Math.abs(weight.min().item());
    });
    assert.deepEqual(updates, [0, 2 ** -30]);
  });

  it('skips only the optimizer that overflowed, and may be updated outside the graph', () => {
    const weights = [0, 1].map(() => ft.ones([], { device, requiresGrad: true }));
    const optimizers = weights.map((weight) => new SGD([weight], { lr: 1 }));
    const scaler = new GradScaler({ initScale: 8 });
    const step = ft.compile((x) => {
      for (const optimizer of optimizers) optimizer.zeroGrad();
      scaler.scale(weights[0].mul(x).add(weights[1])).backward();
      for (const optimizer of optimizers) scaler.step(optimizer);
    });
    for (const x of [Infinity, 5]) {
      step(ft.full([], x, { device }));
      scaler.update();
    }
    assert.deepEqual([...weights.map((weight) => weight.item()), scaler.getScale()], [-4, -1, 4]);
  });

  it('resumes from a state, before its first step or under a compiled one', () => {
    const make = () =>
      trainer(OPTIMIZERS.AdamW, { initScale: 4, growthInterval: 2 }, WRAPS['in one graph']);
    const [source, fresh, running] = [make(), make(), make()];
    for (const x of [NaN, 1]) source.feed(x);
    running.feed(NaN);
    for (const { scaler, feed, step } of [fresh, running]) {
      scaler.loadStateDict(source.scaler.stateDict());
      feed(1);
      assert.deepEqual([scaler.getScale(), step.stats.traces], [4, 1]);
    }
  });

  it('does not grow to infinity, and takes a new scale', () => {
    const { scaler, feed } = trainer(OPTIMIZERS.SGD, { initScale: 2 ** 127, growthInterval: 1 });
    feed(2 ** -20);
    assert.equal(scaler.getScale(), 2 ** 127);
    scaler.update(32);
    assert.equal(scaler.getScale(), 32);
  });
});

describe('GradScaler', () => {
  function begun(dtype = 'float32') {
    const weight = ft.ones([2], { dtype, requiresGrad: true });
    const scaler = new GradScaler();
    scaler.scale(weight.sum()).backward();
    return [scaler, new SGD([weight])];
  }

  it('never unscales twice', () => {
    const [scaler, optimizer] = begun();
    scaler.unscale_(optimizer);
    assertFails(
      () => scaler.unscale_(optimizer),
      'INVALID_ARGUMENT',
      /unscale_ has already been called/,
    );
    ft.compile(() => scaler.step(optimizer))();
    assertFails(() => scaler.step(optimizer), 'INVALID_ARGUMENT', /step has already been called/);
    assert.deepEqual(optimizer.parameters[0].grad.toArray(), [1, 1]);
    scaler.update();
    ft.compile(() => scaler.unscale_(optimizer))();
    assertFails(() => scaler.unscale_(optimizer), 'INVALID_ARGUMENT', /already been called/);
  });

  it('carries an iteration across a graph break', () => {
    const weight = ft.ones([], { requiresGrad: true });
    const [scaler, optimizer] = [new GradScaler(), new SGD([weight], { lr: 1 })];
    const step = ft.compile(() => {
      optimizer.zeroGrad();
      scaler.scale(weight).backward();
      scaler.unscale_(optimizer);
      const grad = weight.grad.item();
      scaler.step(optimizer);
      scaler.update();
      return grad;
    });
    assert.deepEqual([step(), step(), weight.item()], [1, 1, -1]);
  });

  it('refuses bad arguments', () => {
    for (const options of [
      { initScale: 0 },
      { growthFactor: 1 },
      { backoffFactor: 1 },
      { growthInterval: 0.5 },
    ])
      assertFails(
        () => new GradScaler(options),
        'INVALID_ARGUMENT',
        RegExp(`${Object.keys(options)} must be`),
      );
    const [scaler, optimizer] = begun('float16');
    assertFails(
      () => scaler.step(optimizer),
      'DTYPE_MISMATCH',
      /parameters\[0\] must be float32 or bfloat16/,
    );
    assertFails(() => scaler.step({}), 'INVALID_ARGUMENT', /optimizer must be/);
    assertFails(() => scaler.scale(1), 'INVALID_ARGUMENT', /loss must be a tensor/);
    assertFails(() => scaler.loadStateDict({}), 'INVALID_ARGUMENT', /same keys/);
  });
});

onEachDevice('a GradScaler after a long run of overflows', (device) => {
  it('takes steps again', () => {
    const weight = new ft.nn.Parameter(ft.zeros([1], { device }));
    const optimizer = new ft.optim.SGD([weight], { lr: 1 });
    const scaler = new ft.optim.GradScaler();
    for (const factor of [...new Array(200).fill(NaN), 1]) {
      optimizer.zeroGrad();
      scaler.scale(weight.mul(factor).sum()).backward();
      scaler.step(optimizer);
      scaler.update();
    }
    assert.equal(weight.item(), -1);
  });
});
