// What a file's metadata says of its contents. docs/contributing/file-formats.md defines it.
import { createCipheriv } from 'node:crypto';
import { describe } from '../../backend/errors';
import { badFile } from '../files';
import type { Entry, Header, Metadata } from './entries';

const HEADER_KEY = 'flashtrace.checksum.gmac.header';
const TENSORS_KEY = 'flashtrace.checksum.gmac.tensors';
const DIGITS = 16;

/**
 * GMAC with a key and an IV of zeros: a polynomial hash, like a wide CRC. It is here to find damage,
 * and takes a small part of the time that a cryptographic hash would.
 */
export class Checksum {
  readonly #gmac = createCipheriv('aes-128-gcm', new Uint8Array(16), new Uint8Array(12));

  add(bytes: Uint8Array): this {
    this.#gmac.setAAD(bytes);
    return this;
  }

  finish(): string {
    this.#gmac.final();
    return this.#gmac.getAuthTag().toString('hex').slice(0, DIGITS);
  }
}

const sortedBy = <T>(items: readonly T[], key: (item: T) => string): T[] =>
  items.toSorted((a, b) => (key(a) < key(b) ? -1 : 1));

/** It leaves out order and offsets, so that another library may write the same contents again. */
function checksumOfHeader(entries: readonly Entry[], metadata: Metadata): string {
  const fields = Object.entries(metadata).filter(([key]) => key !== HEADER_KEY);
  const contents = [
    sortedBy(fields, ([key]) => key),
    sortedBy(entries, ({ name }) => name).map(({ name, code, shape }) => [name, code, shape]),
  ];
  return new Checksum().add(Buffer.from(JSON.stringify(contents))).finish();
}

/** It has the same length whichever of the tensors' `checksums` are known yet. */
export function withChecksums(
  metadata: Metadata,
  entries: readonly Entry[],
  checksums: ReadonlyMap<string, string>,
): Metadata {
  const ofTensors = sortedBy(entries, ({ name }) => name).map(
    ({ name }) => checksums.get(name) ?? '0'.repeat(DIGITS),
  );
  const marked = { ...metadata, [TENSORS_KEY]: ofTensors.join('') };
  return { ...marked, [HEADER_KEY]: checksumOfHeader(entries, marked) };
}

export function damaged(path: string, entry?: Entry): Error {
  const part = entry ? `the tensor ${describe(entry.name)}` : 'its header';
  return badFile(
    path,
    `has changed since it was saved: ${part} does not match its checksum. Restore it from a copy; load() with { verify: false } reads it as it is`,
  );
}

/** Checks the header, and gives each tensor's checksum. A file from elsewhere has none. */
export function readChecksums(
  path: string,
  { entries, metadata }: Pick<Header, 'entries' | 'metadata'>,
): Map<string, string> {
  if (!(HEADER_KEY in metadata || TENSORS_KEY in metadata)) return new Map();
  if (!(TENSORS_KEY in metadata) || metadata[HEADER_KEY] !== checksumOfHeader(entries, metadata))
    throw damaged(path);
  return new Map(
    sortedBy(entries, ({ name }) => name).map(({ name }, i) => [
      name,
      metadata[TENSORS_KEY].slice(i * DIGITS, (i + 1) * DIGITS),
    ]),
  );
}
