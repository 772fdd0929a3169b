import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSame } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';
import { deterministically, warningsOf } from './support.mjs';

/** `call(fn)` must need `traces` new traces the first time and none the second, and agree with eager. */
function checker(fn) {
  const compiled = ft.compile(fn);
  const check = (traces, call) => {
    const expectedTraces = compiled.stats.traces + traces;
    for (let i = 0; i < 2; i++) {
      const [actual, expected] = [call(compiled), call(fn)];
      assertSame(actual, expected);
      assert.deepEqual(
        [actual.device, actual.requiresGrad],
        [expected.device, expected.requiresGrad],
      );
      assert.equal(compiled.stats.traces, expectedTraces);
    }
  };
  return Object.assign(check, { compiled });
}

onEachDevice('recordings', (device) => {
  deterministically();

  it("cover an argument's shape, strides and dtype, but not its values or offset", () => {
    const sample = sampler(device);
    const check = checker((x) => x.mul(2).add(x.shape[0]));
    for (const [traces, x] of [
      [1, sample([2, 3])],
      [0, sample([2, 3])],
      [0, sample([2, 3], { layout: 'misaligned' })],
      [1, sample([4, 3])],
      [1, sample([2, 3], { layout: 'transposed' })],
      [1, sample([2, 3], { layout: 'expanded' })],
      [1, sample([2, 3], { dtype: 'int32' })],
      [0, sample([2, 3], { requiresGrad: true })],
      [1, sample([0, 3])],
      [0, sample([2, 3])],
    ])
      check(traces, (fn) => fn(x));
  });

  it("cover an argument's device", () => {
    const double = ft.compile((x) => x.mul(2));
    for (const place of [device, 'meta', 'cpu', device])
      assert.equal(double(ft.ones([2], { device: place })).device, place);
    assert.equal(double.stats.traces, new Set([device, 'meta', 'cpu']).size);
  });

  it('count a new length as a trace and not as a compile', () => {
    const check = checker((x) => x.exp().sum());
    for (const length of [3, 8, 100]) check(1, (fn) => fn(sampler(device)([length])));
    assert.deepEqual(check.compiled.stats, { calls: 6, traces: 3, compiles: 1 });
  });

  it('take a number that has changed once as an input', () => {
    const x = ft.tensor([1, 2], { device });
    const check = checker(({ inputs: [value], by }) => value.div(Number(by)));
    [2, '2', 0, -0, NaN, true, null, 1e-3].forEach((by, i) =>
      check(i === 0 || i === 2 ? 1 : 0, (fn) => fn({ inputs: [x], by })),
    );
  });

  it('tell apart two closures with one text, and two receivers', () => {
    const x = ft.tensor([1, 2], { device });
    const [twice, thrice] = [2, 3].map((factor) => (value) => value.mul(factor));
    const check = checker(function (apply) {
      return apply(x).add(this?.shift ?? 0);
    });
    check(1, (fn) => fn(twice));
    check(1, (fn) => fn(thrice));
    check(1, (fn) => fn.call({ shift: 1 }, twice));
    check(0, (fn) => fn.call({ shift: 2 }, thrice));
  });

  it('cover which arguments share memory', () => {
    const check = checker((a, b) => a.add_(b).mul(b));
    const fresh = () => ft.arange(6, { device });
    const parts = (base, first, second) => [base.narrow(0, first, 3), base.narrow(0, second, 3)];
    check(1, (fn) => fn(fresh().narrow(0, 0, 3), fresh().narrow(0, 1, 3)));
    check(1, (fn) => fn(...new Array(2).fill(fresh().narrow(0, 0, 3))));
    check(1, (fn) => fn(...parts(fresh(), 1, 0)));
    check(0, (fn) => fn(...parts(fresh(), 3, 2)));
    check(1, (fn) => fn(...parts(fresh(), 0, 2)));
  });

  it('cover whether an argument shares memory with a captured tensor', () => {
    const state = ft.zeros([6], { dtype: 'int32', device });
    const check = checker((x) => state.narrow(0, 1, 4).add_(x).mul(x));
    const reset = () => state.copy_(ft.arange(6));
    check(1, (fn) => fn(reset().clone().narrow(0, 0, 4)));
    for (const start of [0, 1, 2, 0]) {
      const actual = check.compiled(reset().narrow(0, start, 4));
      const x = reset().narrow(0, start, 4);
      assertSame(actual, state.narrow(0, 1, 4).add_(x).mul(x));
    }
    assert.equal(check.compiled.stats.traces, 4);
  });

  it('read a captured tensor by reference, and follow it to new memory', () => {
    const layer = new ft.nn.LayerNorm(4, { device, bias: false });
    const x = sampler(device)([2, 4]);
    const check = checker(() => x.mul(layer.weight));
    const call = (fn) => fn();
    check(1, call);
    ft.nn.init.normal_(layer.weight);
    layer.loadStateDict({ weight: ft.randn([4]) });
    layer.to(device);
    check(0, call);
    layer.to('bfloat16');
    check(1, call);
    layer.weight.requiresGrad = false;
    check(0, call);
    for (const weight of sampler(device)([2, 4]).unbind()) {
      layer.loadStateDict({ weight }, { assign: true });
      check(0, call);
    }
  });

  it('never replay the address of a disposed tensor', () => {
    const captured = ft.ones([4], { device });
    const compiled = ft.compile(() => captured.mul(2));
    compiled();
    captured.dispose();
    assertFails(compiled, 'DISPOSED');
  });

  it('cover train and eval', () => {
    const dropout = new ft.nn.Dropout(0.5);
    const check = checker(() => dropout.forward(ft.ones([32], { device })));
    const seeded = (fn) => (ft.manualSeed(1), fn());
    for (const [traces, training] of [
      [1, true],
      [1, false],
      [0, true],
    ]) {
      dropout.train(training);
      check(traces, seeded);
    }
  });

  it('cover autocast, grad mode and determinism', () => {
    const weight = sampler(device)([8, 8], { requiresGrad: true });
    const check = checker(() => weight.matmul(weight));
    check(1, (fn) => fn());
    check(0, (fn) => ft.noGrad(fn));
    check(1, (fn) => ft.autocast('bfloat16', fn));
    check(1, (fn) => ft.autocast('float16', fn));
    check(0, (fn) => ft.autocast('float32', fn));
    ft.setDeterministic(false);
    check.compiled();
    assert.equal(check.compiled.stats.traces, 4);
  });

  it('cover a learning rate that the body reads as a number', () => {
    const optimizer = new ft.optim.SGD([ft.ones([1], { device, requiresGrad: true })], { lr: 1 });
    const check = checker(() => ft.full([], optimizer.lr, { device }));
    check(1, (fn) => fn());
    optimizer.lr = 2;
    check(1, (fn) => fn());
  });

  it('let an optimizer and its state follow a module to another dtype', () => {
    const [expected, actual] = [(fn) => fn, ft.compile].map((wrap) => {
      ft.manualSeed(2);
      const layer = new ft.nn.Linear(8, 8, { device });
      const optimizer = new ft.optim.Adam(layer.parameters(), { lr: 0.1 });
      const step = wrap(() => {
        optimizer.zeroGrad();
        layer.weight.pow(2).sum().backward();
        optimizer.step();
      });
      for (const dtype of ['float32', 'bfloat16', 'bfloat16', 'float32']) (layer.to(dtype), step());
      return layer.weight;
    });
    assertSame(actual, expected);
  });

  it('keep a bounded number of traces, and a backward pass outlives its own', () => {
    const weight = ft.ones([1], { device, requiresGrad: true });
    const scale = ft.compile((length) => weight.mul(weight).expand([length]).sum());
    const oldest = scale(3);
    warningsOf(() => {
      for (let length = 4; length < 140; length++) assert.equal(scale(length).item(), length);
    });
    oldest.backward();
    assert.deepEqual([weight.grad.item(), scale(3).item(), scale.stats.traces], [6, 3, 138]);
  });
});
