// A sharded tensor has the whole's shape, and the memory and strides of this rank's shard. Kernels,
// graphs and histories see only shards, so gradients are shards too, and need no rules of their own.
import { localShape, viewOf } from '../backend/view';
import type { Sharding } from '../backend/world/mesh';
import { inputOf, Node, unchanged, type AllReduce } from './autograd/history';
import { expectCurrentHistory } from './autograd/record';
import { mode } from './mode';
import { Tensor } from './tensor';

/** Until a mesh is made, the dispatcher looks for no sharded tensor. */
export const meshes = { exist: false };

function relabelled(x: Tensor, sharding: Sharding | undefined, allReduce?: AllReduce): Tensor {
  const shape = localShape(x).map((size, dim) => size * (sharding?.[dim]?.ranks.length ?? 1));
  const result = new Tensor({ ...viewOf(x), shape, sharding });
  if (x.historyVersion === undefined) result.historyVersion = undefined;
  if (!mode.grad) return result;
  expectCurrentHistory('shard', 'the tensor', x);
  if (x.requiresGrad)
    result.setOrigin(
      new Node('shard', [{ ...inputOf(x), allReduce }], 1, [], unchanged).outputs[0],
    );
  return result;
}

/** This rank's part, on the same memory. With `allReduce`, its gradient is one term of a sum over ranks. */
export function localOf(x: Tensor, allReduce?: AllReduce): Tensor {
  return relabelled(x, undefined, allReduce);
}

/** The tensor of which `shard` is this rank's part, on the same memory. */
export function wholeOf(shard: Tensor, sharding: Sharding | undefined): Tensor {
  return relabelled(shard, sharding);
}
