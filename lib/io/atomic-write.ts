// Replacing a file while other saves, of any thread or process, do so too or are killed. No lock is
// taken, since a killed save would hold it for ever.
//
// When it is called, a save creates a hidden temporary file, named to sort after those of earlier saves,
// and marks it as ready once it is complete. It then takes the latest ready file, its own or another's,
// removes the earlier ones, and renames it onto the target. So an older save never replaces a newer one.
import { randomBytes } from 'node:crypto';
import { existsSync, realpathSync, statSync } from 'node:fs';
import { chmod, open, rename, rm, utimes, writeFile } from 'node:fs/promises';
import { basename, dirname } from 'node:path';
import { badFile, identityOf, isMissing } from './files';
import { createHidden, ignore, shortHash, TempFiles, tempFilesIn, thisMachine } from './temp-files';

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
