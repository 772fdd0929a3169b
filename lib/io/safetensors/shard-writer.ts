// Writing a save's shards. A journal lists them, so that those of a replaced or killed save are removed.
import { existsSync, readdirSync, writeFileSync } from 'node:fs';
import { readFile, rm, utimes } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { type AtomicWrite } from '../atomic-write';
import { InputFile, writeContents, type Contents } from '../files';
import { createHidden, ignore, tempFilesIn, type TempFiles } from '../temp-files';
import { type Metadata } from './entries';
import { parseObject } from './header';
import { encodeIndex, isFileName, readIndex } from './shards';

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
