// Between tensors and JavaScript's own arrays and numbers.
import { badArgument } from '../../backend/errors';
import { BYTES, MAX_RANK, type DType, type Shape } from '../../backend/view';
import { KINDS, readOptions } from '../../core/checks';
import { fits, holdsFloats, isInteger } from '../../core/dtype';
import { mode, untraced } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { countOf } from '../../core/shape';
import { defineMethods, Tensor } from '../../core/tensor';
import { create, empty, TENSOR_OPTIONS, type TensorOptions } from '../creation';
import { splitAs } from '../sharding/marks';

export type NestedArray<T> = T | readonly NestedArray<T>[];
/** Spelled out, so that the package's types do not need Node's. */
type TypedArray = ArrayBufferView & ArrayLike<number | bigint> & { [Symbol.toStringTag]: string };
export type TensorData = NestedArray<number | boolean | TypedArray>;
export type HostArray = Float32Array | Int32Array | Uint8Array | Int8Array;

/** Narrower floats travel as float32. */
function hostDtype(dtype: DType): keyof typeof HOST_ARRAYS {
  return isInteger(dtype) || dtype === 'bool' ? dtype : 'float32';
}

const HOST_ARRAYS = {
  float32: Float32Array,
  int32: Int32Array,
  bool: Uint8Array,
  uint8: Uint8Array,
  int8: Int8Array,
};

function isTypedArray(value: unknown): value is TypedArray {
  return ArrayBuffer.isView(value) && !(value instanceof DataView);
}

function isList(value: unknown): value is ArrayLike<unknown> {
  return Array.isArray(value) || isTypedArray(value);
}

/** The shape and the default dtype, judged by the first element at each depth. */
function inferShapeAndDtype(data: unknown): { shape: number[]; dtype: DType } {
  const shape: number[] = [];
  let first = data;
  for (; isList(first); first = first[0]) {
    if (shape.push(first.length) > MAX_RANK)
      throw badArgument('tensor', 'data', `nested at most ${MAX_RANK} deep`, data);
    if (isTypedArray(first))
      return { shape, dtype: first[Symbol.toStringTag].startsWith('Float') ? 'float32' : 'int32' };
  }
  return { shape, dtype: typeof first === 'boolean' ? 'bool' : 'float32' };
}

function flatten(data: unknown, shape: Shape, dtype: DType, booleansOnly: boolean): HostArray {
  const HostType = HOST_ARRAYS[hostDtype(dtype)];
  if (data instanceof HostType && dtype !== 'bool') return data;
  if (data instanceof Uint8ClampedArray && dtype === 'uint8') return new Uint8Array(data);
  if (data instanceof Float64Array && holdsFloats(dtype)) return new Float32Array(data);
  if (countOf(shape) >= 2 ** 32)
    throw badArgument('tensor', 'data', 'fewer than 2^32 elements', shape);
  const values = new HostType(countOf(shape));
  const path: number[] = [];
  const refuse = (expected: string, item: unknown): Error =>
    badArgument('tensor', `data${path.map((i) => `[${i}]`).join('')}`, expected, item);
  let next = 0;
  const visit = (item: unknown, depth: number): void => {
    if (depth < shape.length) {
      if (!isList(item) || item.length !== shape[depth])
        throw refuse(`an array of ${shape[depth]}, like the first at its depth`, item);
      for (let i = 0; i < item.length; i++) {
        path[depth] = i;
        visit(item[i], depth + 1);
      }
      path.length = depth;
      return;
    }
    if (
      typeof item !== 'boolean' &&
      (booleansOnly || (typeof item !== 'number' && typeof item !== 'bigint'))
    ) {
      throw refuse(
        booleansOnly ? 'a boolean, like the first element' : 'a number or a boolean',
        item,
      );
    }
    const value = Number(item);
    if (!fits(dtype, value)) throw refuse(`a whole number that fits ${dtype}`, item);
    values[next++] = dtype === 'bool' ? Number(value !== 0) : value;
  };
  visit(data, 0);
  return values;
}

/**
 * Makes a tensor from a copy of numbers, booleans, nested arrays or a typed array. By default
 * numbers give float32, booleans bool, and integer typed arrays int32. `shape` reshapes the data.
 */
export function tensor(data: TensorData, options?: TensorOptions & { shape?: Shape }): Tensor {
  const { shape: wanted, ...rest } = readOptions('tensor', options, {
    ...TENSOR_OPTIONS,
    shape: KINDS.shape,
  });
  const found = inferShapeAndDtype(data);
  const shape = wanted ?? found.shape;
  if (countOf(shape) !== countOf(found.shape)) {
    throw badArgument(
      'tensor',
      'shape',
      `one for the data's ${countOf(found.shape)} elements`,
      shape,
      'SHAPE_MISMATCH',
    );
  }
  return create('tensor', rest, found, ({ dtype, device }) => {
    const values = flatten(data, found.shape, dtype, !rest.dtype && dtype === 'bool');
    // Host data is there at once, and so is an input of any graph.
    const uploaded = untraced(() => empty(shape, { dtype: hostDtype(dtype), device }));
    if (device !== 'meta') uploaded.storage.write(0, values);
    if (dtype === uploaded.dtype) return uploaded;
    using staging = uploaded;
    return staging.to(dtype);
  });
}

function expectReadable(where: string, x: Tensor): void {
  x.expectUsable(where, 'the tensor');
  if (x.device === 'meta')
    throw badArgument(where, 'the tensor', 'one that has data', x, 'DEVICE_MISMATCH');
}

/** Calls `read` with a contiguous tensor in the host's dtype: with `snapshot`, one that nothing else holds. */
function staged<T>(x: Tensor, snapshot: boolean, read: (ready: Tensor) => T): T {
  if (x.sharding)
    return temporaries(() =>
      staged(
        untraced(() => splitAs(x, undefined)),
        snapshot,
        read,
      ),
    );
  const dtype = hostDtype(x.dtype);
  if (dtype === x.dtype && x.isContiguous() && !snapshot) return read(x);
  const ready = untraced(() => (dtype === x.dtype ? x.clone() : x.to(dtype)));
  try {
    return read(ready);
  } finally {
    ready.dispose();
  }
}

function expectHostSized(where: string, x: Tensor): void {
  if (x.numel() * BYTES[hostDtype(x.dtype)] > 2 ** 32)
    throw badArgument(where, 'the tensor', 'at most 4 GiB (read it in parts)', x);
}

function readNow(where: string, x: Tensor): HostArray {
  expectReadable(where, x);
  expectHostSized(where, x);
  (mode.mod ?? mode.tracer)?.hostRead(`${where}()`);
  const values = new HOST_ARRAYS[hostDtype(x.dtype)](x.numel());
  staged(x, false, (ready) => ready.storage.read(ready.offset * BYTES[ready.dtype], values));
  return values;
}

const MAX_NESTED_NUMBERS = 2 ** 25;

/** The most entries that one level of nested arrays has. Even an empty tensor can have many. */
export function entriesOf(shape: Shape): number {
  return countOf(shape.includes(0) ? shape.slice(0, shape.indexOf(0)) : shape);
}

export function nest(
  values: ArrayLike<number>,
  shape: Shape,
  start: number,
  booleans: boolean,
): NestedArray<number | boolean> {
  if (shape.length === 0) return booleans ? values[start] !== 0 : values[start];
  const inner = shape.slice(1);
  const step = countOf(inner);
  return Array.from({ length: shape[0] }, (_, i) =>
    nest(values, inner, start + i * step, booleans),
  );
}

declare module '../../core/tensor' {
  // Iterating gives the entries of `toArray()`, and `unbind` gives them as tensors.
  interface Tensor extends Iterable<NestedArray<number | boolean>> {
    /**
     * Reads the values as they are now, in row-major order, without blocking the event loop. Floats
     * come as a `Float32Array`. One read takes at most 4 GiB.
     */
    data(): Promise<HostArray>;
    /** Like `data`, but blocks until the device has the values ready. */
    dataSync(): HostArray;
    /**
     * Reads the values as nested arrays of numbers, or of booleans for a bool tensor, up to about
     * 2²⁵ of them. `T` is not checked: `const rows: number[][] = t.toArray()`.
     */
    toArray<T extends NestedArray<number | boolean> = NestedArray<number | boolean>>(): T;
    /** For `JSON.stringify`: what `toArray` gives. */
    toJSON(): NestedArray<number | boolean>;
    /** The only element. A bool gives 0 or 1. */
    item(): number;
  }
}

defineMethods({
  data() {
    // Thrown, not returned as a rejection, so that a trace cannot go on past it.
    (mode.mod ?? mode.tracer)?.hostRead('data()');
    const HostType = HOST_ARRAYS[hostDtype(this.dtype)];
    return (async () => {
      expectReadable('data', this);
      expectHostSized('data', this);
      return new HostType(await staged(this, true, (ready) => ready.storage.readLater()));
    })();
  },
  dataSync() {
    return readNow('dataSync', this);
  },
  toArray<T>(this: Tensor) {
    // Running out of JavaScript's heap ends the process, and an array takes the room of eight numbers.
    const levels = this.shape.map((_, dim) => entriesOf(this.shape.slice(0, dim + 1)));
    const room = levels.reduce((sum, count, dim) => sum + count * (dim < this.ndim - 1 ? 8 : 1), 0);
    if (room > MAX_NESTED_NUMBERS) {
      const expected = 'small enough for nested arrays (use dataSync())';
      throw badArgument('toArray', 'the tensor', expected, this);
    }
    return nest(readNow('toArray', this), this.shape, 0, this.dtype === 'bool') as T;
  },
  toJSON() {
    return this.toArray();
  },
  item() {
    if (this.numel() !== 1)
      throw badArgument(
        'item',
        'the tensor',
        'a single element (use toArray())',
        this,
        'SHAPE_MISMATCH',
      );
    return readNow('item', this)[0];
  },
});

Tensor.prototype[Symbol.iterator] = function (this: Tensor) {
  if (this.ndim === 0)
    throw badArgument(
      'iteration',
      'the tensor',
      'one with a dim (use item())',
      this,
      'SHAPE_MISMATCH',
    );
  return this.toArray<NestedArray<number | boolean>[]>().values();
};
