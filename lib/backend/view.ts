import type { Storage } from './storage';
import type { Sharding } from './world/mesh';

export const FLOAT8 = 'float8_e4m3';

/** In the order of `DType` in native/common/dtype.h. */
export const DTYPES = [
  'float32',
  'float16',
  'bfloat16',
  'int32',
  'bool',
  FLOAT8,
  'uint8',
  'int8',
] as const;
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
