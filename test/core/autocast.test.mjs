import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSame } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

onEachDevice('autocast', (device) => {
  for (const dtype of ['float16', 'bfloat16']) {
    it(`lowers products and attention to ${dtype}, and widens what needs the range`, () => {
      const sample = sampler(device);
      const [wide, low, q] = [sample([8, 8]), sample([8, 8], { dtype }), sample([1, 4, 1, 64])];
      const targets = ft.arange(8, { device });
      const dtypesOf = (fn) => new Set(ft.autocast(dtype, fn).map((tensor) => tensor.dtype));
      assert.deepEqual(
        dtypesOf(() => [
          wide.matmul(low),
          ft.linear(wide, wide, wide.select(0, 0)),
          ft.attention(q, q, q),
          ft.gelu(low),
          low.add(low),
          low.max(),
        ]),
        new Set([dtype]),
      );
      assert.deepEqual(
        dtypesOf(() => [
          low.softmax(),
          low.sum(),
          low.mean(0),
          low.exp(),
          low.pow(2),
          ft.layerNorm(low),
          ft.rmsNorm(low),
          ft.mseLoss(low, low),
          ft.crossEntropy(low, targets),
          wide.add(low),
        ]),
        new Set(['float32']),
      );
      assert.deepEqual(
        dtypesOf(() => [targets.sum(), targets.pow(2)]),
        new Set(['int32']),
      );
    });

    it(`equals casts to ${dtype} made by hand, with float32 gradients`, () => {
      const sample = sampler(device);
      const [x, weight] = [
        sample([8, 16], { requiresGrad: true }),
        sample([8, 16], { requiresGrad: true }),
      ];
      const automatic = ft.autocast(dtype, () => ft.linear(x, weight));
      const manual = ft.linear(x.to(dtype), weight.to(dtype));
      assertSame(automatic, manual);
      const [actual, expected] = [automatic, manual].map((out) => ft.grad(out.sum(), [x, weight]));
      actual.forEach((grad, i) => assertSame(grad, expected[i]));
      assert.equal(actual[1].dtype, 'float32');
    });
  }

  it('nests, ends with its function, and does not touch a backward pass', () => {
    const x = sampler(device)([8, 8], { requiresGrad: true });
    const product = () => x.matmul(x);
    assert.equal(ft.autocast('bfloat16', () => ft.autocast('float32', product)).dtype, 'float32');
    assert.throws(() => ft.autocast('bfloat16', () => assert.fail('inside')), /inside/);
    const loss = product().sum();
    assert.equal(loss.dtype, 'float32');
    assertSame(
      ft.autocast('bfloat16', () => ft.grad(loss, x)[0]),
      ft.grad(product().sum(), x)[0],
    );
  });

  it('refuses an asynchronous function, as noGrad does', () => {
    for (const fn of [async () => 1, () => Promise.reject(new Error('unseen'))]) {
      assertFails(() => ft.autocast('bfloat16', fn), 'INVALID_ARGUMENT', /synchronous/);
      assertFails(() => ft.noGrad(fn), 'INVALID_ARGUMENT', /synchronous/);
    }
  });
});
