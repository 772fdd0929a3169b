import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { planOf } from '../support/fusion.mjs';
import { assertSame } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

describe('repeated ops', () => {
  /** How many products `fn` runs, once it has been seen to agree with eager. */
  function productsOf(fn) {
    const [expected, actual] = [0, 1].map(() => [sampler('cpu')([4, 4])]);
    expected.push(...fn(expected[0]));
    const { names } = planOf(() => actual.push(...ft.compile(fn)(actual[0])));
    actual.forEach((tensor, i) => assertSame(tensor, expected[i]));
    return names.filter((name) => name.startsWith('matmul')).length;
  }
  const square = (x) => x.matmul(x);

  it('run once, and so does what follows from them, and dead ones never', () => {
    const twice = (x) => [square(square(x)).add(square(square(x))), square(x.neg())].slice(0, 1);
    assert.equal(productsOf(twice), 2);
  });

  it('are not those with a change to their input between them, or to their result after', () => {
    assert.equal(
      productsOf((x) => [square(x).add(square(x.select(0, 1).fill_(2) && x))]),
      2,
    );
    assert.equal(
      productsOf((x) => [square(x).add_(1).mul(square(x))]),
      2,
    );
  });

  it('are not those that differ in a layout, or in a number that JSON would confuse', () => {
    assert.equal(
      productsOf((x) => [square(x).add(square(x.transpose(0, 1)))]),
      2,
    );
    const numbers = [0, -0, NaN, Infinity, -Infinity];
    productsOf((x) => [ft.cat(numbers.map((n) => x.div(x.mul(n)).add(x.mul(n))))]);
  });

  it('are not those around a change to a gradient that is also the argument', () => {
    const weight = ft.ones([2], { requiresGrad: true });
    weight.grad = ft.ones([2]);
    const run = ft.compile((x) => {
      const before = x.neg();
      weight.grad.mul_(2);
      return before.add(x.neg());
    });
    assert.deepEqual(run(ft.ones([2])).toArray(), [-2, -2]);
    assert.deepEqual(run(weight.grad).toArray(), [-6, -6]);
  });

  it('are not those that a checkpoint repeats, with a break or without', () => {
    for (const breaks of [false, true]) {
      const x = ft.ones([2, 2], { requiresGrad: true });
      const { opsPerGraph } = ft.explain(() => {
        if (breaks) x.sum().item();
        const loss = ft.scope(() => ft.checkpoint((y) => square(y).tanh(), x).sum());
        return (loss.backward(), loss);
      })();
      assert.equal(opsPerGraph.flat().filter((name) => name === 'tanh').length, 2);
    }
  });

  it('leave the caller distinct results', () => {
    const [a, b] = ft.compile((x) => [x.neg(), x.neg()])(ft.ones([1]));
    a.fill_(5);
    assert.deepEqual([a.item(), b.item()], [5, -1]);
  });
});

onEachDevice('the memory plan', (device) => {
  it("puts the logits' gradient where the logits were", () => {
    const [rows, classes] = [512, 2048];
    const sample = sampler(device);
    const [x, weight] = [sample([rows, 4]), sample([classes, 4], { requiresGrad: true })];
    const targets = sample([rows], { dtype: 'int32', low: 0, high: classes });
    const step = () => ft.grad(ft.crossEntropy(ft.linear(x, weight), targets), weight)[0];
    const expected = ft.scope(step);
    ft.resetPeakMemoryStats(device);
    const before = ft.memoryStats(device).peakBytes;
    assertSame(ft.compile(step)(), expected);
    assert.ok(ft.memoryStats(device).peakBytes - before < 1.5 * rows * classes * 4);
  });
});
