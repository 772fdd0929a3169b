// NumPy's file of one array: a magic string, a version, a header that is a Python dict, and the data.
import { describe } from '../backend/errors';
import type { DType } from '../backend/view';
import { expectTensor, KINDS, readOptions } from '../core/checks';
import { breakGraph, noGrad } from '../core/mode';
import { scope } from '../core/scope';
import { countOf } from '../core/shape';
import type { Tensor } from '../core/tensor';
import {
  badFile,
  inMemory,
  InputFile,
  pathOf,
  writeContents,
  type FileLocation,
  type Input,
  type InputSource,
} from './files';
import { ENCODINGS } from './safetensors/encodings';
import { LOAD_OPTIONS, readTensors, type LoadOptions } from './safetensors/load';
import { chunksOf, writeAtomically, type SavedTensor } from './tensor-writer';

const MAGIC = '\x93NUMPY';
/** NumPy's own limit is 10,000. */
const MAX_HEADER_BYTES = 1 << 16;

/** The safetensors type of each of NumPy's. */
const CODES: ReadonlyMap<string, string> = new Map([
  ['b1', 'BOOL'],
  ...[2, 4, 8].map((bytes) => [`f${bytes}`, `F${8 * bytes}`] as const),
  ...[1, 2, 4, 8].map((bytes) => [`i${bytes}`, `I${8 * bytes}`] as const),
  ...[1, 2, 4, 8].map((bytes) => [`u${bytes}`, `U${8 * bytes}`] as const),
]);

const DESCRIPTIONS: Partial<Record<DType, string>> = {
  float32: '<f4',
  float16: '<f2',
  int32: '<i4',
  bool: '|b1',
  uint8: '|u1',
  int8: '|i1',
};

async function readText(file: Input): Promise<{ text: string; dataStart: number }> {
  const start = Buffer.alloc(12);
  await file.read(0, start.subarray(0, file.size));
  if (start.toString('latin1', 0, MAGIC.length) !== MAGIC) {
    const isArchive = start.toString('latin1').startsWith('PK');
    throw badFile(
      file.path,
      `is not a .npy file${isArchive ? ': it seems to be an .npz archive. Unzip it' : ''}`,
    );
  }
  const version = start[MAGIC.length];
  if (version < 1 || version > 3)
    throw badFile(file.path, `is of version ${version}, and only 1 to 3 load`);
  const [textStart, length] =
    version === 1 ? [10, start.readUInt16LE(8)] : [12, start.readUInt32LE(8)];
  if (length > MAX_HEADER_BYTES || textStart + length > file.size)
    throw badFile(file.path, `has a header that claims ${length} bytes, and ${file.size} in all`);
  const text = Buffer.alloc(length);
  await file.read(textStart, text);
  return { text: text.toString('latin1'), dataStart: textStart + length };
}

function parseHeader(path: string, text: string) {
  const field = (name: string, value: RegExp): string | undefined =>
    new RegExp(`['"]${name}['"]\\s*:\\s*${value.source}`).exec(text)?.[1];
  const [order, sizes] = [
    field('fortran_order', /(True|False)/),
    field('shape', /\(([\d\s,L]*)\)/),
  ];
  const shape = sizes?.match(/\d+/g)?.map(Number) ?? [];
  if (order === undefined || sizes === undefined || !shape.every((size) => KINDS.size.test(size)))
    throw badFile(path, `has a header that is not valid: ${describe(text.trim())}`);
  const description = field('descr', /['"]([^'"]*)['"]/) ?? 'a structure';
  const code = CODES.get(description.replace(/^[<>|=]/, ''));
  if (!code)
    throw badFile(
      path,
      `has the dtype ${describe(description)}, and only floats, integers and bool load`,
    );
  return { code, shape, isColumnMajor: order === 'True', isBigEndian: description.startsWith('>') };
}

/** Reverses the bytes of each element as it is read. */
function swapping(file: Input, bytes: number): Input {
  const swap = bytes === 2 ? 'swap16' : bytes === 4 ? 'swap32' : 'swap64';
  return {
    path: file.path,
    size: file.size,
    async read(position, into) {
      await file.read(position, into);
      Buffer.from(into.buffer, into.byteOffset, into.length)[swap]();
      return into;
    },
  };
}

async function readArray(file: Input, options: LoadOptions): Promise<Tensor> {
  const { text, dataStart } = await readText(file);
  const { code, shape, isColumnMajor, isBigEndian } = parseHeader(file.path, text);
  const bytes = ENCODINGS.get(code)?.bytes ?? 0;
  const [end, present] = [countOf(shape) * bytes, file.size - dataStart];
  if (end !== present)
    throw badFile(file.path, `has ${present} bytes of data, and its header lists ${end}`);
  const entry = {
    name: '',
    isOnly: true,
    code,
    shape: isColumnMajor ? shape.toReversed() : shape,
    begin: 0,
    end,
  };
  const header = {
    entries: [entry],
    metadata: {},
    dataStart,
    checksums: new Map<string, string>(),
  };
  const [[, tensor]] = await readTensors(
    isBigEndian && bytes > 1 ? swapping(file, bytes) : file,
    header,
    options,
  );
  return isColumnMajor ? tensor.permute([...shape.keys()].reverse()).contiguous() : tensor;
}

/**
 * Reads a `.npy` file or its bytes, in either byte order and in C or Fortran order. Integers become
 * int32 and float64 becomes float32, and a value that does not fit is an error. Objects, strings,
 * structures and `.npz` archives are refused.
 */
export async function loadNpy(
  source: InputSource,
  options?: Pick<LoadOptions, 'device' | 'dtype' | 'keepInt8'>,
): Promise<Tensor> {
  breakGraph('loadNpy');
  const read = readOptions('loadNpy', options, {
    device: KINDS.device,
    dtype: LOAD_OPTIONS.dtype,
    keepInt8: KINDS.boolean,
  });
  const bytes = inMemory(source);
  return scope(() =>
    bytes
      ? readArray(bytes, read)
      : InputFile.with(pathOf('loadNpy', source), (file) => readArray(file, read)),
  );
}

function* contentsOf(held: SavedTensor): Generator<Uint8Array, void> {
  const { dtype, shape } = held.tensor;
  const sizes = shape.length === 1 ? `${shape[0]},` : shape.join(', ');
  const text = `{'descr': '${DESCRIPTIONS[dtype]}', 'fortran_order': False, 'shape': (${sizes}), }`;
  // The data starts at a multiple of 64 bytes.
  const header = Buffer.alloc(Math.ceil((11 + text.length) / 64) * 64, ' ');
  header.write(`${MAGIC}\x01\x00`, 'latin1');
  header.writeUInt16LE(header.length - 10, 8);
  header.write(text, 10);
  header.write('\n', header.length - 1);
  yield header;
  yield* chunksOf('saveNpy', held);
}

/** Writes a tensor as a NumPy array, atomically. NumPy has no bfloat16 or float8, so those become float32. */
export async function saveNpy(path: FileLocation, tensor: Tensor): Promise<void> {
  breakGraph('saveNpy');
  const target = pathOf('saveNpy', path);
  const { dtype } = expectTensor('saveNpy', 'tensor', tensor);
  using stored = noGrad(() => tensor.to(dtype in DESCRIPTIONS ? dtype : 'float32'));
  await writeAtomically('saveNpy', target, { tensor: stored }, false, ({ temp }, [held]) =>
    writeContents(temp.data, contentsOf(held)),
  );
}
