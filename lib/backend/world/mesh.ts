// The world's ranks as a grid, and the ways to split a tensor over it.
import type { Ranks } from './collective';

/** For each dim of a tensor: the mesh axis that splits it, several (the first is outermost), or null. */
export type PartitionSpec = readonly (string | readonly string[] | null)[];

/** The division of one dim among the ranks that differ from this one only along `axes`. */
export interface Split {
  readonly mesh: Mesh;
  readonly axes: readonly string[];
  readonly ranks: Ranks;
  /** This rank's place in `ranks`. */
  readonly index: number;
  /** Whether it only saves memory, so that an op may gather the dim in place of refusing it. */
  readonly stored: boolean;
}

/** The ranks in row-major order, so neighbours differ along the last axis. Make one with `mesh`. */
export class Mesh {
  /** The size of each axis, by name. */
  readonly shape: Readonly<Record<string, number>>;
  /** This rank's place along each axis. */
  readonly coordinates: Readonly<Record<string, number>>;
  readonly #rank: number;
  readonly #strides = new Map<string, number>();
  readonly #splits = new Map<string, Split>();

  /** @internal */
  constructor(shape: Readonly<Record<string, number>>, rank: number) {
    this.shape = Object.freeze({ ...shape });
    this.#rank = rank;
    let stride = 1;
    for (const axis of Object.keys(shape).reverse()) {
      this.#strides.set(axis, stride);
      stride *= shape[axis];
    }
    const places = Object.keys(shape).map((axis) => [axis, this.split([axis]).index] as const);
    this.coordinates = Object.freeze(Object.fromEntries(places));
    Object.freeze(this);
  }

  /** @internal Equal arguments give the same object. */
  split(axes: readonly string[], stored = false): Split {
    const key = JSON.stringify([axes, stored]);
    let split = this.#splits.get(key);
    if (split) return split;
    let ranks = [this.#rank];
    for (const axis of axes) {
      const [length, stride] = [this.shape[axis], this.#strides.get(axis) as number];
      const own = Math.floor(this.#rank / stride) % length;
      ranks = ranks.flatMap((rank) => Array.from({ length }, (_, i) => rank + (i - own) * stride));
    }
    split = { mesh: this, axes: [...axes], ranks, index: ranks.indexOf(this.#rank), stored };
    this.#splits.set(key, split);
    return split;
  }

  toJSON(): Record<string, number> {
    return { ...this.shape };
  }
}

export function sameSplit(a: Split | undefined, b: Split | undefined): boolean {
  return a?.mesh.split(a.axes) === b?.mesh.split(b.axes);
}

export function describeSplit({ axes }: Split): string {
  return axes.map((axis) => `'${axis}'`).join(' and ');
}

/** A split or none for each dim, of which at least one is split. */
export type Sharding = readonly (Split | undefined)[];

export function shardingOf(splits: Sharding): Sharding | undefined {
  return splits.some(Boolean) ? splits : undefined;
}

export function meshOf(sharding: Sharding | undefined): Mesh | undefined {
  return sharding?.find(Boolean)?.mesh;
}

export function axesOf(splits: Sharding | undefined): string[] {
  return splits?.flatMap((split) => split?.axes ?? []) ?? [];
}

export function specOf(sharding: Sharding): PartitionSpec {
  return sharding.map((split) =>
    split ? (split.axes.length > 1 ? [...split.axes] : split.axes[0]) : null,
  );
}

/** Readable, and equal for equal shardings only. Empty for none. */
export function describeSharding(sharding: Sharding | undefined): string {
  if (!sharding) return '';
  const stored = sharding.findIndex((split) => split?.stored);
  const gathered = stored < 0 ? '' : `, with dim ${stored} gathered for use`;
  return `, sharded ${JSON.stringify(specOf(sharding))} over ${JSON.stringify(meshOf(sharding))}${gathered}`;
}
