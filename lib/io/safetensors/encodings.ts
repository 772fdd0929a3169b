// The element types of safetensors files, and the dtype that each one loads as.
import type { DType } from '../../backend/view';
import { fitsInt32 } from '../../core/dtype';

export interface Encoding {
  readonly bytes: number;
  readonly dtype: DType;
  /** Absent where the bytes are the dtype's own. `refuse` throws, for a value that it cannot hold. */
  readonly decode?: (
    buffer: ArrayBufferLike,
    count: number,
    refuse: (value: number | bigint) => never,
  ) => ArrayBufferView;
}

export const CODES: Readonly<Record<DType, string>> = {
  float32: 'F32',
  float16: 'F16',
  bfloat16: 'BF16',
  int32: 'I32',
  bool: 'BOOL',
  float8_e4m3: 'F8_E4M3',
  uint8: 'U8',
  int8: 'I8',
};

interface IntegerArrayType {
  new (buffer: ArrayBufferLike, offset: number, count: number): ArrayLike<number | bigint>;
  readonly BYTES_PER_ELEMENT: number;
}

function integers(Stored: IntegerArrayType): Encoding {
  return {
    bytes: Stored.BYTES_PER_ELEMENT,
    dtype: 'int32',
    decode(buffer, count, refuse) {
      const [stored, values] = [new Stored(buffer, 0, count), new Int32Array(count)];
      for (let i = 0; i < count; i++) {
        const value = Number(stored[i]);
        values[i] = fitsInt32(value) ? value : refuse(stored[i]);
      }
      return values;
    },
  };
}

const doubles: Encoding = {
  bytes: 8,
  dtype: 'float32',
  decode(buffer, count, refuse) {
    const stored = new Float64Array(buffer, 0, count);
    const values = new Float32Array(stored);
    for (let i = 0; i < count; i++)
      if (!Number.isFinite(values[i]) && Number.isFinite(stored[i])) refuse(stored[i]);
    return values;
  },
};

/** Every one of these is a bfloat16 too. `special` gives the magnitudes that are not finite. */
function smallFloats(
  fractionBits: number,
  special: (bits: number) => number | undefined,
): Encoding {
  const bias = 2 ** (6 - fractionBits) - 1;
  const values = Float32Array.from({ length: 256 }, (_, byte) => {
    const bits = byte & 0x7f;
    const [exponent, fraction] = [bits >> fractionBits, (bits / 2 ** fractionBits) % 1];
    const finite = (Math.min(exponent, 1) + fraction) * 2 ** (Math.max(exponent, 1) - bias);
    return (byte === bits ? 1 : -1) * (special(bits) ?? finite);
  });
  const table = Uint16Array.from(new Uint32Array(values.buffer), (word) => word >>> 16);
  return {
    bytes: 1,
    dtype: 'bfloat16',
    decode: (buffer, count) =>
      new Uint16Array(new Uint8Array(buffer, 0, count)).map((byte) => table[byte]),
  };
}

const booleans: Encoding = {
  bytes: 1,
  dtype: 'bool',
  // Kernels count on a true being 1.
  decode: (buffer, count) => new Uint8Array(buffer, 0, count).map(Math.sign),
};

export const ENCODINGS: ReadonlyMap<string, Encoding> = new Map<string, Encoding>([
  ['F64', doubles],
  ['F32', { bytes: 4, dtype: 'float32' }],
  ['F16', { bytes: 2, dtype: 'float16' }],
  ['BF16', { bytes: 2, dtype: 'bfloat16' }],
  ['F8_E4M3', smallFloats(3, (bits) => (bits === 0x7f ? NaN : undefined))],
  ['F8_E5M2', smallFloats(2, (bits) => (bits < 0x7c ? undefined : bits > 0x7c ? NaN : Infinity))],
  ['I64', integers(BigInt64Array)],
  ['U64', integers(BigUint64Array)],
  ['I32', { bytes: 4, dtype: 'int32' }],
  ['U32', integers(Uint32Array)],
  ['I16', integers(Int16Array)],
  ['U16', integers(Uint16Array)],
  ['I8', integers(Int8Array)],
  ['U8', integers(Uint8Array)],
  ['BOOL', booleans],
]);
