// An op skips its checks for a call like an earlier one. Each test repeats a call, and then changes one thing.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';

const thrice = (fn) => [fn(), fn(), fn()][2];

onEachDevice('a repeated op', (device) => {
  const counting = () => ft.arange(6, { dtype: 'float32', device });

  it('reads its tensors where they now start', () => {
    const x = counting();
    const sums = [0, 0, 0, 2, 2, 2, 1].map((start) => x.narrow(0, start, 2).neg().sum().item());
    assert.deepEqual(sums, [-1, -1, -1, -5, -5, -5, -3]);
  });

  it('follows which of its tensors share memory', () => {
    const x = counting();
    thrice(() => x.mul(x));
    assert.deepEqual(x.mul(ft.ones([6], { device })).toArray(), [0, 1, 2, 3, 4, 5]);
    thrice(() =>
      counting()
        .narrow(0, 1, 5)
        .copy_(counting().narrow(0, 0, 5)),
    );
    x.narrow(0, 1, 5).copy_(x.narrow(0, 0, 5));
    assert.deepEqual(x.toArray(), [0, 0, 1, 2, 3, 4]);
  });

  it('takes its arguments by name, in any order', () => {
    const [x, y] = [counting(), ft.ones([6], { device })];
    for (const args of [
      { x, y },
      { y, x },
    ])
      assert.equal(
        thrice(() => ft.ops.sub(args))
          .sum()
          .item(),
        9,
      );
  });

  it('tells 0 from -0, and follows autocast and requiresGrad', () => {
    const x = ft.ones([1, 1], { device });
    assert.deepEqual(
      [0, -0].map((zero) => thrice(() => x.div(zero)).item()),
      [Infinity, -Infinity],
    );
    thrice(() => x.exp().matmul(x));
    assert.equal(ft.autocast('float16', () => x.exp().matmul(x)).dtype, 'float16');
    x.requiresGrad = true;
    assert.equal(ft.grad(x.exp().sum(), x)[0].item().toFixed(3), '2.718');
    assert.equal(ft.noGrad(() => x.exp()).requiresGrad, false);
  });

  it('still refuses a disposed tensor, and a shape that was changed after the call', () => {
    const [x, shape] = [counting(), [2, 3]];
    thrice(() => x.view(shape).neg());
    shape[0] = 4;
    assertFails(() => x.view(shape), 'SHAPE_MISMATCH');
    const gone = counting();
    gone.dispose();
    assertFails(() => gone.view([2, 3]), 'DISPOSED');
  });
});
