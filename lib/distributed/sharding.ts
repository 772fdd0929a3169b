import { badArgument } from '../backend/errors';
import { axesOf, describeSharding, meshOf, shardingOf, specOf } from '../backend/world/mesh';
import type { Mesh, PartitionSpec, Sharding } from '../backend/world/mesh';
import { expectTensor } from '../core/checks';
import { breakGraph, untraced } from '../core/mode';
import { temporaries } from '../core/scope';
import { localOf, wholeOf } from '../core/shards';
import type { Tensor } from '../core/tensor';
import { Module } from '../nn/module';
import { ModuleTensor } from '../nn/parameter';
import { readSpec, resharded } from '../ops/sharding/marks';

function shardInPlace(where: string, member: Tensor, wanted: Sharding): void {
  if (describeSharding(member.sharding) === describeSharding(shardingOf(wanted))) return;
  breakGraph("Changing a parameter's sharding");
  untraced(() =>
    temporaries(() => {
      const tensors = [member, member.peekGrad() ?? []].flat();
      const replacements = tensors.map((tensor) => resharded(where, 'the tensor', tensor, wanted));
      tensors.forEach((tensor, i) => tensor.point(replacements[i]));
    }),
  );
}

/**
 * Splits a tensor that is the same on every rank, or splits a sharded one another way. The result has
 * the same shape, and holds this rank's part. A parameter or a buffer is changed in place.
 *
 * Each split dim must be a multiple of its number of ranks. Of several axes for one dim, the first is
 * outermost. A tensor that is not sharded must be the same on every rank.
 */
export function markSharding<T extends Tensor>(
  tensor: T,
  mesh: Mesh,
  partitionSpec: PartitionSpec,
): T extends ModuleTensor ? T : Tensor;
export function markSharding(tensor: Tensor, mesh: Mesh, partitionSpec: PartitionSpec): Tensor {
  const where = 'markSharding';
  const { ndim } = expectTensor(where, 'tensor', tensor);
  const wanted = readSpec(where, 'partitionSpec', partitionSpec, mesh, ndim);
  if (!(tensor instanceof ModuleTensor)) return resharded(where, 'the tensor', tensor, wanted);
  shardInPlace(where, tensor, wanted);
  return tensor;
}

/** The sharded tensor of which `shard` is this rank's part, on the same memory. All the parts must have one shape. */
export function fromShard(shard: Tensor, mesh: Mesh, partitionSpec: PartitionSpec): Tensor {
  const where = 'distributed.fromShard';
  if (expectTensor(where, 'shard', shard).sharding)
    throw badArgument(where, 'shard', 'a tensor that is not sharded itself', shard);
  const wanted = readSpec(where, 'partitionSpec', partitionSpec, mesh, shard.ndim);
  return wholeOf(shard, shardingOf(wanted));
}

/** This rank's part, on the same memory. */
export function shardOf(tensor: Tensor): Tensor {
  return localOf(expectTensor('distributed.shardOf', 'tensor', tensor));
}

/** How a tensor is split. The spec is all null for a tensor that every rank has whole. */
export function partitionSpecOf(tensor: Tensor): PartitionSpec {
  const { sharding, shape } = expectTensor('distributed.partitionSpecOf', 'tensor', tensor);
  return specOf(sharding ?? shape.map(() => undefined));
}

/**
 * Splits each parameter, and with it its gradient and optimizer state, along its first whole dim that
 * divides. An op gathers it for each use. One with no such dim stays as it is.
 *
 * The whole parameter is freed after the op, and gathered again in the backward pass. Under autocast, a
 * linear layer's weight and its gradient travel in the low precision. For a model that is too large for
 * one device, build it on `'meta'`, shard it, and call `loadStateDict(state, { assign: true })`.
 */
export function fullyShard<M extends Module>(
  model: M,
  mesh: Mesh,
  axis: string | readonly string[],
): M {
  const where = 'distributed.fullyShard';
  if (!(model instanceof Module)) throw badArgument(where, 'model', 'a Module', model);
  const [given] = readSpec(where, 'axis', [axis], mesh, 1);
  if (!given) throw badArgument(where, 'axis', "an axis's name, or several", axis);
  const split = mesh.split(given.axes, true);

  const plans = model.namedParameters().map(([name, parameter]) => {
    const now = parameter.shape.map((_, dim) => parameter.sharding?.[dim]);
    // A block may have been sharded before the model that holds it.
    if (now.includes(split)) return { parameter, wanted: now };
    const isTaken =
      now.some((other) => other?.stored) || axesOf(now).some((used) => split.axes.includes(used));
    if (isTaken || (meshOf(now) ?? mesh) !== mesh)
      throw badArgument(
        where,
        name,
        'split over other axes of this mesh, or not at all',
        parameter,
      );
    const dim = parameter.shape.findIndex(
      (size, at) => !now[at] && size % split.ranks.length === 0,
    );
    return { parameter, wanted: dim < 0 ? now : now.with(dim, split) };
  });
  for (const { parameter, wanted } of plans) shardInPlace(where, parameter, wanted);
  return model;
}
