// Pointwise methods that are written in the scalar functions, or in other ops.
import { badArgument } from '../../backend/errors';
import type { DType } from '../../backend/view';
import { expect, KINDS, readOptions } from '../../core/checks';
import { isFloating, isInteger } from '../../core/dtype';
import { temporaries } from '../../core/scope';
import { defineMethods, type Tensor } from '../../core/tensor';
import { float, select, type Scalar } from '../../ir/trace';
import { constantLike } from '../creation';
import { registerPointwise } from '../shared/bodies';
import { commonDtype, commonShape, floating, type Operand } from '../shared/elementwise';
import { floatOperand, operand } from '../shared/operands';
import { widened } from '../shared/precision';
import { where } from './binary';
import { replaceWith } from './in-place';

/** Giles, "Approximating the erfinv function" (2010): the highest power first. */
const ERFINV = {
  centre: [
    2.81022636e-8, 3.43273939e-7, -3.5233877e-6, -4.39150654e-6, 2.1858087e-4, -1.25372503e-3,
    -4.17768164e-3, 0.246640727, 1.50140941,
  ],
  tail: [
    -2.00214257e-4, 1.00950558e-4, 1.34934322e-3, -3.67342844e-3, 5.73950773e-3, -7.6224613e-3,
    9.43887047e-3, 1.00167406, 2.83297682,
  ],
};

const polynomial = (x: Scalar, [highest, ...rest]: readonly number[]): Scalar =>
  rest.reduce((sum, coefficient) => sum.mul(x).add(coefficient), float(highest));

const erfinv = registerPointwise({
  name: 'erfinv',
  schema: { x: 'tensor' },
  dtype: ({ x }) => widened(floating(x.dtype)),
  body({ x }) {
    const w = float(1).sub(x).mul(x.add(1)).log().neg();
    const centre = polynomial(w.sub(2.5), ERFINV.centre);
    const tail = polynomial(w.sqrt().sub(3), ERFINV.tail);
    return select(w.lt(5), centre, select(w.eq(Infinity), w, tail)).mul(x);
  },
  saves: ['x'],
  backward: (grad, { x }) => ({
    x: x
      .to('float32')
      .erfinv()
      .square()
      .exp()
      .mul(Math.sqrt(Math.PI) / 2)
      .mul(grad),
  }),
});

const LARGEST: Partial<Record<DType, number>> = {
  float32: 2 ** 128 - 2 ** 104,
  bfloat16: 2 ** 128 - 2 ** 120,
  float16: 65504,
};

const nanToNum = registerPointwise({
  name: 'nanToNum',
  schema: { x: 'tensor', nan: 'number', posinf: 'number', neginf: 'number' },
  dtype: ({ x }) => floatOperand('nanToNum', 'x', x).dtype,
  body: ({ x, nan, posinf, neginf }) =>
    select(x.ne(x), nan, select(x.eq(Infinity), posinf, select(x.eq(-Infinity), neginf, x))),
  saves: ['x'],
  backward: (grad, { x }) => ({ x: where(x.isfinite(), grad, 0) }),
});

/** Checks tensors that broadcast, and computes on them in float32, so that the result is rounded once. */
function inFloat32(
  name: string,
  given: Readonly<Record<string, Tensor>>,
  compute: (...tensors: Tensor[]) => Tensor,
): Tensor {
  const tensors = Object.values(given);
  for (const key in given) operand(name, key, given[key], tensors[0]);
  commonShape(name, tensors);
  const dtype = commonDtype(tensors);
  return temporaries(() =>
    compute(...tensors.map((x) => (isFloating(dtype) ? x.to('float32') : x))).to(dtype),
  );
}

/** It starts from the nearer end, so that weights of 0 and 1 give the ends exactly. */
function lerp(name: string, x: Tensor, end: Tensor, weight: Operand): Tensor {
  floatOperand(name, 'the tensor', x);
  if (typeof expect(name, 'weight', weight, KINDS.operand) === 'number') {
    const isNear = Math.abs(weight as number) < 0.5;
    return inFloat32(name, { x, end }, (a, b) =>
      (isNear ? a : b).add(b.sub(a).mul((weight as number) - (isNear ? 0 : 1))),
    );
  }
  return inFloat32(name, { x, end, weight: weight as Tensor }, (a, b, w) => {
    const isNear = w.abs().lt(0.5);
    return where(isNear, a, b).add(b.sub(a).mul(where(isNear, w, w.sub(1))));
  });
}

export interface ScaleOptions {
  /** Multiplies the product or quotient. */
  value?: number;
}

export interface NanToNumOptions {
  /** 0 by default. */
  nan?: number;
  /** The dtype's largest and least finite values by default. */
  posinf?: number;
  neginf?: number;
}

declare module '../../core/tensor' {
  interface Tensor {
    erfinv(): Tensor;
    square(): Tensor;
    reciprocal(): Tensor;
    isnan(): Tensor;
    isinf(): Tensor;
    isfinite(): Tensor;
    nanToNum(options?: NanToNumOptions): Tensor;
    /** For bool it is `not`. */
    bitwiseNot(): Tensor;
    /** `this + weight (end - this)` */
    lerp(end: Tensor, weight: Operand): Tensor;
    lerp_(end: Tensor, weight: Operand): this;
    /** `this + value a b` */
    addcmul(a: Tensor, b: Tensor, options?: ScaleOptions): Tensor;
    addcmul_(a: Tensor, b: Tensor, options?: ScaleOptions): this;
    /** `this + value a / b` */
    addcdiv(a: Tensor, b: Tensor, options?: ScaleOptions): Tensor;
    addcdiv_(a: Tensor, b: Tensor, options?: ScaleOptions): this;
    clamp_(min?: Operand | null, max?: Operand | null): this;
  }
}

for (const fn of ['mul', 'div'] as const) {
  const adder = (name: string, a: Tensor, b: Tensor, options: unknown): ((x: Tensor) => Tensor) => {
    const { value = 1 } = readOptions(name, options, { value: KINDS.number });
    return (x) => {
      if (fn === 'div') floatOperand(name, 'the tensor', x);
      return inFloat32(name, { x, a, b }, (sum, p, q) => sum.add(p.mul(value)[fn](q)));
    };
  };
  const name = `addc${fn}`;
  defineMethods({
    [name](this: Tensor, a: Tensor, b: Tensor, options?: ScaleOptions) {
      return adder(name, a, b, options)(this);
    },
    [`${name}_`](this: Tensor, a: Tensor, b: Tensor, options?: ScaleOptions) {
      return replaceWith(`${name}_`, this, [a, b], adder(`${name}_`, a, b, options));
    },
  });
}

/** Compares the size of each element with infinity, which an integer's is below. */
function sizeIs(name: string, x: Tensor, relation: 'eq' | 'lt'): Tensor {
  operand(name, 'the tensor', x);
  return temporaries(() => (isFloating(x.dtype) ? x : x.to('float32')).abs()[relation](Infinity));
}

defineMethods({
  erfinv() {
    return erfinv({ x: this });
  },
  square() {
    return operand('square', 'the tensor', this).dtype === 'bool' ? this.to('int32') : this.pow(2);
  },
  reciprocal() {
    return temporaries(() =>
      constantLike(operand('reciprocal', 'the tensor', this), 1, []).div(this),
    );
  },
  isnan() {
    return operand('isnan', 'the tensor', this).ne(this);
  },
  isinf() {
    return sizeIs('isinf', this, 'eq');
  },
  isfinite() {
    return sizeIs('isfinite', this, 'lt');
  },
  nanToNum(options) {
    const spec = { nan: KINDS.number, posinf: KINDS.number, neginf: KINDS.number };
    const given = readOptions('nanToNum', options, spec);
    const largest = LARGEST[operand('nanToNum', 'the tensor', this).dtype];
    if (largest === undefined) return this.clone();
    const { nan = 0, posinf = largest, neginf = -largest } = given;
    return nanToNum({ x: this, nan, posinf, neginf });
  },
  bitwiseNot() {
    if (this.dtype === 'bool') return this.not();
    if (isInteger(this.dtype)) return this.bitwiseXor(this.dtype === 'uint8' ? 255 : -1);
    throw badArgument('bitwiseNot', 'the tensor', 'an integer or bool', this, 'DTYPE_MISMATCH');
  },
  lerp(end, weight) {
    return lerp('lerp', this, end, weight);
  },
  lerp_(end, weight) {
    return replaceWith('lerp_', this, [end, weight], (x) => lerp('lerp_', x, end, weight));
  },
  clamp_(min, max) {
    return replaceWith('clamp_', this, [min, max], (x) => x.clamp(min, max));
  },
});
