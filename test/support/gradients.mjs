import * as ft from 'flashtrace';
import { assertClose, sum, valuesOf } from './numbers.mjs';
import { sampler } from './tensors.mjs';

const STEP = 2 ** -6;

/**
 * Checks the gradients of `compute()`, an array of float32 tensors, with respect to each of `leaves`.
 * The five-point difference leaves little but the rounding of the results, over the step.
 */
export function checkGradients(compute, leaves, label = '') {
  const outputs = compute();
  const gradOutputs = outputs.map(({ shape, device }, i) =>
    sampler(device, 7 + i)(shape, { low: -1, high: 1, layout: 'transposed' }),
  );
  const weights = gradOutputs.flatMap(valuesOf);
  const grads = ft.grad(outputs, leaves, { gradOutputs });
  const projection = () =>
    sum(
      compute()
        .flatMap(valuesOf)
        .map((value, i) => value * weights[i]),
    );

  leaves.forEach((leaf, place) =>
    ft.noGrad(() => {
      const values = valuesOf(leaf);
      const assign = (numbers) => leaf.copy_(ft.tensor(numbers, { shape: leaf.shape }));
      const slopes = values.map((value, i) => {
        const at = (steps) =>
          ft.scope(() => (assign(values.with(i, value + steps * STEP)), projection()));
        return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * STEP);
      });
      assign(values);
      assertClose(grads[place], slopes, {
        ulps: 2 ** 11,
        scale: 1,
        label: `${label} leaf ${place}`,
      });
    }),
  );
}
