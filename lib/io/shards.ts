// Hugging Face's sharded layout: a JSON index, beside the files that it names.
import { existsSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { describe } from '../backend/errors';
import { badFile, InputFile, PATH, writeAtomically, type Contents } from './files';
import { MAX_HEADER_BYTES, METADATA, parseObject } from './header';

export function isIndex(path: string): boolean {
  return path.endsWith('.json');
}

/** The names of the tensors, by the path of their shard. */
export function readIndex(path: string): Promise<Map<string, Set<string>>> {
  return InputFile.with(path, async (file) => {
    if (file.size > MAX_HEADER_BYTES)
      throw badFile(path, `is past the limit of ${MAX_HEADER_BYTES >> 20} MiB for an index`);
    const index = parseObject(path, 'an index', await file.read(0, new Uint8Array(file.size)));
    if (!METADATA.test(index.weight_map))
      throw badFile(path, "is not an index: it needs a weight_map, from tensors' names to files");
    const shards = new Map<string, Set<string>>();
    for (const [name, shard] of Object.entries(index.weight_map)) {
      if (shard !== basename(shard) || !PATH.test(shard))
        throw badFile(
          path,
          `puts ${describe(name)} in ${describe(shard)}, which is not a file beside it`,
        );
      const shardPath = join(dirname(path), shard);
      shards.set(shardPath, (shards.get(shardPath) ?? new Set<string>()).add(name));
    }
    return shards;
  });
}

export interface Shard {
  readonly names: readonly string[];
  readonly bytes: number;
  readonly contents: Contents;
}

/** The usual names, or others where a file has one: the old shards must last until the new index is there. */
function freePaths(stem: string, count: number): string[] {
  const digits = (number: number): string => String(number).padStart(5, '0');
  for (let attempt = 0; ; attempt++) {
    const paths = Array.from(
      { length: count },
      (_, i) =>
        `${stem}-${digits(i + 1)}-of-${digits(count)}${attempt ? `.${attempt}` : ''}.safetensors`,
    );
    if (!paths.some(existsSync)) return paths;
  }
}

/** The index is written last, so `path` always leads to one whole set of shards. */
export async function writeShards(path: string, shards: readonly Shard[]): Promise<void> {
  const stem = join(dirname(path), basename(path).replace(/(\.safetensors)?(\.index)?\.json$/, ''));
  const old = existsSync(path) ? [...(await readIndex(path)).keys()] : [];
  const paths = freePaths(stem, shards.length);
  const index = {
    metadata: { total_size: shards.reduce((sum, { bytes }) => sum + bytes, 0) },
    weight_map: Object.fromEntries(
      shards.flatMap(({ names }, i) => names.map((name) => [name, basename(paths[i])])),
    ),
  };
  const text = Buffer.from(`${JSON.stringify(index, null, 2)}\n`);
  if (text.length > MAX_HEADER_BYTES)
    throw badFile(path, `would be past the limit of ${MAX_HEADER_BYTES >> 20} MiB for an index`);
  const remove = (files: string[]): Promise<unknown> =>
    Promise.all(files.map((file) => rm(file, { force: true })));
  try {
    for (const [i, { contents }] of shards.entries()) await writeAtomically(paths[i], contents);
    await writeAtomically(path, [text].values());
  } catch (error) {
    await remove(paths.filter(existsSync));
    throw error;
  }
  // Shards under another stem may belong to another index too.
  await remove(old.filter((file) => file.startsWith(`${stem}-`) && !paths.includes(file)));
}
