import * as ft from 'flashtrace';
import { valuesOf } from './numbers.mjs';
import { seeded } from '../../selftest/random.mjs';

export const countOf = (shape) => shape.reduce((count, size) => count * size, 1);

/** Ways for a tensor of one shape to lie in memory. `make` gives a dense one. */
const ARRANGERS = {
  dense: (make, shape) => make(shape),
  misaligned: (make, shape) =>
    make([countOf(shape) + 1])
      .narrow(0, 1, countOf(shape))
      .view(shape),
  transposed: (make, shape) => make(shape.toReversed()).permute([...shape.keys()].reverse()),
  gapped: (make, shape) => make([...shape, 2]).select(-1, 1),
  padded: (make, shape) =>
    shape.length ? make(shape.with(-1, shape.at(-1) + 8)).narrow(-1, 8, shape.at(-1)) : make(shape),
  expanded: (make, shape) => make(shape.slice(1)).expand(shape),
};

export const LAYOUTS = Object.keys(ARRANGERS);

/** Makes repeatable tensors: floats in [low, high), whole numbers in that range, or fair booleans. */
export function sampler(device, seed = 1) {
  const random = seeded(seed);
  return (shape, options = {}) => {
    const { dtype = 'float32', layout = 'dense', requiresGrad = false } = options;
    const { low = dtype === 'int32' ? -9 : -2, high = dtype === 'int32' ? 10 : 2 } = options;
    const make = (dense) => {
      const values = new (dtype === 'int32' ? Int32Array : Float32Array)(countOf(dense));
      for (let i = 0; i < values.length; i++) {
        const value = low + random.next() * (high - low);
        values[i] =
          dtype === 'bool' ? random.int(0, 2) : dtype === 'int32' ? Math.floor(value) : value;
      }
      return ft.tensor(values, { shape: dense, dtype, device });
    };
    const tensor = ARRANGERS[layout](make, shape);
    tensor.requiresGrad = requiresGrad;
    return tensor;
  };
}

/** Every index of `shape`, in row-major order. */
export function indicesOf(shape) {
  return shape.reduce(
    (heads, size) => heads.flatMap((head) => Array.from({ length: size }, (_, i) => [...head, i])),
    [[]],
  );
}

export const positionOf = (index, shape) => index.reduce((at, i, dim) => at * shape[dim] + i, 0);

/** The values of `tensor`, repeated to fill `shape`. */
export function broadcastValues(tensor, shape) {
  const values = valuesOf(tensor);
  if (values.length === countOf(shape)) return values;
  const added = shape.length - tensor.ndim;
  return indicesOf(shape).map(
    (index) =>
      values[
        positionOf(
          tensor.shape.map((size, dim) => index[added + dim] % size),
          tensor.shape,
        )
      ],
  );
}

/** Maps each line along `dim` to a line of any one length, and lays the results out along `dim`. */
export function mapLines(tensor, dim, map) {
  const values = tensor.dataSync();
  const at = dim < 0 ? dim + tensor.ndim : dim;
  const length = tensor.shape[at];
  const [outer, inner] = [tensor.shape.slice(0, at), tensor.shape.slice(at + 1)].map(countOf);
  let result;
  for (let line = 0; line < outer * inner; line++) {
    const [o, i] = [Math.floor(line / inner), line % inner];
    const source = [];
    for (let j = 0; j < length; j++) source.push(values[(o * length + j) * inner + i]);
    const mapped = map(source, line);
    result ??= new Float64Array(outer * mapped.length * inner);
    mapped.forEach((value, j) => (result[(o * mapped.length + j) * inner + i] = value));
  }
  return result ?? [];
}
