// What a shard goes through when a dim's split changes. Each step is differentiable.
import { badArgument } from '../../backend/errors';
import { axesOf, describeSplit, meshOf, sameSplit } from '../../backend/world/mesh';
import type { Mesh, Sharding, Split } from '../../backend/world/mesh';
import { job } from '../../backend/world/world';
import type { AllReduce } from '../../core/autograd/history';
import { ops } from '../../core/dispatch/registry';
import { temporaries } from '../../core/scope';
import { countOf } from '../../core/shape';
import { localOf } from '../../core/shards';
import type { Tensor } from '../../core/tensor';

/** A world of one that has asked for an engine runs its collectives, so that one can be tried. */
function isIdle({ ranks }: Split): boolean {
  return ranks.length === 1 && !(job.world?.size === 1 && job.world.engine);
}

/** By name, since the files that define these ops have sharding rules themselves. */
function call(op: string, args: Record<string, unknown>): Tensor {
  return ops[op](args) as Tensor;
}

/** Over some axes, whose order does not matter to a sum. */
function groupOver(mesh: Mesh, axes: readonly string[]): Split {
  return mesh.split(Object.keys(mesh.shape).filter((axis) => axes.includes(axis)));
}

/** The `x` of each rank along `axes`, on a new leading dim. */
export function stacked(x: Tensor, mesh: Mesh, axes: readonly string[]): Tensor {
  return gathered(x.unsqueeze(0), 0, groupOver(mesh, axes), true);
}

export function summed(x: Tensor, mesh: Mesh, axes: readonly string[]): Tensor {
  const group = groupOver(mesh, axes);
  if (axes.length === 0 || isIdle(group)) return x;
  // A collective's sum would wrap.
  if (x.dtype === 'int32') return stacked(x, mesh, axes).sum(0);
  return call('allReduce', { x, ranks: group.ranks, replicated: true });
}

const allReduces = new WeakMap<Split, AllReduce>();

function allReduceOver(mesh: Mesh, axes: readonly string[]): AllReduce | undefined {
  const group = groupOver(mesh, axes);
  if (axes.length === 0 || isIdle(group)) return undefined;
  const { ranks } = group;
  const allReduce = allReduces.get(group) ?? {
    start(terms) {
      const shapes = terms.map(({ shape }) => shape);
      const x = temporaries(() => call('cat', { tensors: terms.map((t) => t.flatten()), dim: 0 }));
      call('allReduceStart', { x, ranks });
      return () => {
        call('allReduceWait', { x, ranks });
        const sums = temporaries(() =>
          x.split(shapes.map(countOf)).map((sum, i) => sum.view(shapes[i])),
        );
        x.dispose();
        return sums;
      };
    },
  };
  allReduces.set(group, allReduce);
  return allReduce;
}

/** Moves the leading dim of parts to just before `dim`, and merges the two. */
function joined(parts: Tensor, dim: number): Tensor {
  const order = [...parts.shape.keys()].slice(1).toSpliced(dim, 0, 0);
  return parts.permute(order).flatten(dim, dim + 1);
}

/** `replicated` is as for `allGather`. */
export function gathered(x: Tensor, dim: number, split: Split, replicated: boolean): Tensor {
  if (isIdle(split)) return x;
  return joined(call('allGather', { x, ranks: split.ranks, replicated }), dim);
}

/** Trades a split of the dim `from` for one of the dim `to`. */
export function swapped(x: Tensor, from: number, to: number, split: Split): Tensor {
  if (isIdle(split)) return x;
  const { ranks } = split;
  const parts = x
    .reshape(x.shape.toSpliced(to, 1, ranks.length, x.shape[to] / ranks.length))
    .permute([to, ...[...Array(x.ndim + 1).keys()].toSpliced(to, 1)]);
  return joined(call('allToAll', { x: parts, ranks }), from);
}

export function ownPart(x: Tensor, dim: number, { ranks, index }: Split): Tensor {
  const length = x.shape[dim] / ranks.length;
  return ranks.length === 1 ? x : x.narrow(dim, index * length, length);
}

export function expectDivisible(where: string, name: string, x: Tensor, wanted: Sharding): void {
  wanted.forEach((split, dim) => {
    if (!split || x.shape[dim] % split.ranks.length === 0) return;
    const expected = `a multiple of ${split.ranks.length}, to be split over ${describeSplit(split)}`;
    throw badArgument(where, `dim ${dim} of ${name}`, expected, x.shape[dim], 'SHAPE_MISMATCH');
  });
}

/** A step that gathers: it gets the shard, and the function that makes the whole of it. */
export type Gatherer = (shard: Tensor, gather: (shard: Tensor) => Tensor) => Tensor;

/**
 * This rank's shard of `x`, split as `wanted`. `varying` are the axes along which the ranks will do
 * different things with it, and so find different terms of its gradient.
 */
export function shardAs(
  x: Tensor,
  wanted: Sharding,
  varying: readonly string[] = axesOf(wanted),
  mesh = meshOf(wanted) ?? meshOf(x.sharding),
  gatherer: Gatherer = (shard, gather) => gather(shard),
): Tensor {
  if (!mesh) return localOf(x);
  const now = x.shape.map((_, dim) => x.sharding?.[dim]);
  const shared = varying.filter((axis) => !axesOf(now).includes(axis));
  let shard = localOf(x, allReduceOver(mesh, shared));
  for (const [dim, split] of now.entries()) {
    if (!split || sameSplit(split, wanted[dim])) continue;
    now[dim] = undefined;
    const to = wanted.findIndex((other, at) => sameSplit(split, other) && !now[at]);
    if (to >= 0) {
      shard = swapped(shard, dim, to, (now[to] = split));
      continue;
    }
    const differing = split.axes.filter((axis) => varying.includes(axis));
    const replicated = differing.length < split.axes.length;
    shard = gatherer(shard, (part) => gathered(part, dim, split, replicated));
    if (replicated) shard = localOf(shard, allReduceOver(mesh, differing));
  }
  return wanted.reduce(
    (part, split, dim) => (split && !now[dim] ? ownPart(part, dim, split) : part),
    shard,
  );
}
