import { badArgument } from '../../backend/errors';
import type { Shape } from '../../backend/view';
import {
  expect,
  expectDtype,
  expectFloating,
  expectTensor,
  KINDS,
  numberThat,
  readOptions,
} from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { fitsInt32, isFloating } from '../../core/dtype';
import { refuseFloat8 } from '../../core/float8';
import { temporaries } from '../../core/scope';
import { denseStrides } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { where } from '../pointwise/binary';
import { dense, type Placement } from '../layout/copies';
import { create, shapeFor, TENSOR_OPTIONS, type TensorOptions } from '../creation';
import { commonShape, expectHeld, pointwise } from '../shared/elementwise';
import { drawState, GENERATOR_OPTION, type GeneratorOption } from './generator';
import { SHARE } from '../shared/operands';
import { numbered } from '../sharding/labels';
import { byDims, elementwise } from '../sharding/rules';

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

/** `kind` is that of `Random::Kind` in native/common/kernels.h. */
function floatDraw(
  name: string,
  kind: number,
): (caller: string, shape: Shape, options: unknown, defaults?: Placement) => Tensor {
  const op = register({
    name,
    schema: { state: 'tensor', shape: 'shape', dtype: 'dtype' },
    meta: ({ shape, dtype }) => ({ shape, dtype }),
    launches: ({ state }, out) => ({ kernel: 'Random', tensors: [state, out], numbers: [kind] }),
  });
  return (caller, shape, options, defaults = {}) =>
    createRandom(caller, options, defaults, ({ dtype }, draw) => {
      refuseFloat8(caller, 'the result', dtype);
      if (!isFloating(dtype))
        throw badArgument(caller, 'dtype', 'floating', dtype, 'DTYPE_MISMATCH');
      return op({ shape: shapeFor(caller, shape), dtype, state: draw() });
    });
}

const uniform = floatDraw('rand', 0);
const normal = floatDraw('randn', 1);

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

const randintOp = register({
  name: 'randint',
  schema: { state: 'tensor', low: 'int', high: 'int', shape: 'shape' },
  meta: ({ shape }) => ({ shape, dtype: 'int32' }),
  launches: ({ state, low, high }, out) => ({
    kernel: 'Random',
    tensors: [state, out],
    numbers: [2, low, high],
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
    expectHeld('randint', 'low', low, dtype);
    expectHeld('randint', 'high - 1', high - 1, dtype);
    return randintOp({ low, high, shape: shapeFor('randint', shape), state: draw() }).to(dtype);
  });
}

/** The whole numbers below `n`, in a random order. */
export function randperm(n: number, options?: RandomOptions): Tensor {
  return createRandom('randperm', options, { dtype: 'int32' }, ({ dtype }, draw) => {
    const shape = [expect('randperm', 'n', n, KINDS.size)];
    expectHeld('randperm', 'n - 1', Math.max(n - 1, 0), dtype);
    const order = (): Tensor =>
      randintOp({ low: -(2 ** 31), high: 2 ** 31, shape, state: draw() }).argsort();
    // Keys that tie keep their order, which the other permutation has made random.
    return order().indexSelect(0, order()).to(dtype);
  });
}

/** Where `dropout` keeps the elements of a whole that lie from `first` on, at `strides`. */
const dropoutMask = register({
  name: 'dropoutMask',
  schema: { state: 'tensor', p: 'probability', shape: 'shape', first: 'size', strides: 'shape' },
  meta({ shape, strides }) {
    if (strides.length === shape.length) return { shape, dtype: 'bool' };
    throw badArgument(
      'dropoutMask',
      'strides',
      `one for each of the ${shape.length} dims`,
      strides,
    );
  },
  launches: ({ state, p, first, strides }, out) => ({
    kernel: 'DropoutMask',
    tensors: [state, out],
    numbers: [p, first, ...strides],
  }),
});

// The mask is never stored, but for a shard's: the backward pass draws it again from the same state.
const dropoutOp = register({
  name: 'dropout',
  schema: { x: 'tensor', state: 'tensor', p: 'probability' },
  prepare: ({ x }) => ({ x: dense(x) }),
  meta({ x }) {
    expectFloating('dropout', 'x', x);
    return { shape: x.shape, dtype: x.dtype };
  },
  sharding: byDims(({ x: whole }) => ({
    args: { x: numbered(whole.shape) },
    out: numbered(whole.shape),
    run({ args: { x, state, p }, splitOf }) {
      const [{ shape }, strides] = [x, denseStrides(whole.shape)];
      const starts = shape.map((size, dim) => (splitOf(dim)?.index ?? 0) * size * strides[dim]);
      const first = starts.reduce((sum, start) => sum + start, 0);
      return where(dropoutMask({ state, p, shape, first, strides }), x.mul(1 / (1 - p)), 0);
    },
  })),
  launches: ({ x, state, p }, out) => ({
    kernel: 'Dropout',
    tensors: [x, state, out],
    numbers: [p],
  }),
  saves: ['state'],
  backward: (grad, { state, p }): { x: Tensor } => ({ x: dropoutOp({ x: grad, state, p }) }),
});

export const DROPOUT_P = SHARE;

/** Zeroes each element with probability `p` (0.5), and scales the rest by 1 / (1 - p). */
export function dropout(x: Tensor, options?: { p?: number; training?: boolean }): Tensor {
  const { p = 0.5, training = true } = readOptions('dropout', options, {
    p: DROPOUT_P,
    training: KINDS.boolean,
  });
  expectFloating('dropout', 'x', expectTensor('dropout', 'x', x));
  if (p === 0 || !training) return x.expand(x.shape);
  return p === 1 ? x.mul(0) : temporaries(() => dropoutOp({ x, state: drawState(x.device), p }));
}

/** The `classes`, and a fault wherever the draw that gave one was not `valid`. */
export const checkedDraw = register({
  name: 'checkedDraw',
  schema: { classes: 'tensor', valid: 'tensor' },
  meta({ classes, valid }) {
    expectDtype('checkedDraw', 'classes', classes, 'int32');
    expectDtype('checkedDraw', 'valid', valid, 'bool');
    return { shape: commonShape('checkedDraw', [classes, valid]), dtype: 'int32' };
  },
  sharding: elementwise,
  launches: ({ classes, valid }, out) => pointwise('drawn', 'int32', out, [classes, valid]),
});

/** Divides each weight by an exponential draw. The argmax of that is a sample in proportion to the weights. */
export function exponentialRace(weights: Tensor, uniforms: Tensor): Tensor {
  return weights.div(
    uniforms
      .clamp(2 ** -25)
      .log()
      .neg(),
  );
}

declare module '../../core/tensor' {
  interface Tensor {
    /** Draws positions along the last dim, in proportion to these weights, which need not sum to 1. One that is negative or not finite is an error, and so are too few positive ones. */
    multinomial(numSamples: number, options?: GeneratorOption & { replacement?: boolean }): Tensor;
  }
}

defineMethods({
  multinomial(numSamples, options) {
    const { replacement = false, generator } = readOptions('multinomial', options, {
      ...GENERATOR_OPTION,
      replacement: KINDS.boolean,
    });
    expectFloating('multinomial', 'the weights', expectTensor('multinomial', 'the weights', this));
    const classes = this.shape.at(-1);
    if (!classes)
      throw badArgument('multinomial', 'the weights', '[..., classes]', this, 'SHAPE_MISMATCH');
    if (expect('multinomial', 'numSamples', numSamples, KINDS.count) > classes && !replacement) {
      throw badArgument(
        'multinomial',
        'numSamples',
        `at most ${classes} without replacement`,
        numSamples,
      );
    }
    const race = (weights: Tensor): Tensor =>
      exponentialRace(weights, rand(weights.shape, { device: this.device, generator }));
    return temporaries(() => {
      const given = this.detach().to('float32');
      // Now no quotient overflows, and a row with NaN, Infinity or only zeros has NaN.
      const weights = given.div(given.max(-1, { keepdim: true }).abs());
      const valid = weights.min(-1, { keepdim: true }).ge(0);
      if (replacement) {
        const races = race(weights.unsqueeze(-2).expand(this.shape.toSpliced(-1, 0, numSamples)));
        return checkedDraw({ classes: races.argmax(-1), valid });
      }
      const { values, indices } = where(given.eq(0), -1, race(weights)).topk(numSamples);
      return checkedDraw({
        classes: indices,
        valid: numSamples > 1 ? valid.and(values.ge(0)) : valid,
      });
    });
  },
});
