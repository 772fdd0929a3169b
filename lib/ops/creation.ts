import { badArgument } from '../backend/errors';
import { BYTES, localShape, viewOf, type DType, type Shape } from '../backend/view';
import { check, expect, expectTensor, KINDS, readOptions } from '../core/checks';
import { register } from '../core/dispatch/dispatch';
import { fits, fitsInt32, isFloating, isInteger } from '../core/dtype';
import { refuseFloat8 } from '../core/float8';
import { temporaries } from '../core/scope';
import { wholeOf } from '../core/shards';
import { defineMethods, type Tensor } from '../core/tensor';
import { PLACEMENT, type Placement } from './layout/copies';
import { copy, expectHeld } from './shared/elementwise';

export interface TensorOptions extends Placement {
  requiresGrad?: boolean;
}

export const TENSOR_OPTIONS = { ...PLACEMENT, requiresGrad: KINDS.boolean };

/** Reads a creation function's options, calls `make`, and sets `requiresGrad`. */
export function create(
  where: string,
  options: unknown,
  defaults: Placement,
  make: (placement: Required<Placement>) => Tensor,
): Tensor {
  const {
    dtype = defaults.dtype ?? 'float32',
    device = defaults.device ?? 'cpu',
    requiresGrad,
  } = readOptions(where, options, TENSOR_OPTIONS);
  if (requiresGrad) refuseFloat8(where, 'a tensor with requiresGrad', dtype);
  if (requiresGrad && !isFloating(dtype))
    throw badArgument(where, 'dtype', 'floating with requiresGrad', dtype, 'DTYPE_MISMATCH');
  const made = make({ dtype, device });
  if (requiresGrad) made.requiresGrad = true;
  return made;
}

export function shapeFor(where: string, shape: unknown): Shape {
  return expect(where, 'shape', shape, KINDS.shape);
}

const emptyOp = register({
  name: 'empty',
  schema: { shape: 'shape', dtype: 'dtype', device: 'device' },
  takesFloat8: ['dtype'],
  meta: ({ shape, dtype }) => ({ shape, dtype }),
  launches: () => [],
});

const fullOp = register({
  name: 'full',
  schema: { shape: 'shape', value: 'number', dtype: 'dtype', device: 'device' },
  takesFloat8: ['dtype'],
  meta({ shape, value, dtype }) {
    expectHeld('full', 'value', value, dtype);
    return { shape, dtype };
  },
  launches: ({ value }, out) => copy(out, value),
});

const arangeOp = register({
  name: 'arange',
  schema: { start: 'finite', end: 'finite', step: 'finite', dtype: 'dtype', device: 'device' },
  meta({ start, end, step, dtype }) {
    if (step === 0) throw badArgument('arange', 'step', 'other than 0', step);
    if (dtype === 'bool')
      throw badArgument('arange', 'dtype', 'a number type', dtype, 'DTYPE_MISMATCH');
    const count = Math.max(Math.ceil((end - start) / step), 0);
    const ends = [start, start + Math.max(count - 1, 0) * step];
    if (isInteger(dtype) && !(fitsInt32(step) && ends.every((value) => fits(dtype, value)))) {
      throw badArgument(
        'arange',
        '[start, end, step]',
        `whole numbers that fit ${dtype} (or pass { dtype: 'float32' })`,
        [start, end, step],
      );
    }
    return { shape: [count], dtype: isInteger(dtype) ? 'int32' : dtype };
  },
  launches: ({ start, step }, out) => ({ kernel: 'Arange', out, start, step }),
});

function filled(
  where: string,
  shape: Shape,
  value: number,
  options: unknown,
  defaults: Placement = {},
): Tensor {
  return create(where, options, defaults, (placement) =>
    fullOp({ shape: shapeFor(where, shape), value, ...placement }),
  );
}

function filledLike(where: string, x: Tensor, value: number, options: unknown): Tensor {
  const { sharding } = expectTensor(where, 'x', x);
  if (!sharding) return filled(where, x.shape, value, options, x);
  return create(where, options, x, (placement) =>
    temporaries(() => wholeOf(fullOp({ shape: localShape(x), value, ...placement }), sharding)),
  );
}

/** `value` in the dtype of `x` and on its device, repeated to fill a shape. It has one element of memory. */
export function constantLike(x: Tensor, value: number, shape: Shape = x.shape): Tensor {
  return temporaries(() => x.newFull([], value).expand(shape));
}

/** Uninitialised. */
export function empty(shape: Shape, options?: TensorOptions): Tensor {
  return create('empty', options, {}, (placement) => emptyOp({ shape, ...placement }));
}

const FILL_VALUE = check<number | boolean>('a number or a boolean', (value) =>
  ['number', 'boolean'].includes(typeof value),
);

export function full(shape: Shape, value: number | boolean, options?: TensorOptions): Tensor {
  const dtype: DType =
    typeof expect('full', 'value', value, FILL_VALUE) === 'boolean' ? 'bool' : 'float32';
  return filled('full', shape, Number(value), options, { dtype });
}

export function zeros(shape: Shape, options?: TensorOptions): Tensor {
  return filled('zeros', shape, 0, options);
}

export function ones(shape: Shape, options?: TensorOptions): Tensor {
  return filled('ones', shape, 1, options);
}

export function zerosLike(x: Tensor, options?: TensorOptions): Tensor {
  return filledLike('zerosLike', x, 0, options);
}

export function onesLike(x: Tensor, options?: TensorOptions): Tensor {
  return filledLike('onesLike', x, 1, options);
}

export function fullLike(x: Tensor, value: number | boolean, options?: TensorOptions): Tensor {
  return filledLike('fullLike', x, Number(expect('fullLike', 'value', value, FILL_VALUE)), options);
}

/** Ones on the diagonal of `[rows, columns]`, which is square by default. */
export function eye(rows: number, options?: TensorOptions): Tensor;
export function eye(rows: number, columns: number, options?: TensorOptions): Tensor;
export function eye(rows: number, second?: unknown, third?: unknown): Tensor {
  const isSquare = third === undefined && typeof second !== 'number';
  return create('eye', isSquare ? second : third, {}, ({ dtype, device }) =>
    temporaries(() => {
      const [down, across] = Object.entries({ rows, columns: isSquare ? rows : second }).map(
        ([name, size]) => arange(expect('eye', name, size, KINDS.size), { device }),
      );
      return down.unsqueeze(1).eq(across).to(dtype);
    }),
  );
}

const linspaceOp = register({
  name: 'linspace',
  schema: { start: 'finite', end: 'finite', steps: 'size', device: 'device' },
  meta: ({ steps }) => ({ shape: [steps], dtype: 'float32' }),
  // The last element is written apart, so that it is `end` exactly.
  launches({ start, end, steps }, out) {
    const step = (end - start) / Math.max(steps - 1, 1);
    const last = viewOf(out, { offset: out.offset + steps - 1, shape: [1] });
    return [{ kernel: 'Arange', out, start, step }, copy(last, steps > 1 ? end : start)];
  },
});

/** `steps` evenly spaced numbers, from `start` to `end` inclusive. */
export function linspace(
  start: number,
  end: number,
  steps: number,
  options?: TensorOptions,
): Tensor {
  return create('linspace', options, {}, ({ dtype, device }) =>
    temporaries(() => linspaceOp({ start, end, steps, device }).to(dtype)),
  );
}

/** From `start` (0) up to, but not including, `end`. int32 unless told otherwise. */
export function arange(end: number, options?: TensorOptions): Tensor;
export function arange(start: number, end: number, options?: TensorOptions): Tensor;
export function arange(start: number, end: number, step: number, options?: TensorOptions): Tensor;
export function arange(first: number, second?: unknown, third?: unknown, fourth?: unknown): Tensor {
  const rest = [second, third, fourth];
  while (rest.length > 0 && rest.at(-1) === undefined) rest.pop();
  const options = typeof rest.at(-1) === 'number' && rest.length < 3 ? undefined : rest.pop();
  const [start, end, step = 1] = (rest.length > 0 ? [first, ...rest] : [0, first]) as number[];
  return create('arange', options, { dtype: 'int32' }, (placement) =>
    BYTES[placement.dtype] > 1
      ? arangeOp({ start, end, step, ...placement })
      : temporaries(() => arangeOp({ start, end, step, ...placement }).to(placement.dtype)),
  );
}

declare module '../core/tensor' {
  interface Tensor {
    /** `full`, in this tensor's dtype and on its device. */
    newFull(shape: Shape, value: number): Tensor;
  }
}

defineMethods({
  newFull(shape, value) {
    return fullOp({ shape, value, dtype: this.dtype, device: this.device });
  },
});
