// Writes launches in the format that native/binding/reader.h describes.
import type { Addon } from '../addon-types';
import type { Storage } from '../storage';
import { BYTES, DTYPES, type View } from '../view';
import { FIELDS, type Field, type Launch, type Values } from './launch';

/** Where a storage starts within the buffers of a call. */
export type Locator = (storage: Storage) => { buffer: number; byteOffset: number };

export function encode(addon: Addon, launches: readonly Launch[], locate: Locator): Float64Array {
  const words: number[] = [];

  function writeView({ storage, dtype, offset, shape, strides }: View): void {
    const { buffer, byteOffset } = locate(storage);
    words.push(buffer, DTYPES.indexOf(dtype), byteOffset / BYTES[dtype] + offset, shape.length);
    for (const size of shape) words.push(size);
    for (const stride of strides) words.push(stride);
  }

  function writeValue({ type, choices, fields }: Field, value: unknown): void {
    if (type === 'operand') words.push(typeof value === 'object' ? 1 : 0);
    if (fields) writeFields(fields, value as Values);
    else if (typeof value === 'object') writeView(value as View);
    else if (typeof value !== 'string') words.push(Number(value));
    else words.push((choices ?? addon.scalarFunctions).indexOf(value));
  }

  function writeFields(fields: readonly Field[], values: Values): void {
    for (const field of fields) {
      const value = values[field.name];
      if (field.isList) {
        words.push((value as unknown[]).length);
        for (const item of value as unknown[]) writeValue(field, item);
        continue;
      }
      if (field.isOptional) words.push(value === undefined ? 0 : 1);
      if (!field.isOptional || value !== undefined) writeValue(field, value);
    }
  }

  for (const launch of launches) {
    const start = words.push(addon.kernels.indexOf(launch.kernel), 0);
    writeFields(FIELDS[launch.kernel], launch);
    words[start - 1] = words.length - start;
  }
  return new Float64Array(words);
}
