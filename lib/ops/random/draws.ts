// New tensors of random numbers.
import { badArgument } from '../../backend/errors';
import type { DType, Shape } from '../../backend/view';
import { expect, expectTensor, KINDS, numberThat, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { fitsInt32, isFloating } from '../../core/dtype';
import { refuseFloat8 } from '../../core/float8';
import { temporaries } from '../../core/scope';
import { type Tensor } from '../../core/tensor';
import { create, shapeFor, TENSOR_OPTIONS, type TensorOptions } from '../creation';
import { type Placement } from '../layout/copies';
import { expectHeld } from '../shared/elementwise';
import { drawState, GENERATOR_OPTION, type GeneratorOption } from './generator';

export interface RandomOptions extends TensorOptions, GeneratorOption {}

/** `create`, for a function that draws. Each call of `draw` gives the state for one random op. */
function createRandom(
  caller: string,
  options: unknown,
  defaults: Placement,
  make: (placement: Required<Placement>, draw: () => Tensor) => Tensor,
): Tensor {
  const { generator, ...rest } = readOptions(caller, options, RANDOM_OPTIONS);
  return create(caller, rest, defaults, (placement) =>
    temporaries(() => make(placement, () => drawState(placement.device, generator))),
  );
}

const RANDOM_OPTIONS = { ...TENSOR_OPTIONS, ...GENERATOR_OPTION };

function floatDraw(
  name: string,
  kind: 'uniform' | 'normal',
): (caller: string, shape: Shape, options: unknown, defaults?: Placement) => Tensor {
  const op = register({
    name,
    schema: { state: 'tensor', shape: 'shape', dtype: 'dtype' },
    meta: ({ shape, dtype }) => ({ shape, dtype }),
    launches: ({ state }, out) => ({ kernel: 'Random', kind, state, out }),
  });
  return (caller, shape, options, defaults = {}) =>
    createRandom(caller, options, defaults, ({ dtype }, draw) => {
      refuseFloat8(caller, 'the result', dtype);
      if (!isFloating(dtype))
        throw badArgument(caller, 'dtype', 'floating', dtype, 'DTYPE_MISMATCH');
      return op({ shape: shapeFor(caller, shape), dtype, state: draw() });
    });
}

const uniform = floatDraw('rand', 'uniform');
const normal = floatDraw('randn', 'normal');

/** Uniform in [0, 1). */
export function rand(shape: Shape, options?: RandomOptions): Tensor {
  return uniform('rand', shape, options);
}

export function randn(shape: Shape, options?: RandomOptions): Tensor {
  return normal('randn', shape, options);
}

export function randnLike(x: Tensor, options?: RandomOptions): Tensor {
  return normal('randnLike', expectTensor('randnLike', 'x', x).shape, options, x);
}

/** The largest magnitude up to which each holds every whole number. */
const EXACT_UP_TO: Partial<Record<DType, number>> = {
  float32: 2 ** 24,
  float16: 2 ** 11,
  bfloat16: 2 ** 8,
  float8_e4m3: 2 ** 4,
};

/** Past these bounds, draws would round to their neighbours, and some out of the range. */
function expectExact(where: string, name: string, bound: number, dtype: DType): void {
  expectHeld(where, name, bound, dtype);
  const most = EXACT_UP_TO[dtype] ?? Infinity;
  const [low, high] = dtype === 'bool' ? [0, 1] : [-most, most];
  if (bound >= low && bound <= high) return;
  const expected = `from ${low} to ${high} for ${dtype} (or leave out dtype)`;
  throw badArgument(where, name, expected, bound, 'DTYPE_MISMATCH');
}

const randintOp = register({
  name: 'randint',
  schema: { state: 'tensor', low: 'int', high: 'int', shape: 'shape' },
  meta: ({ shape }) => ({ shape, dtype: 'int32' }),
  launches: ({ state, low, high }, out) => ({
    kernel: 'Random',
    kind: 'integer',
    state,
    out,
    low,
    high,
  }),
});

/** Whole numbers from `low` up to, but not including, `high`. */
export function randint(low: number, high: number, shape: Shape, options?: RandomOptions): Tensor {
  expect('randint', 'low', low, numberThat('a whole number that fits int32', fitsInt32));
  expect(
    'randint',
    'high',
    high,
    numberThat(
      `a whole number from ${low + 1} to 2^31`,
      (value) => value > low && fitsInt32(value - 1),
    ),
  );
  return createRandom('randint', options, { dtype: 'int32' }, ({ dtype }, draw) => {
    expectExact('randint', 'low', low, dtype);
    expectExact('randint', 'high - 1', high - 1, dtype);
    return randintOp({ low, high, shape: shapeFor('randint', shape), state: draw() }).to(dtype);
  });
}

/** The whole numbers below `n`, in a random order. */
export function randperm(n: number, options?: RandomOptions): Tensor {
  return createRandom('randperm', options, { dtype: 'int32' }, ({ dtype }, draw) => {
    const shape = [expect('randperm', 'n', n, KINDS.size)];
    expectExact('randperm', 'n - 1', Math.max(n - 1, 0), dtype);
    const order = (): Tensor =>
      randintOp({ low: -(2 ** 31), high: 2 ** 31, shape, state: draw() }).argsort();
    // Keys that tie keep their order, which the other permutation has made random.
    return order().indexSelect(0, order()).to(dtype);
  });
}
