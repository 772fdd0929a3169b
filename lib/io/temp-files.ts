// The hidden temporary files of saves: their names, and removing those that killed saves have left.
import { createHash } from 'node:crypto';
import {
  existsSync,
  lstatSync,
  mkdirSync,
  readdirSync,
  readlinkSync,
  statSync,
  writeFileSync,
} from 'node:fs';
import { rm, rmdir } from 'node:fs/promises';
import { hostname } from 'node:os';
import { dirname, join } from 'node:path';
import { isMissing } from './files';

const HOUR = 3_600_000;

export const shortHash = (text: string): string =>
  createHash('sha256').update(text).digest('hex').slice(0, 8);

/** The same for processes that know each other's ids. */
export function thisMachine(): string {
  const namespace = '/proc/self/ns/pid';
  return shortHash(hostname() + (existsSync(namespace) ? readlinkSync(namespace) : ''));
}

function isRunning(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch (error) {
    return (error as NodeJS.ErrnoException).code !== 'ESRCH';
  }
}

/** In milliseconds. A complete temporary file has had its `mtime` set back. */
function idleTime(path: string, stamp: 'ctimeMs' | 'mtimeMs'): number {
  return Date.now() - (statSync(path, { throwIfNoEntry: false })?.[stamp] ?? Infinity);
}

/** Temporary files have a folder of their own, which is quick to list however many files are beside it. */
const tempFolder = (folder: string): string =>
  join(folder, `.flashtrace-${process.getuid?.() ?? 0}.tmp`);

/** Any save that ends removes the temporary folder if it is empty, so making it may take another try. */
export function createHidden(path: string, text: string, mode?: number): void {
  for (;;) {
    try {
      return writeFileSync(path, text, { mode });
    } catch (error) {
      if (!isMissing(error)) throw error;
    }
    try {
      mkdirSync(dirname(path));
    } catch (error) {
      const isTaken = (error as NodeJS.ErrnoException).code === 'EEXIST';
      if (!isTaken || lstatSync(dirname(path), { throwIfNoEntry: false })?.isSymbolicLink())
        throw error;
    }
  }
}

/** The hidden files of one save. `id` is TARGET-SEQUENCE-MACHINE-PID-TAG. */
export class TempFiles {
  readonly target: string;
  readonly sequence: number;
  readonly tag: string;
  private readonly machine: string;
  private readonly pid: number;

  /** What is to become the file. */
  readonly data: string;
  /** An empty file, which says that `data` is whole. */
  readonly mark: string;
  /** For an index: the shards that the save makes or replaces. */
  readonly journal: string;

  constructor(
    folder: string,
    readonly id: string,
  ) {
    const [target, sequence, machine, pid, tag] = id.split('-');
    [this.target, this.sequence, this.machine, this.pid, this.tag] = [
      target,
      +sequence,
      machine,
      +pid,
      tag,
    ];
    [this.data, this.mark, this.journal] = ['tmp', 'ready', 'shards'].map((kind) =>
      join(tempFolder(folder), `${id}.${kind}`),
    );
  }

  get isPending(): boolean {
    return existsSync(this.data);
  }

  /** A ready one is left for a while, since an earlier save may yet rename it. */
  get isAbandoned(): boolean {
    const idle = idleTime(this.data, 'ctimeMs');
    if (this.machine !== thisMachine()) return idle > HOUR;
    // After a day, the id is more likely another process's.
    if (isRunning(this.pid)) return idle > 24 * HOUR;
    return idle > HOUR || !existsSync(this.mark);
  }
}

const NAME = /^(\w{8}-\d{13}-\w{8}-\d+-\w{8})\.(?:tmp|ready|shards)$/;

/** The saves that have left any file in a folder, earliest first for each target. */
export function tempFilesIn(folder: string): TempFiles[] {
  let names: string[] = [];
  try {
    names = readdirSync(tempFolder(folder));
  } catch (error) {
    if (!isMissing(error)) throw error;
  }
  const ids = new Set(names.flatMap((name) => NAME.exec(name)?.[1] ?? []));
  return [...ids].sort().map((id) => new TempFiles(folder, id));
}

/** For what only tidies up, or what some file systems lack. */
export const ignore = (): void => undefined;

const searched = new Set<string>();

/** Release 0.1 left its temporary files beside their targets. Each folder is searched for them once. */
function legacyTempFiles(folder: string): string[] {
  if (searched.has(folder)) return [];
  searched.add(folder);
  return readdirSync(folder)
    .filter((name) => /^\.flashtrace-[0-9a-f]{12}\.tmp$/.test(name))
    .map((name) => join(folder, name))
    .filter((path) => idleTime(path, 'mtimeMs') > HOUR);
}

/** Removes what killed saves have left, but for their journals. */
export async function removeAbandoned(folder: string): Promise<void> {
  const over = tempFilesIn(folder).filter((temp) => !temp.isPending || temp.isAbandoned);
  for (const file of [
    ...legacyTempFiles(folder),
    ...over.flatMap(({ data, mark }) => [data, mark]),
  ])
    await rm(file, { force: true }).catch(ignore);
}

/** It stays if it holds anything. */
export function removeTempFolder(folder: string): Promise<void> {
  return rmdir(tempFolder(folder)).catch(ignore);
}
