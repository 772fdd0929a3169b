import { ENUMS } from './kernels/enums';
import { Storage } from './storage';
import type { Sharding } from './world/mesh';

export const FLOAT8 = 'float8_e4m3';

export const DTYPES = ENUMS.DType;
/**
 * The type of a tensor's elements. A number operand takes the tensor's dtype, so a fraction with an
 * int32 tensor is an error.
 *
 * `'uint8'` and `'int8'` are for images and quantised weights. Their arithmetic and conversions
 * keep the low 8 bits, as in PyTorch, and a number operand must fit, except in a comparison or
 * `div`. Sums, products along a dim, and ops on two different integer dtypes give int32. They
 * cannot be indices, be summed across ranks, or be used in a mod or a kernel from source.
 *
 * `'float8_e4m3'` is OCP's e4m3fn, with magnitudes from 2⁻⁹ to 448, NaN and no infinity. It is for
 * storage and for attention's forward pass. `to` rounds to nearest even, and clamps to ±448,
 * infinities included. Creation, views, copies, fills, reads and `save` accept it, but other ops
 * and `requiresGrad` do not. Detach a tensor before converting it. A module's float8 buffers keep
 * their dtype through `to`.
 */
export type DType = (typeof DTYPES)[number];

export const BYTES: Readonly<Record<DType, number>> = {
  float32: 4,
  float16: 2,
  bfloat16: 2,
  int32: 4,
  bool: 1,
  float8_e4m3: 1,
  uint8: 1,
  int8: 1,
};

export const MAX_RANK = 8;

export type Shape = readonly number[];

/** Offsets and strides count elements. */
export interface Layout {
  readonly offset: number;
  readonly shape: Shape;
  readonly strides: Shape;
}

/** What a kernel needs to know of a tensor. */
export interface View extends Layout {
  readonly storage: Storage;
  readonly dtype: DType;
  /** No kernel gets a view that has one. See lib/core/shards.ts. */
  readonly sharding?: Sharding;
}

/** The shape of what this rank holds. */
export function localShape({ shape, sharding }: Pick<View, 'shape' | 'sharding'>): Shape {
  return sharding ? shape.map((size, dim) => size / (sharding[dim]?.ranks.length ?? 1)) : shape;
}

/** The same memory seen another way; with no `layout`, a plain copy of the view. */
export function viewOf(view: View, layout: Partial<Layout> = {}): View {
  const { offset = view.offset, shape = view.shape, strides = view.strides } = layout;
  return {
    storage: view.storage,
    dtype: view.dtype,
    offset,
    shape,
    strides,
    sharding: view.sharding,
  };
}

export function sameView(a: View, b: View): boolean {
  return (
    a.storage === b.storage &&
    a.offset === b.offset &&
    a.shape.length === b.shape.length &&
    a.shape.every(
      (size, dim) => size === b.shape[dim] && (size === 1 || a.strides[dim] === b.strides[dim]),
    )
  );
}

export function isView(value: unknown): value is View {
  return (value as Partial<View> | undefined)?.storage instanceof Storage;
}
