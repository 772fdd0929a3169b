// How two results differ, in words; or undefined where they do not.
import { formatShape } from '../backend/errors';
import type { DType, Shape } from '../backend/view';
import { sameShape } from '../core/shape';
import type { Tensor } from '../core/tensor';

export interface Described {
  readonly shape: Shape;
  readonly dtype: DType;
  /** Left out where any will do. */
  readonly strides?: Shape;
}

/** A tensor, as read to the host. */
export interface Values extends Described {
  readonly values: ArrayLike<number>;
}

export function valuesOf(tensor: Tensor): Values {
  const { shape, dtype, strides } = tensor;
  return { shape, dtype, strides, values: tensor.dataSync() };
}

/** The relative error of one rounding. */
export const ROUNDING: Readonly<Record<DType, number>> = {
  float32: 2 ** -24,
  float16: 2 ** -11,
  bfloat16: 2 ** -8,
  float8_e4m3: 2 ** -4,
  int32: 0,
  bool: 0,
  uint8: 0,
  int8: 0,
};

/** The `position`th index of `shape`, in row-major order. */
export function formatIndex(position: number, shape: Shape): string {
  const index = [...shape];
  for (let dim = shape.length - 1, rest = position; dim >= 0; dim--) {
    index[dim] = rest % shape[dim];
    rest = Math.floor(rest / shape[dim]);
  }
  return formatShape(index);
}

/** Each side of a comparison, as a phrase such as 'in eager mode'. */
export type Sides = readonly [string, string];

export function layoutDifference(
  name: string,
  a: Described,
  b: Described,
  sides: Sides,
): string | undefined {
  const differ = (what: string, first: string, second: string): string =>
    `${name} has ${what} ${first} ${sides[0]}, but ${second} ${sides[1]}`;
  if (!sameShape(a.shape, b.shape))
    return differ('shape', formatShape(a.shape), formatShape(b.shape));
  if (a.dtype !== b.dtype) return differ('dtype', a.dtype, b.dtype);
  if (!a.strides || !b.strides || sameShape(a.strides, b.strides)) return undefined;
  return differ('strides', formatShape(a.strides), formatShape(b.strides));
}

export function valueDifference(
  name: string,
  a: Values,
  b: Values,
  sides: Sides,
  tolerance = 0,
): string | undefined {
  for (let i = 0; i < a.values.length; i++) {
    const [first, second] = [a.values[i], b.values[i]];
    if (Object.is(first, second) || (tolerance > 0 && Math.abs(first - second) <= tolerance))
      continue;
    return `${name} at ${formatIndex(i, a.shape)} is ${first} ${sides[0]}, but ${second} ${sides[1]}`;
  }
  return undefined;
}

/** The first difference between two lists of outputs, by `differenceOf` each pair. */
export function outputDifference<T>(
  a: readonly T[],
  b: readonly T[],
  sides: Sides,
  differenceOf: (name: string, a: T, b: T, sides: Sides) => string | undefined,
): string | undefined {
  if (a.length !== b.length)
    return `the number of outputs is ${a.length} ${sides[0]}, but ${b.length} ${sides[1]}`;
  return a.map((output, i) => differenceOf(`output ${i}`, output, b[i], sides)).find(Boolean);
}

export function largestFinite(values: ArrayLike<number>): number {
  let largest = 0;
  for (let i = 0; i < values.length; i++)
    if (Number.isFinite(values[i])) largest = Math.max(largest, Math.abs(values[i]));
  return largest;
}
