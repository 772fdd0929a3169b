import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertClose, FLOATS, sum, valuesOf } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

const { clipGradNorm } = ft.optim;

onEachDevice('clipGradNorm', (device) => {
  const withGrad = (grad) => Object.assign(ft.zerosLike(grad, { requiresGrad: true }), { grad });

  // A GPU takes about 140 tensors to a launch.
  it('matches float64 over many tensors of mixed sizes, dtypes and layouts', () => {
    const sample = sampler(device);
    const sizes = [0, 1, 7, 8, 64, 4096, 4099, 8200];
    const layouts = ['dense', 'dense', 'dense', 'dense', 'misaligned', 'dense', 'gapped'];
    const grads = Array.from({ length: 340 }, (_, i) =>
      sample([sizes[i % (i < 24 ? 8 : 5)]], { dtype: FLOATS[i % 3], layout: layouts[i % 7] }),
    );
    const before = grads.map(valuesOf);
    const norm = Math.sqrt(sum(before.flat().map((value) => value * value)));
    assertClose(clipGradNorm(grads.map(withGrad), 100), [norm]);
    grads.forEach((grad, i) =>
      assertClose(
        grad,
        before[i].map((value) => (value * 100) / norm),
        { ulps: 8, label: `gradient ${i}` },
      ),
    );
  });

  it('leaves small gradients, and skips missing ones', () => {
    const parameters = [withGrad(ft.tensor([3, 4], { device })), ft.ones([1], { device })];
    for (const maxNorm of [6, Infinity]) assert.equal(clipGradNorm(parameters, maxNorm).item(), 5);
    assert.deepEqual(parameters[0].grad.toArray(), [3, 4]);
    assert.equal(clipGradNorm(parameters.slice(1), 1).item(), 0);
  });

  it('takes one norm across devices, past the range of float16', () => {
    const parameters = [ft.tensor([30_000], { dtype: 'float16', device }), ft.tensor([40_000])].map(
      withGrad,
    );
    assertClose(clipGradNorm(parameters, 5), [50_000]);
    parameters.forEach(({ grad }, i) => assertClose(grad, [3 + i]));
  });

  it('shows NaN in the norm', () => {
    assert.equal(clipGradNorm([withGrad(ft.tensor([1, NaN], { device }))], 1).item(), NaN);
  });
});
