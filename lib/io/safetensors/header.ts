// The header of a safetensors file: its length in 8 bytes, then JSON that says where each tensor is.
import { badArgument, describe, formatShape } from '../../backend/errors';
import { check, isPlainObject, KINDS } from '../../core/checks';
import { countOf } from '../../core/shape';
import { badFile, type Input } from '../files';
import { readChecksums } from './checksums';
import { ENCODINGS } from './encodings';
import type { Entry, Header, Metadata } from './entries';

/** Room for some 130,000 tensors. It bounds an index too. */
export const MAX_HEADER_BYTES = 16 << 20;
export const METADATA_KEY = '__metadata__';
const LENGTH_BYTES = 8;

export const METADATA = check<Metadata>(
  'an object of strings',
  (value) => isPlainObject(value) && Object.values(value).every((text) => KINDS.string.test(text)),
);

/** Files that are often mistaken for safetensors, by its first bytes. */
const LOOKALIKES: readonly (readonly [string, string])[] = [
  ['version ', 'a Git LFS pointer. Fetch the real file with git lfs pull'],
  [
    'PK\x03\x04',
    'a zip archive, as torch.save writes. Convert it with safetensors.torch.save_file',
  ],
  ['\x80\x02\x8a', 'a pickle, as torch.save wrote. Convert it with safetensors.torch.save_file'],
  ['\x93NUMPY', 'a NumPy array. Read it with loadNpy'],
  ['GGUF', 'a GGUF file'],
  ['\x1f\x8b', 'compressed. Unpack it with gunzip'],
  ['<', 'a web page. Download the file itself'],
];

export function parseObject(
  path: string,
  what: string,
  bytes: Uint8Array,
): Record<string, unknown> {
  let value: unknown;
  try {
    value = JSON.parse(new TextDecoder('utf-8', { fatal: true }).decode(bytes));
  } catch (cause) {
    throw badFile(path, `has ${what} that is not JSON in UTF-8`, cause);
  }
  if (isPlainObject(value)) return value;
  throw badFile(path, `has ${what} that must be a JSON object, but is ${describe(value)}`);
}

export function isSizes(value: unknown): value is number[] {
  return Array.isArray(value) && value.every((size) => KINDS.size.test(size));
}

function parseEntry(path: string, name: string, value: unknown): Entry {
  const refuse = (reason: string): Error =>
    badFile(path, `has a tensor ${describe(name)} ${reason}`);
  const { dtype: code, shape, data_offsets: range } = isPlainObject(value) ? value : ({} as never);
  if (typeof code !== 'string' || !isSizes(shape) || !isSizes(range) || range.length !== 2)
    throw refuse(`that needs a dtype, a shape and two data_offsets, but is ${describe(value)}`);
  const [begin, end] = range;
  if (end < begin) throw refuse(`whose data_offsets run backwards: ${formatShape(range)}`);
  const size = ENCODINGS.get(code)?.bytes;
  if (size && countOf(shape) * size !== end - begin)
    throw refuse(`of ${end - begin} bytes, which is wrong for ${code} ${describe(shape)}`);
  return { name, code, shape, begin, end };
}

/** The tensors must fill the data exactly, so no header can ask for more memory than its file's size. */
function expectTiling(path: string, entries: readonly Entry[], dataBytes: number): void {
  let filled = 0;
  for (const { name, begin, end } of entries.toSorted(
    (a, b) => a.begin - b.begin || a.end - b.end,
  )) {
    if (begin !== filled) {
      const fault = begin < filled ? 'overlaps another' : 'follows a gap';
      throw badFile(path, `has a tensor ${describe(name)} that ${fault}`);
    }
    filled = end;
  }
  if (filled === dataBytes) return;
  const fault = filled > dataBytes ? 'is truncated' : 'goes on past its last tensor';
  throw badFile(
    path,
    `${fault}: its header lists ${filled} bytes of data, and it has ${dataBytes}`,
  );
}

async function readLength(file: Input): Promise<number> {
  const { path, size } = file;
  if (size < LENGTH_BYTES) throw badFile(path, `is truncated: it has only ${size} bytes`);
  const start = Buffer.alloc(LENGTH_BYTES);
  await file.read(0, start);
  const length = start.readBigUInt64LE();
  if (length > MAX_HEADER_BYTES) {
    const lookalike = LOOKALIKES.find(([magic]) => start.toString('latin1').startsWith(magic));
    const reason = lookalike
      ? `: it seems to be ${lookalike[1]}`
      : `, or its header is past the limit of ${MAX_HEADER_BYTES >> 20} MiB: it claims ${length} bytes`;
    throw badFile(path, `is not a safetensors file${reason}`);
  }
  if (length > size - LENGTH_BYTES)
    throw badFile(
      path,
      `is truncated: its header claims ${length} bytes, and it has ${size} in all`,
    );
  return Number(length);
}

export async function readHeader(file: Input, verify = true): Promise<Header> {
  const { path, size } = file;
  const length = await readLength(file);
  const fields = parseObject(
    path,
    'a header',
    await file.read(LENGTH_BYTES, new Uint8Array(length)),
  );
  const metadata = fields[METADATA_KEY] ?? {};
  if (!METADATA.test(metadata))
    throw badFile(
      path,
      `has metadata that must be ${METADATA.expected}, but is ${describe(metadata)}`,
    );
  const entries = Object.keys(fields)
    .filter((name) => name !== METADATA_KEY)
    .map((name) => parseEntry(path, name, fields[name]));
  const dataStart = LENGTH_BYTES + length;
  expectTiling(path, entries, size - dataStart);
  const checksums = verify ? readChecksums(path, { entries, metadata }) : new Map<string, string>();
  return { entries, metadata, dataStart, checksums };
}

/** Padded with spaces, so that the data is aligned for readers that map the file. */
export function encodeHeader(
  where: string,
  entries: readonly Entry[],
  metadata: Metadata,
): Uint8Array {
  const fields = entries.map(
    ({ name, code, shape, begin, end }) =>
      [name, { dtype: code, shape, data_offsets: [begin, end] }] as const,
  );
  const json = JSON.stringify({ [METADATA_KEY]: metadata, ...Object.fromEntries(fields) });
  const length = Math.ceil(Buffer.byteLength(json) / 8) * 8;
  if (length > MAX_HEADER_BYTES)
    throw badArgument(where, 'the names and metadata', `at most ${MAX_HEADER_BYTES} bytes`, length);
  const bytes = Buffer.alloc(LENGTH_BYTES + length, ' ');
  bytes.writeBigUInt64LE(BigInt(length));
  bytes.write(json, LENGTH_BYTES);
  return bytes;
}
