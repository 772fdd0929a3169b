// Meshes and partition specs, as users give them.
import { badArgument } from '../../backend/errors';
import { describeSharding, Mesh, meshOf, shardingOf } from '../../backend/world/mesh';
import type { PartitionSpec, Sharding } from '../../backend/world/mesh';
import { currentRank } from '../../backend/world/world';
import { check, expect, isPlainObject, KINDS } from '../../core/checks';
import { temporaries } from '../../core/scope';
import { countOf } from '../../core/shape';
import { meshes, wholeOf } from '../../core/shards';
import type { Tensor } from '../../core/tensor';
import { expectDivisible, shardAs } from './moves';

export const MESH = check<Mesh>('a mesh, from mesh()', (value) => value instanceof Mesh);

const isName = (value: unknown): boolean => typeof value === 'string';

export const PARTITION_SPEC = check<PartitionSpec>(
  "an array with, for each dim, an axis's name, an array of names, or null",
  (value) =>
    Array.isArray(value) &&
    Array.from(value).every(
      (entry) => entry === null || isName(entry) || (Array.isArray(entry) && entry.every(isName)),
    ),
);

const AXES = check<Record<string, number>>(
  'the size of each axis by name, such as { data: 2, model: 4 }',
  (value) =>
    isPlainObject(value) &&
    Object.keys(value).length > 0 &&
    Object.values(value).every((size) => KINDS.count.test(size)),
);

const known = new Map<string, Mesh>();

/** Arranges all the ranks along named axes. Equal axes give the same mesh. */
export function mesh(axes: Readonly<Record<string, number>>): Mesh {
  expect('mesh', 'axes', axes, AXES);
  const { rank, size } = currentRank('mesh');
  if (countOf(Object.values(axes)) !== size)
    throw badArgument('mesh', 'axes', `sizes whose product is the world's, ${size}`, axes);
  const key = JSON.stringify(axes);
  if (!known.has(key)) known.set(key, new Mesh(axes, rank));
  meshes.exist = true;
  return known.get(key) as Mesh;
}

let globalMesh: Mesh | undefined;

/** Sets the mesh that a partition spec refers to where nothing else names one. */
export function setGlobalMesh(mesh: Mesh | null): void {
  globalMesh = mesh === null ? undefined : expect('setGlobalMesh', 'mesh', mesh, MESH);
}

/** The mesh of the first sharded one of `tensors`, or else the global one. */
export function impliedMesh(where: string, tensors: readonly Tensor[]): Mesh {
  const own = tensors.map(({ sharding }) => meshOf(sharding)).find(Boolean);
  const found = own ?? globalMesh;
  if (found) return found;
  throw badArgument(
    where,
    'the global mesh',
    'set (use setGlobalMesh), for a partition spec',
    null,
  );
}

/** A split or none for each of `rank` dims. `name` is the spec's. */
export function readSpec(
  where: string,
  name: string,
  spec: PartitionSpec,
  mesh: Mesh,
  rank: number,
): Sharding {
  expect(where, 'mesh', mesh, MESH);
  if (expect(where, name, spec, PARTITION_SPEC).length !== rank)
    throw badArgument(
      where,
      name,
      `one entry for each of the ${rank} dims`,
      spec,
      'SHAPE_MISMATCH',
    );
  const named = spec.flatMap((entry) => entry ?? []);
  const axes = Object.keys(mesh.shape);
  if (named.some((axis, place) => !axes.includes(axis) || named.indexOf(axis) !== place))
    throw badArgument(
      where,
      name,
      `of the mesh's axes (${axes.join(', ')}), each at most once`,
      spec,
    );
  return spec
    .map((entry) => [entry ?? []].flat())
    .map((list) => (list.length > 0 ? mesh.split(list) : undefined));
}

/** `x`, split as `wanted`. Unless it is so already, the result has memory of its own. */
export function resharded(where: string, name: string, x: Tensor, wanted: Sharding): Tensor {
  const sharding = shardingOf(wanted);
  if (describeSharding(x.sharding) === describeSharding(sharding)) return x.expand(x.shape);
  if (sharding && x.sharding && meshOf(sharding) !== meshOf(x.sharding))
    return temporaries(() => resharded(where, name, resharded(where, name, x, []), wanted));
  expectDivisible(where, name, x, wanted);
  return temporaries(() => {
    const shard = shardAs(x, wanted);
    const isOwn = shard.storage !== x.storage && !sharding;
    return wholeOf(isOwn ? shard.contiguous() : shard.clone(), sharding);
  });
}

/** `resharded`, to a sharding that a tensor of this shape has; with none, whole. */
export function splitAs(x: Tensor, sharding: Sharding | undefined): Tensor {
  return resharded('markSharding', 'the tensor', x, sharding ?? []);
}

/** `x` itself, or if it is sharded all of it, gathered. */
export function unsharded(x: Tensor): Tensor {
  return x.sharding ? splitAs(x, undefined) : x;
}
