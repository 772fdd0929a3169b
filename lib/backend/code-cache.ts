// Compiled images on disk, shared between processes. An entry is its own SHA-256 and then the image.
import { createHash, randomUUID } from 'node:crypto';
import {
  mkdirSync,
  readdirSync,
  readFileSync,
  renameSync,
  rmSync,
  statSync,
  utimesSync,
  writeFileSync,
} from 'node:fs';
import { homedir } from 'node:os';
import { join } from 'node:path';
import { warnOnce } from './errors';

const DIGEST_BYTES = 32;
const MAX_BYTES = 1 << 30;
/** An entry, or the temporary file of one that a killed process left. The folder may hold a user's files too. */
const OWN_NAME = /^[0-9a-f]{64}(\.[0-9a-f-]{36})?$/;

function folder(): string {
  const { FLASHTRACE_CACHE_DIR, XDG_CACHE_HOME } = process.env;
  return FLASHTRACE_CACHE_DIR || join(XDG_CACHE_HOME || join(homedir(), '.cache'), 'flashtrace');
}

/** It covers the key too, so that an entry under another's name is rejected. */
function digest(key: string, image: Uint8Array): Buffer {
  return createHash('sha256').update(key).update(image).digest();
}

/** Undefined for an entry that is missing or damaged. */
export function readImage(key: string): Uint8Array | undefined {
  const file = join(folder(), key);
  let image: Uint8Array | undefined;
  try {
    const entry = readFileSync(file);
    const rest = entry.subarray(DIGEST_BYTES);
    if (digest(key, rest).equals(entry.subarray(0, DIGEST_BYTES))) image = rest;
    utimesSync(file, new Date(), new Date());
  } catch {
    // A folder that cannot be written still serves what it has.
  }
  return image;
}

let hasEvicted = false;

/** Removes the least recently used entries past the limit, once in each process. */
function evict(): void {
  if (hasEvicted) return;
  hasEvicted = true;
  const entries = readdirSync(folder())
    .filter((name) => OWN_NAME.test(name))
    .flatMap((name) => {
      const stats = statSync(join(folder(), name), { throwIfNoEntry: false });
      return stats ? { name, bytes: stats.size, used: stats.mtimeMs } : [];
    });
  let total = 0;
  for (const { name, bytes } of entries.sort((a, b) => b.used - a.used))
    if ((total += bytes) > MAX_BYTES) rmSync(join(folder(), name), { force: true });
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
    evict();
  } catch (error) {
    warnOnce(
      'code cache',
      `Compiled kernels cannot be kept for later runs: ${(error as Error).message}. Set FLASHTRACE_CACHE_DIR to a folder that can be written`,
    );
  }
}
