import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { valuesOf } from '../support/numbers.mjs';

onEachDevice('autograd', (device) => {
  const leaf = (values, dtype) => ft.tensor(values, { device, dtype, requiresGrad: true });
  const constant = (values) => ft.tensor(values, { device });

  it('adds up paths and passes, on leaves alone', () => {
    const [x, unused, fixed] = [leaf([3]), leaf([1]), constant([2])];
    const square = x.mul(x);
    square.mul(fixed).add(square).add(x).backward();
    assert.equal(x.grad.item(), 19);
    x.backward(constant([5]));
    assert.deepEqual([x.grad.item(), unused.grad, fixed.grad, square.grad], [24, null, null, null]);
  });

  it("gives each leaf a dense gradient of its own, in the leaf's dtype", () => {
    const [a, b, c] = [leaf([1, 1]), leaf([1, 1]), leaf([1, 1], 'bfloat16')];
    const seed = constant([1, 2]);
    for (let i = 0; i < 2; i++) a.add(b).add(c.sum()).backward(seed);
    a.grad.zero_();
    assert.deepEqual([seed, a.grad, b.grad, c.grad].map(valuesOf), [
      [1, 2],
      [0, 0],
      [2, 4],
      [6, 6],
    ]);
    assert.deepEqual([c.grad.dtype, c.grad.strides, c.grad.requiresGrad], ['bfloat16', [1], false]);
  });

  it('adds to a gradient that was assigned, and starts afresh after one is disposed of', () => {
    const x = leaf([1]);
    const assigned = (x.grad = constant([10]));
    x.mul(2).backward();
    assert.equal(assigned.item(), 12);
    x.grad.dispose();
    x.mul(2).backward();
    assert.equal(x.grad.item(), 2);
  });

  it('frees what was saved, unless told to retain it', () => {
    const x = leaf([3]);
    const square = x.mul(x);
    square.backward(null, { retainGraph: true });
    square.backward();
    assertFails(() => square.backward(), 'AUTOGRAD', /retainGraph/);
    assert.equal(x.grad.item(), 12);
  });

  it('grad gives gradients of leaves and intermediates, and leaves the grads alone', () => {
    const x = leaf([1, 2]);
    const middle = x.mul(3);
    const outputs = [middle.mul(middle), middle.sum()];
    const grads = ft.grad(outputs, [x, middle, x], { gradOutputs: [constant([1, 0]), null] });
    assert.deepEqual(grads.map(valuesOf), [
      [21, 3],
      [7, 1],
      [21, 3],
    ]);
    assert.equal(x.grad, null);
    assertFails(() => ft.grad(x.sum(), [x, leaf([1])]), 'AUTOGRAD', /inputs\[1\]/);
  });

  it('keeps a setting that is changed within noGrad, and only that', () => {
    const kernels = () =>
      ft.explain((x) => x.neg().exp())(ft.ones([512, 512], { device })).kernelsPerGraph[0];
    try {
      ft.noGrad(() => ft.autocast('bfloat16', () => ft.setDeterministic(true)));
      assert.deepEqual(kernels(), ['neg', 'exp']);
      const square = ft.ones([2, 2], { device, requiresGrad: true });
      const product = square.matmul(square);
      assert.deepEqual([product.dtype, product.requiresGrad], ['float32', true]);
    } finally {
      ft.setDeterministic(false);
    }
    assert.deepEqual(kernels(), ['neg+exp']);
  });

  it('records nothing under noGrad or past detach, and restores the mode after a throw', () => {
    const x = leaf([2]);
    assertFails(() => ft.noGrad(() => x.mul(2)).backward(), 'AUTOGRAD', /noGrad/);
    assert.throws(() => ft.noGrad(() => assert.fail('inside')), /inside/);
    x.mul(x.detach()).backward();
    assert.equal(x.grad.item(), 2);
  });

  it('refuses a backward pass whose saved tensors have changed, through any view', () => {
    for (const change of [
      (t) => t.add_(1),
      (t) => t.narrow(0, 0, 1).zero_(),
      (t) => t.detach().copy_(t),
    ]) {
      const [x, factor] = [leaf([1, 2]), constant([3, 4])];
      const [product, exponential] = [x.mul(factor), x.exp()];
      ft.noGrad(() => [factor, exponential].forEach(change));
      assertFails(() => product.sum().backward(), 'AUTOGRAD', /mul needs y.*changed in place/);
      assertFails(() => exponential.sum().backward(), 'AUTOGRAD', /exp needs out/);
      assert.equal(x.grad, null);
    }
  });

  it('allows changing or disposing of what the derivative does not read', () => {
    const [x, factor] = [leaf([1]), constant([3])];
    const product = x.mul(factor);
    const out = product.add(1);
    ft.noGrad(() => x.add_(1));
    for (const tensor of [factor, product]) tensor.dispose();
    out.backward();
    assert.equal(x.grad.item(), 3);
  });

  it('follows in-place changes to a result', () => {
    const x = leaf([3]);
    const out = x.mul(2);
    const earlier = out.add(1);
    out.mul_(out).add(earlier).backward();
    assert.deepEqual([out.item(), x.grad.item()], [36, 24 + 2]);
    assert.equal(x.mul(2).fill_(1).requiresGrad, false);
  });

  it('refuses to change a leaf in place', () => {
    const x = leaf([1, 2]);
    assertFails(() => x.add_(1), 'AUTOGRAD', /noGrad/);
    assertFails(() => x.narrow(0, 0, 1).zero_(), 'AUTOGRAD', /view of one/);
  });

  it('lets only a floating leaf set requiresGrad, and skips a leaf frozen since', () => {
    const [x, y] = [leaf([1]), leaf([2])];
    const out = x.mul(y);
    assertFails(() => (out.requiresGrad = false), 'AUTOGRAD', /detach/);
    assertFails(() => leaf([1], 'int32'), 'DTYPE_MISMATCH', /requiresGrad/);
    y.requiresGrad = false;
    out.backward();
    assert.deepEqual([x.grad.item(), y.grad], [2, null]);
  });

  it('gives a parameter that has moved since the forward pass a gradient in its new dtype', () => {
    const layer = new ft.nn.LayerNorm(2, { device });
    const loss = layer.weight.mul(3).sum();
    layer.to({ dtype: 'bfloat16', device: 'cpu' });
    loss.backward();
    const { grad } = layer.weight;
    assert.deepEqual([grad.dtype, grad.device, grad.toArray()], ['bfloat16', 'cpu', [3, 3]]);
  });

  it('walks a history deeper than the call stack', () => {
    const x = leaf([1]);
    let out = x;
    for (let i = 0; i < 12_000; i++) out = out.view([1]);
    out.backward();
    out.dispose();
    assert.equal(x.grad.item(), 1);
  });
});
