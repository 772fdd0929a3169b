// Compiled images on disk, shared between processes. An entry is its own SHA-256 and then the image.
import { createHash, randomUUID } from 'node:crypto';
import { mkdirSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs';
import { homedir } from 'node:os';
import { join } from 'node:path';
import { warnOnce } from './errors';

const DIGEST_BYTES = 32;

function folder(): string {
  const { FLASHTRACE_CACHE_DIR, XDG_CACHE_HOME } = process.env;
  return FLASHTRACE_CACHE_DIR || join(XDG_CACHE_HOME || join(homedir(), '.cache'), 'flashtrace');
}

/** It covers the key too, so that an entry under another's name is not believed. */
function digest(key: string, image: Uint8Array): Buffer {
  return createHash('sha256').update(key).update(image).digest();
}

/** Undefined for an entry that is missing or damaged. */
export function readImage(key: string): Uint8Array | undefined {
  try {
    const entry = readFileSync(join(folder(), key));
    const image = entry.subarray(DIGEST_BYTES);
    return digest(key, image).equals(entry.subarray(0, DIGEST_BYTES)) ? image : undefined;
  } catch {
    return undefined;
  }
}

/** A rename puts it in place whole, whoever else is writing or reading it. */
export function writeImage(key: string, image: Uint8Array): void {
  try {
    mkdirSync(folder(), { recursive: true, mode: 0o700 });
    const draft = join(folder(), `${key}.${randomUUID()}`);
    try {
      writeFileSync(draft, Buffer.concat([digest(key, image), image]));
      renameSync(draft, join(folder(), key));
    } finally {
      rmSync(draft, { force: true });
    }
  } catch (error) {
    warnOnce(
      'code cache',
      `Compiled kernels cannot be kept for later runs: ${(error as Error).message}. Set FLASHTRACE_CACHE_DIR to a folder that can be written`,
    );
  }
}
