import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';

const X = [NaN, 0.5, NaN, 3, 0.5];
const Y = [1, NaN, NaN, 1, 0.5];

/** With PyTorch 2.13's gradients of the sum, by x and by y. */
const CASES = [
  [(x) => x.clamp(0, 1), [0, 1, 0, 0, 1]],
  [(x) => x.clamp(0), [0, 1, 0, 1, 1]],
  [(x) => x.clone().clamp_(null, 1), [0, 1, 0, 0, 1]],
  [(x, y) => x.clamp(y), [0, 0, 0, 1, 1], [0, 0, 0, 0, 0]],
  [(x, y) => x.clamp(null, y), [0, 0, 0, 0, 1], [0, 0, 0, 1, 0]],
  [(x) => ft.relu(x), [1, 1, 1, 1, 1]],
  [(x, y) => x.maximum(y), [1, 1, 1, 1, 0.5], [1, 1, 1, 0, 0.5]],
  [(x, y) => x.minimum(y), [1, 1, 1, 0, 0.5], [1, 1, 1, 1, 0.5]],
  [(x) => x.max(), [0.5, 0, 0.5, 0, 0]],
  [(x) => x.min(), [0.5, 0, 0.5, 0, 0]],
];

onEachDevice('the gradient at NaN', (device) => {
  for (const [fn, ...expected] of CASES) {
    it(`is PyTorch's for ${fn}`, () => {
      for (const dtype of ['float32', 'bfloat16'])
        for (const run of [fn, ft.compile(fn)]) {
          const leaves = [X, Y].map((v) => ft.tensor(v, { dtype, device, requiresGrad: true }));
          const grads = ft.grad(run(...leaves).sum(), leaves.slice(0, expected.length));
          assert.deepEqual(
            grads.map((grad) => grad.toArray()),
            expected,
          );
        }
    });
  }
});
