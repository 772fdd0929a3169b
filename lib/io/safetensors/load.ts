import { stat } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import type { Device } from '../../backend/device';
import { describe } from '../../backend/errors';
import { BYTES, FLOAT8, MAX_RANK } from '../../backend/view';
import { check, KINDS, oneOf, readOptions } from '../../core/checks';
import { isFloating } from '../../core/dtype';
import { breakGraph } from '../../core/mode';
import { scope } from '../../core/scope';
import { countOf } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import type { StateDict } from '../../nn/state';
import { empty } from '../../ops/creation';
import {
  accessing,
  badFile,
  CHUNK_BYTES,
  inMemory,
  InputFile,
  pathOf,
  type Input,
  type InputSource,
} from '../files';
import { piecesOf } from '../read-ahead';
import { Checksum, damaged } from './checksums';
import { CODES, ENCODINGS, type Encoding } from './encodings';
import { type Entry, type Header } from './entries';
import { modelIn } from './folders';
import { readHeader } from './header';
import { isIndex, readIndex, type Index } from './shards';

export interface LoadOptions {
  /** With `'meta'`, only the headers are read. */
  device?: Device;
  /** For the floating tensors. */
  dtype?: 'float32' | 'float16' | 'bfloat16';
  /** Gives `F8_E4M3` tensors as float8_e4m3, whatever `dtype` is, and not as bfloat16. */
  keepFloat8?: boolean;
  /** Gives `U8` and `I8` tensors as uint8 and int8, and not as int32. */
  keepInt8?: boolean;
  /** Which tensors to load. */
  filter?: (name: string) => boolean;
  /** False reads a file that does not match its checksums, to save what is left of it. */
  verify?: boolean;
}

export const LOAD_OPTIONS = {
  device: KINDS.device,
  dtype: oneOf('float32', 'float16', 'bfloat16'),
  keepFloat8: KINDS.boolean,
  keepInt8: KINDS.boolean,
  verify: KINDS.boolean,
  filter: check<(name: string) => boolean>('a function', (value) => typeof value === 'function'),
};

function unloadable(path: string, { name, isOnly }: Entry, reason: string): Error {
  if (isOnly) return badFile(path, `has an array ${reason}`);
  return badFile(
    path,
    `has a tensor ${describe(name)} ${reason}. The option filter can leave it out`,
  );
}

function encodingOf(path: string, entry: Entry, { keepFloat8, keepInt8 }: LoadOptions): Encoding {
  const { code, shape } = entry;
  const encoding = ENCODINGS.get(code);
  if (!encoding)
    throw unloadable(
      path,
      entry,
      `of type ${describe(code)}, and only ${[...ENCODINGS.keys()].join(', ')} load`,
    );
  if (shape.length > MAX_RANK || countOf(shape.map((size) => size || 1)) > 2 ** 50)
    throw unloadable(
      path,
      entry,
      `of shape ${describe(shape)}, past ${MAX_RANK} dims or 2^50 elements`,
    );
  if (keepInt8 && code === CODES.uint8) return { bytes: 1, dtype: 'uint8' };
  if (keepInt8 && code === CODES.int8) return { bytes: 1, dtype: 'int8' };
  return keepFloat8 && code === CODES[FLOAT8] ? { bytes: 1, dtype: FLOAT8 } : encoding;
}

/** Makes tensors as it goes, so call it in a scope. */
export async function readTensors(
  file: Input,
  { entries, dataStart, checksums }: Header,
  options: LoadOptions,
): Promise<[string, Tensor][]> {
  const { device, dtype, filter } = options;
  const wanted = entries.filter(({ name }) => !filter || filter(name));
  const encodings = wanted.map((entry) => encodingOf(file.path, entry, options));
  const ranges = wanted.map(({ begin, end }) => ({
    begin: dataStart + begin,
    end: dataStart + end,
  }));
  const pieces = piecesOf(file, ranges, device);
  const tensors: [string, Tensor][] = [];
  for (const [i, entry] of wanted.entries()) {
    const { bytes, dtype: own, decode } = encodings[i];
    const refuse = (value: number | bigint): never => {
      throw unloadable(
        file.path,
        entry,
        `of type ${entry.code} that holds ${value}, which does not fit ${own}`,
      );
    };
    using tensor = empty(entry.shape, { dtype: own, device });
    const checksum = checksums.has(entry.name) && device !== 'meta' ? new Checksum() : undefined;
    for (let at = entry.begin; at < entry.end && device !== 'meta'; at += CHUNK_BYTES) {
      const chunk = (await pieces.next()).value as Uint8Array;
      checksum?.add(chunk);
      const values = decode?.(chunk.buffer, chunk.length / bytes, refuse) ?? chunk;
      tensor.storage.write(((at - entry.begin) / bytes) * BYTES[own], values);
    }
    if (checksum && checksum.finish() !== checksums.get(entry.name))
      throw damaged(file.path, entry);
    tensors.push([entry.name, tensor.to(dtype && isFloating(own) ? dtype : own)]);
  }
  return tensors;
}

/** The part of a shard's header that the index puts there. */
async function listedIn(
  file: InputFile,
  names: ReadonlySet<string>,
  index: string,
  { verify }: LoadOptions,
): Promise<Header> {
  const header = await readHeader(file, verify);
  const present = new Set(header.entries.map(({ name }) => name));
  const absent = [...names].find((name) => !present.has(name));
  if (absent !== undefined)
    throw badFile(file.path, `lacks the tensor ${describe(absent)}, which ${index} puts there`);
  return { ...header, entries: header.entries.filter(({ name }) => names.has(name)) };
}

/**
 * Gives `work` an index and all its shards, open, so that no save can take one away. Where one already
 * has, it starts again from the new index.
 */
export async function withShards<T>(
  path: string,
  work: (index: Index, files: readonly InputFile[]) => Promise<T>,
): Promise<T> {
  const done = await InputFile.with(path, async (input) => {
    const index = await readIndex(input);
    const files: InputFile[] = [];
    try {
      try {
        for (const shard of index.shards.keys())
          files.push(await InputFile.open(join(dirname(path), shard)));
      } catch (error) {
        if (await input.isReplaced()) return undefined;
        throw error;
      }
      return { result: await work(index, files) };
    } finally {
      for (const file of files) await file.close();
    }
  });
  return done ? done.result : withShards(path, work);
}

function readShards(path: string, options: LoadOptions): Promise<[string, Tensor][]> {
  return withShards(path, async ({ shards, isByRank }, files) => {
    if (isByRank)
      throw badFile(
        path,
        'is a checkpoint with a file for each rank. Read it with readCheckpoint()',
      );
    // A bad last shard should not cost the time to read all the others.
    const headers: Header[] = [];
    for (const [i, names] of [...shards.values()].entries())
      headers.push(await listedIn(files[i], names, path, options));
    const tensors: [string, Tensor][][] = [];
    for (const [i, file] of files.entries())
      tensors.push(await readTensors(file, headers[i], options));
    return tensors.flat();
  });
}

async function readWhole(file: Input, options: LoadOptions): Promise<[string, Tensor][]> {
  return readTensors(file, await readHeader(file, options.verify), options);
}

function readAll(path: string, options: LoadOptions): Promise<[string, Tensor][]> {
  if (isIndex(path)) return readShards(path, options);
  return InputFile.with(path, (file) => readWhole(file, options));
}

/**
 * Reads tensors from a safetensors file or its bytes, an index of shards, or a folder that has
 * `model.safetensors` or `model.safetensors.index.json`. If a folder has both, it reads the one
 * that was saved last, or asks for a file's path when it cannot tell. Data moves 8 MiB at a time,
 * so loading to a GPU needs no whole copy in host memory.
 *
 * | in the file | loads as |
 * | --- | --- |
 * | `F32`, `F16`, `BF16`, `I32`, `BOOL` | the same |
 * | `F64` | float32, unless a finite value would overflow |
 * | `F8_E4M3`, `F8_E5M2` | bfloat16, exactly |
 * | `I64`, `U64`, `U32`, `I16`, `U16`, `I8`, `U8` | int32, if every value fits |
 *
 * Any other tensor, or one of more than 8 dims, is refused by name, and `filter` can leave it out.
 * The scales of a quantised model load like other tensors, and are not applied.
 *
 * A file that is truncated, inconsistent or different from its checksums is a `BAD_FILE` error. So
 * is a header or an index of more than 16 MiB, which is room for some 130,000 tensors.
 */
export async function load(source: InputSource, options?: LoadOptions): Promise<StateDict> {
  breakGraph('load');
  const read = readOptions('load', options, LOAD_OPTIONS);
  const bytes = inMemory(source);
  if (bytes) return Object.fromEntries(await scope(() => readWhole(bytes, read)));
  const path = pathOf('load', source);
  const found = await accessing(path, 'read', async () =>
    (await stat(path)).isDirectory() ? modelIn(path) : path,
  );
  return Object.fromEntries(await scope(() => readAll(found, read)));
}
