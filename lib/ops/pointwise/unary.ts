// The pointwise functions of one tensor that are its methods.
import { badArgument } from '../../backend/errors';
import type { DType } from '../../backend/view';
import { expectFloating } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { isInteger } from '../../core/dtype';
import { defineMethods, type Tensor } from '../../core/tensor';
import { elementwise } from '../sharding/rules';
import { floating, pointwise } from '../shared/elementwise';
import { widened } from '../shared/precision';

type ResultDtype = (x: Tensor, name: string) => DType;

export const signed: ResultDtype = (x, name) => {
  if (x.dtype === 'bool')
    throw badArgument(name, 'x', 'a number tensor (use not() for bool)', x, 'DTYPE_MISMATCH');
  return x.dtype;
};
export const real: ResultDtype = (x) => floating(x.dtype);
const wide: ResultDtype = (x) => widened(floating(x.dtype));

/** `slope` gets the gradient and either the input or the output, whichever it `saves`. */
export function unary(
  name: string,
  dtype: ResultDtype,
  saves: 'x' | 'out' | undefined,
  slope: (grad: Tensor, saved: Tensor) => Tensor,
): (x: Tensor) => Tensor {
  const op = register({
    name,
    schema: { x: 'tensor' },
    meta: ({ x }) => ({ shape: x.shape, dtype: dtype(x, name) }),
    sharding: elementwise,
    launches: ({ x }, out) => pointwise(name, out.dtype, out, [x]),
    saves: saves && [saves],
    backward: (grad, args) => ({ x: slope(grad, args[saves ?? 'x']) }),
  });
  return (x) => op({ x });
}

const flat = (grad: Tensor): Tensor => grad.newFull(grad.shape, 0);

/** Integers stay as they are. */
function rounding(name: string): (x: Tensor) => Tensor {
  const op = unary(name, (x) => (expectFloating(name, 'x', x), x.dtype), undefined, flat);
  return (x) => (isInteger(signed(x, name)) ? x.clone() : op(x));
}

const FUNCTIONS = {
  neg: unary('neg', signed, undefined, (grad) => grad.neg()),
  abs: unary('abs', signed, 'x', (grad, x) => grad.mul(x.sign())),
  sign: unary('sign', signed, undefined, flat),
  exp: unary('exp', wide, 'out', (grad, out) => grad.mul(out)),
  log: unary('log', wide, 'x', (grad, x) => grad.div(x)),
  sqrt: unary('sqrt', real, 'out', (grad, out) => grad.div(out.mul(2))),
  rsqrt: unary('rsqrt', wide, 'out', (grad, out) => grad.mul(out.pow(3)).mul(-0.5)),
  tanh: unary('tanh', real, 'out', (grad, out) => grad.mul(out.mul(out).neg().add(1))),
  sigmoid: unary('sigmoid', real, 'out', (grad, out) => grad.mul(out).mul(out.neg().add(1))),
  sin: unary('sin', real, 'x', (grad, x) => grad.mul(x.cos())),
  cos: unary('cos', real, 'x', (grad, x) => grad.mul(x.sin()).neg()),
  erf: unary('erf', real, 'x', (grad, x) =>
    x
      .to('float32')
      .square()
      .neg()
      .exp()
      .mul(2 / Math.sqrt(Math.PI))
      .mul(grad),
  ),
  log1p: unary('log1p', wide, 'x', (grad, x) => grad.div(x.add(1))),
  expm1: unary('expm1', wide, 'x', (grad, x) => grad.mul(x.exp())),
  log2: unary('log2', wide, 'x', (grad, x) => grad.div(x).mul(Math.LOG2E)),
  exp2: unary('exp2', wide, 'out', (grad, out) => grad.mul(out).mul(Math.LN2)),
  floor: rounding('floor'),
  ceil: rounding('ceil'),
  round: rounding('round'),
  trunc: rounding('trunc'),
};

declare module '../../core/tensor' {
  interface Tensor {
    neg(): Tensor;
    abs(): Tensor;
    sign(): Tensor;
    exp(): Tensor;
    log(): Tensor;
    sqrt(): Tensor;
    rsqrt(): Tensor;
    tanh(): Tensor;
    sigmoid(): Tensor;
    sin(): Tensor;
    cos(): Tensor;
    erf(): Tensor;
    log1p(): Tensor;
    expm1(): Tensor;
    log2(): Tensor;
    exp2(): Tensor;
    floor(): Tensor;
    ceil(): Tensor;
    /** Halves go to the even neighbour. */
    round(): Tensor;
    trunc(): Tensor;
  }
}

for (const [name, apply] of Object.entries(FUNCTIONS)) {
  defineMethods({
    [name](this: Tensor) {
      return apply(this);
    },
  });
}
