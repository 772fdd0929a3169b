import { FLOAT8, type DType } from '../backend/view';

/** The least and the largest value of each integer dtype. */
export const RANGES = {
  int32: [-(2 ** 31), 2 ** 31 - 1],
  uint8: [0, 255],
  int8: [-128, 127],
} as const;

export function isInteger(dtype: DType): dtype is keyof typeof RANGES {
  return dtype === 'int32' || dtype === 'uint8' || dtype === 'int8';
}

export function holdsFloats(dtype: DType): boolean {
  return dtype !== 'bool' && !isInteger(dtype);
}

/** The floats that ops compute on, which float8 is not among. */
export function isFloating(dtype: DType): boolean {
  return holdsFloats(dtype) && dtype !== FLOAT8;
}

export function fitsInt32(value: number): boolean {
  return (value | 0) === value;
}

/** Whether storing `value` would keep it, but for a float's rounding. */
export function fits(dtype: DType, value: number): boolean {
  if (!isInteger(dtype)) return true;
  return fitsInt32(value) && value >= RANGES[dtype][0] && value <= RANGES[dtype][1];
}

/** Bool, then the integers, then the floats. */
export function category(dtype: DType): number {
  return dtype === 'bool' ? 0 : isInteger(dtype) ? 1 : 2;
}

export function promote(a: DType, b: DType): DType {
  if (category(a) !== category(b)) return category(a) > category(b) ? a : b;
  return a === b ? a : isInteger(a) ? 'int32' : 'float32';
}

const HALF_FORMATS: Partial<
  Record<DType, { bits: number; leastExponent: number; largest: number }>
> = {
  float16: { bits: 10, leastExponent: -14, largest: 65504 },
  bfloat16: { bits: 7, leastExponent: -126, largest: 2 ** 128 - 2 ** 120 },
};

/** The number that storing `value` in a tensor of a floating dtype would leave. */
export function roundTo(dtype: DType, value: number): number {
  const single = Math.fround(value);
  const format = HALF_FORMATS[dtype];
  if (!format || !Number.isFinite(single)) return single;
  const exponent = Math.max(Math.floor(Math.log2(Math.abs(single))), format.leastExponent);
  // Adding this pushes the unwanted bits off a double's end, which rounds to even.
  const pusher = 1.5 * 2 ** (exponent - format.bits + 52);
  const rounded = single + pusher - pusher;
  return Math.abs(rounded) > format.largest ? rounded * Infinity : rounded;
}
