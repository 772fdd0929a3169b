// Broadcasting ops of two and three operands.
import { badArgument } from '../../backend/errors';
import type { DType, View } from '../../backend/view';
import { expect, expectDtype, KINDS, oneOf, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import type { OpDefinition, Spec } from '../../core/dispatch/registry';
import { isFloating, isInteger, promote, roundTo } from '../../core/dtype';
import { DIVISIONS } from '../../core/faults';
import { temporaries } from '../../core/scope';
import { defineMethods, type Tensor } from '../../core/tensor';
import { elementwise } from '../sharding/rules';
import {
  commonDtype,
  commonShape,
  expectHeld,
  floating,
  pointwise,
  type Operand,
} from '../shared/elementwise';
import { widened } from '../shared/precision';

const SCHEMA = { x: 'tensor', y: 'operand' } as const;
type Rules = Pick<OpDefinition<typeof SCHEMA, Spec>, 'saves' | 'backward'> & {
  dtype?: (common: DType) => DType;
};
type Binary = (x: Tensor, y: Operand) => Tensor;

function arithmetic(
  name: string,
  { dtype: resultDtype = (common) => common, ...derivative }: Rules,
): Binary {
  const op = register({
    name,
    schema: SCHEMA,
    meta({ x, y }): Spec {
      const dtype = resultDtype(commonDtype([x, y]));
      expectHeld(name, 'y', y, dtype);
      if (dtype === 'bool' && ['sub', 'pow', ...DIVISIONS].includes(name)) {
        throw badArgument(name, 'x', "a number tensor (use to('int32'))", x, 'DTYPE_MISMATCH');
      }
      if (isInteger(dtype) && typeof y === 'number') expectIntegerDomain(name, y);
      return { shape: commonShape(name, [x, y]), dtype };
    },
    sharding: elementwise,
    launches: ({ x, y }, out) => pointwise(name, out.dtype, out, [x, y]),
    ...derivative,
  });
  return (x, y) => op({ x, y });
}

function expectIntegerDomain(name: string, y: number): void {
  if (name === 'pow' && y < 0) throw badArgument(name, 'y', '0 or more for an int32 tensor', y);
  if (DIVISIONS.includes(name) && y === 0)
    throw badArgument(name, 'y', 'other than 0 for an int32 tensor', y);
}

/** A number is compared as the tensor would hold it, so that 0.1 equals a stored 0.1. */
function comparable(operand: View | number, dtype: DType): View | number {
  return typeof operand === 'number' && isFloating(dtype) ? roundTo(dtype, operand) : operand;
}

function predicate(name: string, fn = name): Binary {
  const op = register({
    name,
    schema: SCHEMA,
    meta({ x, y }): Spec {
      // Integers of every width are compared in int32.
      expectHeld(name, 'y', y, promote(commonDtype([x, y]), 'int32'));
      return { shape: commonShape(name, [x, y]), dtype: 'bool' };
    },
    sharding: elementwise,
    launches({ x, y }, out) {
      const dtype = commonDtype([x, y]);
      return pointwise(fn, dtype, out, [x, comparable(y, dtype)]);
    },
  });
  return (x, y) => op({ x, y });
}

/** Each operand gets the gradient unless it lost, so both do beside a NaN. In a tie each gets half. */
function extremum(name: string, loses: 'gt' | 'lt'): Binary {
  return arithmetic(name, {
    saves: ['x', 'y'],
    backward(grad, { x, y }, needs) {
      const share = where(x.eq(y), grad.mul(0.5), grad);
      return {
        x: needs.x && where(x[loses](y), 0, share),
        y: needs.y && where(x[loses === 'gt' ? 'lt' : 'gt'](y), 0, share),
      };
    },
  });
}

function roundedQuotient(name: string): Binary {
  return arithmetic(name, {
    backward(grad) {
      const zero = grad.newFull(grad.shape, 0);
      return { x: zero, y: zero };
    },
  });
}

function bitwise(name: string, takesBool: boolean): Binary {
  return arithmetic(name, {
    dtype(common) {
      if (isInteger(common) || (common === 'bool' && takesBool)) return common;
      const expected = takesBool ? 'an integer or bool' : 'an integer';
      throw badArgument(name, "the operands' dtype", expected, common, 'DTYPE_MISMATCH');
    },
  });
}

const SUMS = {
  add: arithmetic('add', { backward: (grad) => ({ x: grad, y: grad }) }),
  sub: arithmetic('sub', { backward: (grad, _, needs) => ({ x: grad, y: needs.y && grad.neg() }) }),
};

/** By rounding mode. */
const QUOTIENTS = {
  none: arithmetic('div', {
    dtype: floating,
    saves: (needs) => ['y', needs.y && 'x'],
    backward(grad, { x, y }, needs) {
      const scaled = grad.div(y);
      return { x: scaled, y: needs.y && scaled.mul(x.div(y)).neg() };
    },
  }),
  floor: roundedQuotient('floorDiv'),
  trunc: roundedQuotient('truncDiv'),
};

export interface AddOptions {
  /** Multiplies `y`. */
  alpha?: number;
}

export interface DivOptions {
  /** Rounds the quotient down or toward zero. Integers then give integers. */
  roundingMode?: 'floor' | 'trunc' | null;
}

export const DIV_OPTIONS = { roundingMode: oneOf('floor', 'trunc', null) };

/** `y` times the `alpha` of `options`, for a sum with `x`. A float product is kept in float32. */
export function timesAlpha(caller: string, x: Tensor, y: Operand, options: unknown): Operand {
  const { alpha = 1 } = readOptions(caller, options, { alpha: KINDS.number });
  if (alpha === 1) return y;
  const isExact = !isFloating(commonDtype([x, expect(caller, 'y', y, KINDS.operand)]));
  if (isExact) expectHeld(caller, 'alpha', alpha, 'int32');
  if (typeof y === 'number') return y * alpha;
  return (isExact ? y : y.to('float32')).mul(alpha);
}

const FUNCTIONS = {
  mul: arithmetic('mul', {
    saves: (needs) => [needs.x && 'y', needs.y && 'x'],
    backward: (grad, { x, y }, needs) => ({ x: needs.x && grad.mul(y), y: needs.y && grad.mul(x) }),
  }),
  pow: arithmetic('pow', {
    dtype: widened,
    saves: (needs) => ['x', 'y', needs.y && 'out'],
    // The selections keep 0 * Infinity out of x^0 and 0^y.
    backward: (grad, { x, y, out }, needs) => ({
      x:
        needs.x &&
        (typeof y === 'number'
          ? grad.mul(y === 0 ? 0 : (y === 2 ? x.to(grad.dtype) : x.pow(y - 1)).mul(y))
          : where(y.eq(0), 0, grad.mul(x.pow(y.sub(1)).mul(y)))),
      y: needs.y && where(x.eq(0), 0, grad.mul(out).mul(x.log())),
    }),
  }),
  floorDiv: QUOTIENTS.floor,
  remainder: arithmetic('remainder', {
    saves: (needs) => (needs.y ? ['x', 'y'] : []),
    backward: (grad, { x, y }, needs) => ({ x: grad, y: needs.y && grad.mul(x.floorDiv(y)).neg() }),
  }),
  atan2: arithmetic('atan2', {
    dtype: floating,
    saves: ['x', 'y'],
    backward(grad, { x, y }, needs) {
      const squares = x
        .to('float32')
        .square()
        .add(typeof y === 'number' ? y * y : y.to('float32').square());
      const scaled = grad.div(where(squares.eq(0), Infinity, squares));
      return { x: scaled.mul(y), y: needs.y && scaled.mul(x).neg() };
    },
  }),
  bitwiseAnd: bitwise('bitwiseAnd', true),
  bitwiseOr: bitwise('bitwiseOr', true),
  bitwiseXor: bitwise('bitwiseXor', true),
  bitwiseLeftShift: bitwise('bitwiseLeftShift', false),
  bitwiseRightShift: bitwise('bitwiseRightShift', false),
  minimum: extremum('minimum', 'gt'),
  maximum: extremum('maximum', 'lt'),
  eq: predicate('eq'),
  ne: predicate('ne'),
  lt: predicate('lt'),
  le: predicate('le'),
  gt: predicate('gt'),
  ge: predicate('ge'),
  and: predicate('and', 'logicalAnd'),
  or: predicate('or', 'logicalOr'),
};

const whereOp = register({
  name: 'where',
  schema: { condition: 'tensor', x: 'operand', y: 'operand' },
  meta({ condition, x, y }) {
    expectDtype('where', 'condition', condition, 'bool');
    const dtype = commonDtype([x, y]);
    expectHeld('where', 'x', x, dtype);
    expectHeld('where', 'y', y, dtype);
    return { shape: commonShape('where', [condition, x, y]), dtype };
  },
  sharding: elementwise,
  launches: ({ condition, x, y }, out) => pointwise('where', out.dtype, out, [condition, x, y]),
  saves: ['condition'],
  backward: (grad, { condition }, needs) => ({
    x: needs.x && where(condition, grad, 0),
    y: needs.y && where(condition, 0, grad),
  }),
});

/** `x` where `condition` holds, else `y`. */
export function where(condition: Tensor, x: Operand, y: Operand): Tensor {
  return whereOp({ condition, x, y });
}

function bounds<T>(dtype: DType, min: T | undefined, max: T | undefined): [T | number, T | number] {
  const floats = isFloating(dtype);
  return [min ?? (floats ? -Infinity : -(2 ** 31)), max ?? (floats ? Infinity : 2 ** 31 - 1)];
}

const clamp = register({
  name: 'clamp',
  schema: { x: 'tensor', min: 'operand?', max: 'operand?' },
  meta({ x, min, max }) {
    if (min === undefined && max === undefined)
      throw badArgument('clamp', 'min or max', 'given', undefined);
    const operands = [x, min ?? 0, max ?? 0];
    const dtype = commonDtype(operands);
    expectHeld('clamp', 'min', operands[1], dtype);
    expectHeld('clamp', 'max', operands[2], dtype);
    return { shape: commonShape('clamp', operands), dtype };
  },
  sharding: elementwise,
  launches: ({ x, min, max }, out) =>
    pointwise('clamp', out.dtype, out, [x, ...bounds(out.dtype, min, max)]),
  saves: ['x', 'min', 'max'],
  backward(grad, { x, min, max }, needs) {
    const [low, high] = bounds(grad.dtype, min, max);
    const value = x.to(grad.dtype);
    // Every comparison with NaN is false, so no operand gets a gradient there.
    return {
      x: needs.x && where(value.ge(low).and(value.le(high)), grad, 0),
      min: needs.min && where(value.lt(low).and(value.maximum(low).le(high)), grad, 0),
      max: needs.max && where(value.maximum(low).gt(high), grad, 0),
    };
  },
});

declare module '../../core/tensor' {
  interface Tensor {
    add(y: Operand, options?: AddOptions): Tensor;
    sub(y: Operand, options?: AddOptions): Tensor;
    mul(y: Operand): Tensor;
    /** Gives a float, unless there is a `roundingMode`. */
    div(y: Operand, options?: DivOptions): Tensor;
    pow(y: Operand): Tensor;
    /** Rounds down, as Python's `//` does. */
    floorDiv(y: Operand): Tensor;
    /** Takes the sign of `y`, as Python's `%` does. */
    remainder(y: Operand): Tensor;
    /** The angle of the point whose height is this tensor. */
    atan2(y: Operand): Tensor;
    bitwiseAnd(y: Operand): Tensor;
    bitwiseOr(y: Operand): Tensor;
    bitwiseXor(y: Operand): Tensor;
    bitwiseLeftShift(y: Operand): Tensor;
    /** Keeps the sign. */
    bitwiseRightShift(y: Operand): Tensor;
    minimum(y: Operand): Tensor;
    maximum(y: Operand): Tensor;
    eq(y: Operand): Tensor;
    ne(y: Operand): Tensor;
    lt(y: Operand): Tensor;
    le(y: Operand): Tensor;
    gt(y: Operand): Tensor;
    ge(y: Operand): Tensor;
    /** Logical, like `or` and `not`. An int32 operand must hold only 0 and 1. */
    and(y: Operand): Tensor;
    or(y: Operand): Tensor;
    not(): Tensor;
    /** Either bound may be left out. */
    clamp(min?: Operand | null, max?: Operand | null): Tensor;
  }
}

for (const [name, apply] of Object.entries(FUNCTIONS)) {
  defineMethods({
    [name](this: Tensor, y: Operand) {
      return apply(this, y);
    },
  });
}

for (const [name, apply] of Object.entries(SUMS)) {
  defineMethods({
    [name](this: Tensor, y: Operand, options?: AddOptions) {
      if (options === undefined) return apply(this, y);
      return temporaries(() =>
        apply(this, timesAlpha(name, this, y, options)).to(commonDtype([this, y])),
      );
    },
  });
}

defineMethods({
  div(y, options) {
    return QUOTIENTS[readOptions('div', options, DIV_OPTIONS).roundingMode ?? 'none'](this, y);
  },
  not() {
    // `or` checks that integers are 0 or 1.
    return isInteger(this.dtype) ? temporaries(() => this.or(0).eq(0)) : this.eq(0);
  },
  clamp(min, max) {
    return clamp({ x: this, min: min ?? undefined, max: max ?? undefined });
  },
});
