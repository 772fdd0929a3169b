import { expect, numberThat } from '../core/checks';
import { withMode } from '../core/mode';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { zeros } from '../ops/creation';
import { readParameters } from './groups';
import { jointNorm, multiplyAll } from './lists';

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
  return withMode({ grad: false }, () =>
    temporaries(() => {
      const norm = jointNorm(grads);
      multiplyAll(grads, norm.newFull([], maxNorm).div(norm.add(1e-6)).minimum(1));
      return norm;
    }),
  );
}
