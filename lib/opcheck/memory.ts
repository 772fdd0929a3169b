// A storage's bytes on the host, and which of them belong to a tensor.
import type { Storage } from '../backend/storage';
import { BYTES, type View } from '../backend/view';

export function bytesIn(storage: Storage): Uint8Array {
  const bytes = new Uint8Array(storage.bytes);
  storage.read(0, bytes);
  return bytes;
}

/** The byte at which each element starts, in row-major order. */
export function placesOf({ offset, shape, strides, dtype }: View): Float64Array {
  let places = Float64Array.of(offset * BYTES[dtype]);
  shape.forEach((size, dim) => {
    const [outer, step] = [places, strides[dim] * BYTES[dtype]];
    places = new Float64Array(outer.length * size).map(
      (_, i) => outer[Math.floor(i / size)] + (i % size) * step,
    );
  });
  return places;
}

/** The first byte that differs between `before` and `after`, outside the `writable` views; or -1. */
export function strayWrite(
  before: Uint8Array,
  after: Uint8Array,
  writable: readonly View[],
): number {
  const masked = after.slice();
  for (const view of writable)
    for (const place of placesOf(view))
      for (let at = place; at < place + BYTES[view.dtype]; at++) masked[at] = before[at];
  return Buffer.compare(before, masked) === 0
    ? -1
    : masked.findIndex((byte, at) => byte !== before[at]);
}
