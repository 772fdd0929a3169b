import { expect, expectFloating, numberThat } from '../core/checks';
import { register } from '../core/dispatch';
import { withMode } from '../core/mode';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { dense } from '../ops/copies';
import { zeros } from '../ops/creation';
import { byDevice, readParameters } from './optimizer';

const sumSquares = register({
  name: 'sumSquares',
  schema: { tensors: 'tensors' },
  prepare: ({ tensors }) => ({ tensors: tensors.map(dense) }),
  meta({ tensors }) {
    tensors.forEach((tensor, i) => expectFloating('sumSquares', `tensors[${i}]`, tensor));
    return { shape: [], dtype: 'float32' };
  },
  launches: ({ tensors }, out) => ({ kernel: 'SumSquares', tensors: [out, ...tensors] }),
});

/** The tensors must be contiguous. */
const scaleAll = register({
  name: 'scaleAll',
  schema: { tensors: 'tensors', factor: 'tensor' },
  mutates: ['tensors'],
  meta: () => [],
  launches: ({ tensors, factor }) => ({ kernel: 'ScaleAll', tensors: [factor, ...tensors] }),
});

/**
 * Scales the gradients, in place, so that their joint 2-norm is at most `maxNorm`. Returns the norm
 * from before, as a tensor: nothing is read to the host.
 */
export function clipGradNorm(parameters: Iterable<Tensor>, maxNorm: number): Tensor {
  const grads = readParameters('clipGradNorm', parameters).flatMap(
    (parameter) => parameter.peekGrad() ?? [],
  );
  expect(
    'clipGradNorm',
    'maxNorm',
    maxNorm,
    numberThat('a number, 0 or more', (value) => value >= 0),
  );
  if (grads.length === 0) return zeros([]);
  const groups = byDevice(grads, (grad) => grad);
  return withMode({ grad: false }, () =>
    temporaries(() => {
      const squares = [...groups.values()].map((tensors) => sumSquares({ tensors }));
      const norm = squares.reduce((sum, part) => sum.add(part.to(sum.device))).sqrt();
      const factor = norm.newFull([], maxNorm).div(norm.add(1e-6)).minimum(1);
      for (const [device, group] of groups) {
        const local = factor.to(device);
        scaleAll({ tensors: group.filter((grad) => grad.isContiguous()), factor: local });
        for (const grad of group) if (!grad.isContiguous()) grad.mul_(local);
      }
      return norm;
    }),
  );
}
