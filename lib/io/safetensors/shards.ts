// Hugging Face's sharded layout: a JSON index, beside the files that it names.
import { existsSync, readdirSync, writeFileSync } from 'node:fs';
import { readFile, rm, utimes } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { describe } from '../../backend/errors';
import { isPlainObject } from '../../core/checks';
import { type AtomicWrite } from '../atomic-write';
import { badFile, InputFile, PATH, writeContents, type Contents } from '../files';
import { createHidden, ignore, tempFilesIn, type TempFiles } from '../temp-files';
import { type Metadata } from './entries';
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

const isFileName = (name: unknown): name is string => PATH.test(name) && name === basename(name);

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

async function shardsOf(index: string): Promise<string[]> {
  return existsSync(index) ? [...(await InputFile.with(index, readIndex)).shards.keys()] : [];
}

const stemOf = (index: string): string =>
  basename(index).replace(/(\.safetensors)?(\.index)?\.json$/, '');

export interface Shard {
  readonly names: readonly string[];
  readonly bytes: number;
  readonly contents: Contents;
}

export function shardNames(index: string, count: number, tag?: string): string[] {
  const digits = (number: number): string => String(number).padStart(5, '0');
  const ending = `-of-${digits(count)}${tag ? `.${tag}` : ''}.safetensors`;
  return Array.from({ length: count }, (_, i) => `${stemOf(index)}-${digits(i + 1)}${ending}`);
}

/** A first save uses the usual names. Later ones add a tag, so that no shard is ever overwritten. */
function namesFor(atomic: AtomicWrite, count: number): string[] {
  const { target, folder, temp } = atomic;
  const usual = shardNames(target, count);
  const isFirst =
    atomic.concurrent().length === 1 &&
    ![target, ...usual.map((name) => join(folder, name))].some(existsSync);
  return isFirst ? usual : shardNames(target, count, temp.tag);
}

/** The shards that a save makes or replaces. When it is over, those that `index` does not list are removed. */
interface Journal {
  readonly index: string;
  readonly shards: readonly string[];
}

export function encodeIndex(path: string, index: object): Uint8Array {
  const text = Buffer.from(`${JSON.stringify(index, null, 2)}\n`);
  if (text.length <= MAX_HEADER_BYTES) return text;
  throw badFile(path, `would be past the limit of ${MAX_HEADER_BYTES >> 20} MiB for an index`);
}

/** Makes a save's journal, and its shards, empty. Gives their names. */
export async function reserveShards(atomic: AtomicWrite, count: number): Promise<string[]> {
  const { target, folder, temp } = atomic;
  const old = await shardsOf(target);
  const files = namesFor(atomic, count);
  const shards = [...old, ...files];
  const journal = JSON.stringify({ index: basename(target), shards });
  createHidden(temp.journal, journal);
  // All are made now, so that none can appear after a later save has cleared up for this one.
  for (const file of files) writeFileSync(join(folder, file), '', { flag: 'wx' });
  if (!temp.isPending) createHidden(temp.journal, journal);
  return files;
}

/** Fills the shards, and then the temporary file of their index. */
export async function writeShards(
  atomic: AtomicWrite,
  shards: readonly Shard[],
  metadata: Metadata,
): Promise<void> {
  const { target, folder, temp } = atomic;
  const files = await reserveShards(atomic, shards.length);
  const index = {
    metadata: { total_size: shards.reduce((sum, { bytes }) => sum + bytes, 0), ...metadata },
    weight_map: Object.fromEntries(
      shards.flatMap(({ names }, i) => names.map((name) => [name, files[i]])),
    ),
  };
  const text = encodeIndex(target, index);
  for (const [i, { contents }] of shards.entries()) {
    await writeContents(join(folder, files[i]), contents);
    // To other machines, this shows that the save is alive.
    await utimes(temp.data, new Date(), new Date()).catch(ignore);
  }
  await writeContents(temp.data, [text].values());
}

/** A journal that was cut short has no shards yet. */
async function readJournal({ journal }: TempFiles): Promise<Journal | undefined> {
  const text = await readFile(journal, 'utf8');
  if (!text.endsWith('}')) return undefined;
  const { index, shards } = parseObject(journal, 'a journal', Buffer.from(text));
  const isValid = isFileName(index) && Array.isArray(shards) && shards.every(isFileName);
  return isValid ? { index, shards } : undefined;
}

/** Removes a finished save's spare shards. Gives whether its index still has others of them. */
async function removeSpare(folder: string, { index, shards }: Journal): Promise<boolean> {
  const current = new Set(await shardsOf(join(folder, index)));
  // Shards under another stem may belong to another index, and so may those of a copied index.
  const spare = new Set(
    shards.filter((shard) => !current.has(shard) && shard.startsWith(`${stemOf(index)}-`)),
  );
  const isOtherIndex = (name: string): boolean => name.endsWith('.index.json') && name !== index;
  for (const other of spare.size > 0 ? readdirSync(folder).filter(isOtherIndex) : [])
    for (const shard of await shardsOf(join(folder, other)).catch(() => [])) spare.delete(shard);
  for (const shard of spare) await rm(join(folder, shard), { force: true });
  return shards.some((shard) => current.has(shard));
}

/** Clears up after the sharded saves in a folder that have ended, well or not. */
export async function removeSpareShards(folder: string): Promise<void> {
  const clear = async (temp: TempFiles): Promise<void> => {
    const hasConcurrentSave = tempFilesIn(folder).some(
      (other) => other.target === temp.target && other.isPending,
    );
    const journal = await readJournal(temp);
    const isInUse = journal && (await removeSpare(folder, journal));
    // A save that began before this one's index was there does not know its shards.
    if (!(isInUse && hasConcurrentSave)) await rm(temp.journal, { force: true });
  };
  for (const temp of tempFilesIn(folder))
    if (!temp.isPending && existsSync(temp.journal)) await clear(temp).catch(ignore);
}
