// Reads a checkpoint that has a file for each rank, for any mesh or for none.
import type { Device } from '../../backend/device';
import { describe } from '../../backend/errors';
import type { Shape } from '../../backend/view';
import type { Sharding } from '../../backend/world/mesh';
import { isPlainObject } from '../../core/checks';
import { scope } from '../../core/scope';
import { countOf, sameShape } from '../../core/shape';
import { wholeOf } from '../../core/shards';
import type { Tensor } from '../../core/tensor';
import { empty } from '../../ops/creation';
import { badFile, type InputFile } from '../files';
import type { Entry, Header } from '../safetensors/entries';
import { isSizes, parseObject, readHeader } from '../safetensors/header';
import { readTensors } from '../safetensors/load';
import { PLACEMENTS_KEY, SAVE_KEY, startOf, type Placement } from './rank-files';

/** A box of a tensor's elements. */
interface Region {
  readonly start: Shape;
  readonly size: Shape;
}

interface RankFile {
  readonly file: InputFile;
  readonly header: Header;
  readonly placements: ReadonlyMap<string, Placement & Region>;
}

function placementOf(path: string, { name, shape: size }: Entry, listed: Record<string, unknown>) {
  const given = Object.hasOwn(listed, name)
    ? listed[name]
    : { shape: size, start: size.map(() => 0) };
  const { shape, start } = isPlainObject(given) ? given : ({} as never);
  if (isSizes(shape) && isSizes(start) && [shape, start].every((x) => x.length === size.length))
    return { shape, start, size };
  throw badFile(
    path,
    `has a tensor ${describe(name)} whose placement is not valid: ${describe(given)}`,
  );
}

async function open(file: InputFile): Promise<RankFile> {
  const header = await readHeader(file);
  const listed = parseObject(
    file.path,
    'placements',
    Buffer.from(header.metadata[PLACEMENTS_KEY] ?? ''),
  );
  const placements = header.entries.map(
    (entry) => [entry.name, placementOf(file.path, entry, listed)] as const,
  );
  return { file, header, placements: new Map(placements) };
}

/** Whether equal boxes fill their tensor, each element once. */
function isTiling(shards: readonly (Placement & Region)[]): boolean {
  const [{ shape, size }] = shards;
  if (shards.length === 1) return sameShape(shape, size) && shards[0].start.every((at) => at === 0);
  const isOnGrid = (shard: Placement & Region): boolean =>
    sameShape(shard.shape, shape) &&
    sameShape(shard.size, size) &&
    shard.start.every((at, dim) => at % size[dim] === 0 && at + size[dim] <= shape[dim]);
  const distinct = new Set(shards.map(({ start }) => start.join())).size;
  return (
    shards.every(isOnGrid) &&
    distinct === shards.length &&
    distinct * countOf(size) === countOf(shape)
  );
}

function intersection(a: Region, b: Region): Region | undefined {
  const start = a.start.map((at, dim) => Math.max(at, b.start[dim]));
  const size = start.map(
    (at, dim) => Math.min(a.start[dim] + a.size[dim], b.start[dim] + b.size[dim]) - at,
  );
  return size.every((length) => length > 0) ? { start, size } : undefined;
}

/** `part` of a tensor that holds the region `held`. */
function viewOf(tensor: Tensor, held: Region, part: Region): Tensor {
  return part.size.reduce(
    (view, length, dim) => view.narrow(dim, part.start[dim] - held.start[dim], length),
    tensor,
  );
}

export class RankReader {
  private constructor(
    private readonly files: readonly RankFile[],
    /** Each tensor's whole shape. */
    readonly shapes: ReadonlyMap<string, Shape>,
    /** The names of those that were saved in several shards. */
    readonly split: ReadonlySet<string>,
  ) {}

  /** Checks that the files are those of one save, and that their shards fill every tensor. */
  static async open(index: string, inputs: readonly InputFile[]): Promise<RankReader> {
    const files: RankFile[] = [];
    const shards = new Map<string, (Placement & Region)[]>();
    for (const input of inputs) {
      const file = await open(input);
      if (file.header.metadata[SAVE_KEY] !== (files.at(0) ?? file).header.metadata[SAVE_KEY])
        throw badFile(input.path, `is from another save than ${inputs[0].path}`);
      files.push(file);
      for (const [name, shard] of file.placements)
        if (!shards.get(name)?.push(shard)) shards.set(name, [shard]);
    }
    for (const [name, own] of shards)
      if (!isTiling(own))
        throw badFile(index, `lists files whose shards do not fill ${describe(name)}`);
    const names = [...shards].filter(([, own]) => own.length > 1).map(([name]) => name);
    const shapes = new Map([...shards].map(([name, [{ shape }]]) => [name, shape]));
    return new RankReader(files, shapes, new Set(names));
  }

  /** Rank 0's, which has the manifest. */
  get metadata(): Header['metadata'] {
    return this.files[0].header.metadata;
  }

  /**
   * Gives this rank's shard of each tensor that is `wanted` with a sharding, and the whole of the others.
   * It reads only the saved shards that those overlap. Call it in a scope.
   */
  async read(
    wanted: ReadonlyMap<string, Sharding | undefined>,
    device: Device,
  ): Promise<Map<string, Tensor>> {
    const targets = new Map<string, Tensor>();
    const regions = new Map<string, Region>();
    for (const [name, sharding] of wanted) {
      const shape = this.shapes.get(name) as Shape;
      const size = shape.map((length, dim) => length / (sharding?.[dim]?.ranks.length ?? 1));
      regions.set(name, { start: startOf(shape, sharding), size });
    }
    for (const { file, header, placements } of this.files) {
      const filter = (name: string): boolean => wanted.has(name) && !targets.has(name);
      for (const [name, { dtype }] of await readTensors(file, header, { device: 'meta', filter }))
        targets.set(name, empty((regions.get(name) as Region).size, { dtype, device }));
      for (const entry of device === 'meta' ? [] : header.entries) {
        const [own, saved] = [regions.get(entry.name), placements.get(entry.name) as Region];
        const common = own && intersection(own, saved);
        if (!common) continue;
        await scope(async () => {
          const [[name, shard]] = await readTensors(
            file,
            { ...header, entries: [entry] },
            { device },
          );
          viewOf(targets.get(name) as Tensor, own, common).copy_(viewOf(shard, saved, common));
        });
      }
    }
    return new Map([...targets].map(([name, shard]) => [name, wholeOf(shard, wanted.get(name))]));
  }
}
