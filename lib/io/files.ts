// Reading and writing files so that a failure names the file and destroys nothing.
import { randomBytes } from 'node:crypto';
import { open, realpath, rename, rm, stat, writeFile, type FileHandle } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { FlashtraceError } from '../backend/errors';
import { check } from '../core/checks';

export const PATH = check<string>(
  "a file's path",
  (value) => typeof value === 'string' && value !== '' && !value.includes('\0'),
);

/** How much of a tensor the host holds at a time. */
export const CHUNK_BYTES = 8 << 20;

export function badFile(path: string, reason: string, cause?: unknown): FlashtraceError {
  return new FlashtraceError('BAD_FILE', `${path} ${reason}`, { cause });
}

/** Turns the system's errors into ours. */
export async function accessing<T>(
  path: string,
  verb: 'read' | 'written',
  work: () => Promise<T>,
): Promise<T> {
  try {
    return await work();
  } catch (error) {
    if (!(error instanceof Error && 'syscall' in error)) throw error;
    throw badFile(path, `cannot be ${verb} (${error.message.split(',')[0]})`, error);
  }
}

export class InputFile {
  private constructor(
    readonly path: string,
    readonly size: number,
    private readonly handle: FileHandle,
  ) {}

  /** The file is open while `work` runs, so a save that replaces it meanwhile does not show. */
  static with<T>(path: string, work: (file: InputFile) => Promise<T>): Promise<T> {
    return accessing(path, 'read', async () => {
      // Opening a pipe would wait for ever.
      if (!(await stat(path)).isFile()) throw badFile(path, 'is not a regular file');
      const handle = await open(path);
      try {
        return await work(new InputFile(path, (await handle.stat()).size, handle));
      } finally {
        await handle.close();
      }
    });
  }

  async read(position: number, into: Uint8Array): Promise<Uint8Array> {
    for (let done = 0; done < into.length;) {
      const { bytesRead } = await this.handle.read(into, done, into.length - done, position + done);
      if (bytesRead === 0) throw badFile(this.path, 'was truncated while it was being read');
      done += bytesRead;
    }
    return into;
  }
}

/** A file's bytes, in order. It may end by returning others for the file's start, known only then. */
export type Contents = Iterator<Uint8Array, Uint8Array | void>;

export async function writeContents(handle: FileHandle, contents: Contents): Promise<void> {
  try {
    let next;
    while (!(next = contents.next()).done) await writeFile(handle, next.value);
    const start = next.value ?? new Uint8Array();
    for (let done = 0; done < start.length;)
      done += (await handle.write(start, done, start.length - done, done)).bytesWritten;
    await handle.sync();
  } finally {
    contents.return?.();
    await handle.close();
  }
}

/** `path` holds its old contents until all the new ones are on the disk. */
export function writeAtomically(path: string, contents: Contents): Promise<void> {
  return accessing(path, 'written', async () => {
    const old = await stat(path).catch(() => undefined);
    if (old && !old.isFile()) throw badFile(path, 'cannot be written: it is not a regular file');
    const target = old ? await realpath(path) : path;
    const draft = join(dirname(target), `.flashtrace-${randomBytes(6).toString('hex')}.tmp`);
    const handle = await open(draft, 'wx', old?.mode);
    try {
      await writeContents(handle, contents);
      await rename(draft, target);
    } catch (error) {
      await rm(draft, { force: true });
      throw error;
    }
  });
}
