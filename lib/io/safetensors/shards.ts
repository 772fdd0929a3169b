// Hugging Face's sharded layout: a JSON index, beside the files that it names.
import { basename } from 'node:path';
import { describe } from '../../backend/errors';
import { isPlainObject } from '../../core/checks';
import { badFile, InputFile, PATH } from '../files';
import { MAX_HEADER_BYTES, METADATA, parseObject } from './header';

export function isIndex(path: string): boolean {
  return path.endsWith('.json');
}

/** In place of a `weight_map`, for a checkpoint that has a file for each rank. */
export const RANK_FILES = 'flashtrace.rank_files';

export interface Index {
  /** The names of the tensors, by the name of their shard. */
  readonly shards: ReadonlyMap<string, ReadonlySet<string>>;
  readonly metadata: Readonly<Record<string, unknown>>;
  /** Whether each shard is a rank's file. The index then names no tensors. */
  readonly isByRank?: boolean;
}

export const isFileName = (name: unknown): name is string =>
  PATH.test(name) && name === basename(name);

export async function readIndex(file: InputFile): Promise<Index> {
  const { path, size } = file;
  if (size > MAX_HEADER_BYTES)
    throw badFile(path, `is past the limit of ${MAX_HEADER_BYTES >> 20} MiB for an index`);
  const index = parseObject(path, 'an index', await file.read(0, new Uint8Array(size)));
  const files = index[RANK_FILES];
  if (Array.isArray(files) && files.length > 0 && files.every(isFileName))
    return {
      shards: new Map(files.map((name) => [name, new Set()])),
      metadata: {},
      isByRank: true,
    };
  if (!METADATA.test(index.weight_map))
    throw badFile(path, "is not an index: it needs a weight_map, from tensors' names to files");
  const shards = new Map<string, Set<string>>();
  for (const [name, shard] of Object.entries(index.weight_map)) {
    if (!isFileName(shard))
      throw badFile(
        path,
        `puts ${describe(name)} in ${describe(shard)}, which is not a file beside it`,
      );
    shards.set(shard, (shards.get(shard) ?? new Set<string>()).add(name));
  }
  return { shards, metadata: isPlainObject(index.metadata) ? index.metadata : {} };
}

export function encodeIndex(path: string, index: object): Uint8Array {
  const text = Buffer.from(`${JSON.stringify(index, null, 2)}\n`);
  if (text.length <= MAX_HEADER_BYTES) return text;
  throw badFile(path, `would be past the limit of ${MAX_HEADER_BYTES >> 20} MiB for an index`);
}
