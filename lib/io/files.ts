// Reading and writing files so that a failure names the file.
import type { BigIntStats } from 'node:fs';
import { open, stat, writeFile, type FileHandle } from 'node:fs/promises';
import { fileURLToPath } from 'node:url';
import { isAnyArrayBuffer } from 'node:util/types';
import { badArgument, FlashtraceError } from '../backend/errors';
import { check, expect } from '../core/checks';

export const PATH = check<string>(
  "a file's path",
  (value) => typeof value === 'string' && value !== '' && !value.includes('\0'),
);

/** A path, or a `file:` URL. The URL's type is spelled out, so that the package's types do not need Node's. */
export type FileLocation = string | { readonly href: string };

/** A file, or its bytes. */
export type InputSource = FileLocation | ArrayBufferView | ArrayBufferLike;

export function pathOf(where: string, given: unknown): string {
  if (!(given instanceof URL) && !(typeof given === 'string' && given.startsWith('file://')))
    return expect(where, 'path', given, PATH);
  let path;
  try {
    path = fileURLToPath(given);
  } catch {
    throw badArgument(where, 'path', "a file's path, or the URL of a local file", String(given));
  }
  return expect(where, 'path', path, PATH);
}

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

export const isMissing = (error: unknown): boolean =>
  (error as Partial<NodeJS.ErrnoException> | undefined)?.code === 'ENOENT';

/** @internal It differs once a path leads to another file. */
export const identityOf = (stats: BigIntStats | undefined): string | undefined =>
  stats && `${stats.ino} ${stats.mtimeNs}`;

/** Bytes to read from. `path` names them in errors. */
export type Input = Pick<InputFile, 'path' | 'size' | 'read'>;

/** Undefined for what is not bytes. */
export function inMemory(source: unknown): Input | undefined {
  const view = isAnyArrayBuffer(source) ? new Uint8Array(source) : source;
  if (!ArrayBuffer.isView(view)) return undefined;
  const bytes = new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
  const path = 'the buffer';
  return {
    path,
    size: bytes.length,
    read(position, into) {
      if (position + into.length > bytes.length)
        throw badFile(path, 'shrank while it was being read');
      into.set(bytes.subarray(position, position + into.length));
      return Promise.resolve(into);
    },
  };
}

/** While it is open, a save that replaces or removes it does not show. */
export class InputFile {
  readonly size: number;

  private constructor(
    readonly path: string,
    private readonly stats: BigIntStats,
    private readonly handle: FileHandle,
  ) {
    this.size = Number(stats.size);
  }

  static open(path: string): Promise<InputFile> {
    return accessing(path, 'read', async () => {
      // Opening a pipe would wait for ever.
      if (!(await stat(path)).isFile()) throw badFile(path, 'is not a regular file');
      const handle = await open(path);
      return new InputFile(path, await handle.stat({ bigint: true }), handle);
    });
  }

  static async with<T>(path: string, work: (file: InputFile) => Promise<T>): Promise<T> {
    const file = await InputFile.open(path);
    try {
      return await work(file);
    } finally {
      await file.close();
    }
  }

  close(): Promise<void> {
    return this.handle.close();
  }

  async isReplaced(): Promise<boolean> {
    const now = await accessing(this.path, 'read', () => stat(this.path, { bigint: true }));
    return identityOf(now) !== identityOf(this.stats);
  }

  async read(position: number, into: Uint8Array): Promise<Uint8Array> {
    for (let done = 0; done < into.length;) {
      const { bytesRead } = await accessing(this.path, 'read', () =>
        this.handle.read(into, done, into.length - done, position + done),
      );
      if (bytesRead === 0) throw badFile(this.path, 'was truncated while it was being read');
      done += bytesRead;
    }
    return into;
  }
}

/** A file's bytes, in order. It may end by returning others for the file's start, known only then. */
export type Contents = Iterator<Uint8Array, Uint8Array | void>;

/** Fills an empty file that exists, and flushes it to the disk. */
export async function writeContents(path: string, contents: Contents): Promise<void> {
  const handle = await open(path, 'r+');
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
