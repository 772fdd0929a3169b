// Work on all of a model's gradients, in one launch for each device.
import { axesOf, describeSharding, meshOf } from '../backend/world/mesh';
import { expectFloating } from '../core/checks';
import { register } from '../core/dispatch/dispatch';
import { localOf } from '../core/shards';
import type { Tensor } from '../core/tensor';
import { dense } from '../ops/layout/copies';
import { scaleAll } from '../ops/pointwise/scale-all';
import { stacked, summed } from '../ops/sharding/moves';
import { byDevice } from './optimizer';

/** With `root` it gives the square root, which is right even where the sum is past float32's range. */
const sumSquares = register({
  name: 'sumSquares',
  schema: { tensors: 'tensors', root: 'boolean?' },
  prepare: ({ tensors }) => ({ tensors: tensors.map(dense) }),
  meta({ tensors }) {
    tensors.forEach((tensor, i) => expectFloating('sumSquares', `tensors[${i}]`, tensor));
    return { shape: [], dtype: 'float32' };
  },
  sharding: ({ tensors, root }): Tensor => {
    const kinds = tensors.map(({ sharding }) => describeSharding(sharding));
    const sums = [...new Set(kinds)].map((kind) => {
      const alike = tensors.filter((_, i) => kinds[i] === kind);
      const sum = sumSquares({ tensors: alike.map((tensor) => localOf(tensor)), root });
      const mesh = meshOf(alike[0].sharding);
      return mesh ? (root ? stacked : summed)(sum, mesh, axesOf(alike[0].sharding)) : sum;
    });
    return root ? sumSquares({ tensors: sums, root }) : sums.reduce((total, sum) => total.add(sum));
  },
  launches: ({ tensors, root = false }, out) => ({ kernel: 'SumSquares', tensors, out, root }),
});

/** A float32 scalar, on the first tensor's device. There must be one. */
export function sumOfSquares(tensors: readonly Tensor[]): Tensor {
  return [...byDevice(tensors, (tensor) => tensor).values()]
    .map((group) => sumSquares({ tensors: group }))
    .reduce((sum, part) => sum.add(part.to(sum.device)));
}

/** The 2-norm of all their elements, likewise. */
export function jointNorm(tensors: readonly Tensor[]): Tensor {
  return [...byDevice(tensors, (tensor) => tensor).values()]
    .map((group) => sumSquares({ tensors: group, root: true }))
    .reduce((norm, part) => sumSquares({ tensors: [norm, part.to(norm.device)], root: true }));
}

/** In place, by a float32 scalar. */
export function multiplyAll(tensors: readonly Tensor[], factor: Tensor): void {
  for (const [device, group] of byDevice(tensors, (tensor) => tensor)) {
    const local = factor.to(device);
    scaleAll({ tensors: group.filter((tensor) => tensor.isContiguous()), factor: local });
    for (const tensor of group) if (!tensor.isContiguous()) tensor.mul_(local);
  }
}
