// Replacing a file while other saves, of any thread or process, do so too or are killed. No lock is
// taken, since a killed save would hold it for ever.
//
// When it is called, a save creates a hidden temporary file, named to sort after those of earlier saves,
// and marks it as ready once it is complete. It then takes the latest ready file, its own or another's,
// removes the earlier ones, and renames it onto the target. So an older save never replaces a newer one.
import { createHash, randomBytes } from 'node:crypto';
import {
  existsSync,
  lstatSync,
  mkdirSync,
  readdirSync,
  readlinkSync,
  realpathSync,
  statSync,
  writeFileSync,
} from 'node:fs';
import { chmod, open, rename, rm, rmdir, utimes, writeFile } from 'node:fs/promises';
import { hostname } from 'node:os';
import { basename, dirname, join } from 'node:path';
import { badFile, identityOf, isMissing } from './files';

const HOUR = 3_600_000;

const shortHash = (text: string): string =>
  createHash('sha256').update(text).digest('hex').slice(0, 8);

/** The same for processes that know each other's ids. */
function thisMachine(): string {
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

let lastCall = 0;

/** One save to a path. The constructor is synchronous, so saves are ordered as their calls are. */
export class AtomicWrite {
  readonly target: string;
  readonly folder: string;
  readonly temp: TempFiles;
  /** In milliseconds. It becomes the file's time, so that files compare as their calls do. */
  readonly calledAt = (lastCall = Math.max(Date.now(), lastCall + 0.01));
  private readonly old: { identity: string | undefined; mode: number | undefined };

  constructor(
    private readonly path: string,
    followsLinks: boolean,
  ) {
    const old = statSync(path, { throwIfNoEntry: false, bigint: true });
    if (old && !old.isFile()) throw badFile(path, 'cannot be written: it is not a regular file');
    this.old = { identity: identityOf(old), mode: old && Number(old.mode) & 0o777 };
    this.target = old && followsLinks ? realpathSync(path) : path;
    this.folder = dirname(this.target);

    const target = shortHash(basename(this.target));
    const earlier = tempFilesIn(this.folder).filter((temp) => temp.target === target);
    const sequence = Math.max(Date.now(), (earlier.at(-1)?.sequence ?? 0) + 1);
    const fields = [target, String(sequence).padStart(13, '0'), thisMachine(), process.pid];
    this.temp = new TempFiles(this.folder, [...fields, randomBytes(4).toString('hex')].join('-'));
    createHidden(this.temp.data, '', (this.old.mode ?? 0o666) | 0o600);
  }

  /** The saves under way to this path, this one among them. */
  concurrent(): TempFiles[] {
    return tempFilesIn(this.folder).filter(({ target }) => target === this.temp.target);
  }

  /** `write` fills the temporary file. When this returns, the path holds that, or a later save's contents. */
  async complete(write: () => Promise<void>): Promise<void> {
    const { data, mark } = this.temp;
    try {
      try {
        await write();
        if (this.old.mode !== undefined) await chmod(data, this.old.mode).catch(ignore);
        await utimes(data, this.calledAt / 1000, this.calledAt / 1000).catch(ignore);
        await writeFile(mark, '');
      } catch (error) {
        // A later save has removed this one's files.
        if (!isMissing(error) || this.temp.isPending) throw error;
      }
      if (!(await this.renameLatest())) this.expectReplaced();
      await syncFolder(this.folder).catch(ignore);
    } finally {
      for (const file of [data, mark]) await rm(file, { force: true });
    }
  }

  /** False if another save has already done the rename. */
  private async renameLatest(): Promise<boolean> {
    for (;;) {
      const concurrent = this.concurrent();
      const isReady = (temp: TempFiles): boolean =>
        temp.isPending && (temp.id === this.temp.id || existsSync(temp.mark));
      const at = concurrent.findLastIndex((temp) => temp.id >= this.temp.id && isReady(temp));
      if (at < 0) return false;
      for (const { data } of concurrent.slice(0, at)) await rm(data, { force: true });
      try {
        await rename(concurrent[at].data, this.target);
        return true;
      } catch (error) {
        if (!isMissing(error)) throw error;
      }
    }
  }

  private expectReplaced(): void {
    const now = identityOf(statSync(this.target, { throwIfNoEntry: false, bigint: true }));
    if (now === undefined || now === this.old.identity)
      throw badFile(this.path, 'was not written: something removed its temporary file');
  }
}

/** A rename lasts through a loss of power only once its folder is on the disk. */
async function syncFolder(folder: string): Promise<void> {
  const handle = await open(folder);
  try {
    await handle.sync();
  } finally {
    await handle.close();
  }
}
