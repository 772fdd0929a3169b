// A tensor's device, dtype, shape and strides, as one interned object. Equal types are nearly always
// the same object, so comparing two costs nothing.
import type { Device } from '../backend/device';
import type { DType, Shape } from '../backend/view';

export interface TensorType {
  readonly id: number;
  readonly device: Device;
  readonly dtype: DType;
  /** These two are frozen. */
  readonly shape: Shape;
  readonly strides: Shape;
}

/** Past this many the table starts again. Two objects for one type only cost a lookup that misses. */
const MAX_TYPES = 1 << 14;

const types = new Map<string, TensorType>();
let count = 0;

export function typeFor(device: Device, dtype: DType, shape: Shape, strides: Shape): TensorType {
  const name = shape.length
    ? `${device} ${dtype} ${shape.join()} ${strides.join()}`
    : dtype + device;
  let type = types.get(name);
  if (type) return type;
  if (types.size === MAX_TYPES) types.clear();
  type = {
    id: ++count,
    device,
    dtype,
    shape: Object.freeze(shape),
    strides: Object.freeze(strides),
  };
  types.set(name, type);
  return type;
}
