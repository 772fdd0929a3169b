import { deferScale, mayDefer, narrowedGradient } from '../core/autograd/deferred-gradient';
import { expect, numberThat } from '../core/checks';
import { withMode } from '../core/mode';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { zeros } from '../ops/creation';
import { readParameters } from './groups';
import { jointNorm, multiplyAll } from './lists';
import { byDevice } from './optimizer';

/**
 * Scales the gradients, in place, so that their joint 2-norm is at most `maxNorm`. Returns the norm
 * from before, as a tensor: nothing is read to the host.
 */
export function clipGradNorm(parameters: Iterable<Tensor>, maxNorm: number): Tensor {
  const given = readParameters('clipGradNorm', parameters);
  expect(
    'clipGradNorm',
    'maxNorm',
    maxNorm,
    numberThat('a number, 0 or more', (value) => value >= 0),
  );
  // A second scale applies to the gradient as the first has rounded it.
  const leaves = given.filter((leaf) =>
    leaf.gradScale ? leaf.peekGrad() : narrowedGradient(leaf),
  );
  if (leaves.length === 0) return zeros([]);
  return withMode({ grad: false }, () =>
    temporaries(() => {
      const norm = jointNorm(leaves.map(({ storedGrad }) => storedGrad as Tensor));
      const factor = norm.newFull([], maxNorm).div(norm.add(1e-6)).minimum(1);
      const deferred = new Set(leaves.filter(mayDefer));
      const others = leaves.flatMap((leaf) => (!deferred.has(leaf) && leaf.peekGrad()) || []);
      multiplyAll(others, factor);
      for (const [device, local] of byDevice([...deferred], (leaf) => leaf)) {
        const scale = factor.to(device);
        for (const leaf of local) deferScale(leaf, scale);
      }
      return norm;
    }),
  );
}
