import { badArgument } from '../../backend/errors';
import type { DType } from '../../backend/view';
import { expectFloating, expectShape, oneOf, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { isInteger } from '../../core/dtype';
import { defineMethods, type Tensor } from '../../core/tensor';
import { where } from './binary';
import { floating, pointwise } from '../shared/elementwise';
import { widened } from '../shared/precision';
import { elementwise } from '../sharding/rules';

type ResultDtype = (x: Tensor, name: string) => DType;

const signed: ResultDtype = (x, name) => {
  if (x.dtype === 'bool')
    throw badArgument(name, 'x', 'a number tensor (use not() for bool)', x, 'DTYPE_MISMATCH');
  return x.dtype;
};
const real: ResultDtype = (x) => floating(x.dtype);
const wide: ResultDtype = (x) => widened(floating(x.dtype));

/** `slope` gets the gradient and either the input or the output, whichever it `saves`. */
function unary(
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

/** An activation, whose derivative is a kernel of its own. `curvature` is its second derivative. */
function activation(name: string, curvature: (x: Tensor) => Tensor): (x: Tensor) => Tensor {
  const backward = register({
    name: `${name}Backward`,
    schema: { grad: 'tensor', x: 'tensor' },
    meta({ grad, x }) {
      expectFloating(name, 'x', x);
      expectShape(`${name}Backward`, 'grad', grad, x.shape, 'like x');
      return { shape: x.shape, dtype: x.dtype };
    },
    launches: ({ grad, x }, out) => pointwise(`${name}Backward`, out.dtype, out, [grad, x]),
    saves: (needs) => ['x', needs.x && 'grad'],
    backward: (outer, { grad, x }, needs): { grad?: Tensor | false; x?: Tensor | false } => ({
      grad: needs.grad && backward({ grad: outer, x }),
      x: needs.x && curvature(x.to('float32')).mul(grad).mul(outer),
    }),
  });
  return unary(name, real, 'x', (grad, x) => backward({ grad, x }));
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

/** The second derivative of x · sigmoid(u), from u and its first two derivatives. */
function gatedCurvature(
  x: Tensor,
  u: Tensor,
  slope: Tensor | number,
  bend: Tensor | number,
): Tensor {
  const [on, off] = [u.sigmoid(), u.neg().sigmoid()];
  const spread = on.mul(off);
  const inner = spread.mul(off.sub(on)).mul(slope).mul(slope).add(spread.mul(bend));
  return spread.mul(slope).mul(2).add(x.mul(inner));
}

const exactGelu = activation('gelu', (x) => {
  const square = x.mul(x);
  return square
    .mul(-0.5)
    .exp()
    .mul(square.sub(2))
    .div(-Math.sqrt(2 * Math.PI));
});
const tanhGelu = activation('geluTanh', (x) => {
  const linear = Math.sqrt(8 / Math.PI);
  const cubic = 0.044715 * linear;
  const term = x.mul(x).mul(cubic);
  return gatedCurvature(x, term.add(linear).mul(x), term.mul(3).add(linear), x.mul(6 * cubic));
});

export interface GeluOptions {
  approximate?: 'none' | 'tanh';
}

export const GELU_OPTIONS = { approximate: oneOf('none', 'tanh') };

export function gelu(x: Tensor, options?: GeluOptions): Tensor {
  return readOptions('gelu', options, GELU_OPTIONS).approximate === 'tanh'
    ? tanhGelu(x)
    : exactGelu(x);
}

export const silu = activation('silu', (x) => gatedCurvature(x, x, 1, 0));

const reluOp = register({
  name: 'relu',
  schema: { x: 'tensor' },
  meta: ({ x }) => ({ shape: x.shape, dtype: signed(x, 'relu') }),
  sharding: elementwise,
  launches: ({ x }, out) => pointwise('maximum', out.dtype, out, [x, 0]),
  saves: ['out'],
  backward: (grad, { out }) => ({ x: where(out.gt(0), grad, 0) }),
});

export function relu(x: Tensor): Tensor {
  return reluOp({ x });
}
