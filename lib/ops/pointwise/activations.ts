// The activation functions.
import { expectFloating, expectShape, KINDS, oneOf, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { type Tensor } from '../../core/tensor';
import { select } from '../../ir/trace';
import { elementwise } from '../sharding/rules';
import { registerPointwise } from '../shared/bodies';
import { floating, pointwise } from '../shared/elementwise';
import { widened } from '../shared/precision';
import { where } from './binary';
import { real, signed, unary } from './unary';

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
  backward: (grad, { out }) => ({ x: where(out.le(0), 0, grad) }),
});

export function relu(x: Tensor): Tensor {
  return reluOp({ x });
}

const softplusOp = registerPointwise({
  name: 'softplus',
  schema: { x: 'tensor', beta: 'finite', threshold: 'number' },
  dtype: ({ x }) => widened(floating(x.dtype)),
  body({ x, beta, threshold }) {
    const scaled = x.mul(beta);
    return select(scaled.gt(threshold), x, scaled.exp().log1p().div(beta));
  },
  saves: ['x'],
  backward(grad, { x, beta, threshold }) {
    const scaled = x.to('float32').mul(beta);
    return { x: where(scaled.gt(threshold), grad, grad.mul(scaled.sigmoid())) };
  },
});

/** `log(1 + exp(beta x)) / beta`, or `x` where `beta x` is above `threshold` (20). */
export function softplus(x: Tensor, options?: { beta?: number; threshold?: number }): Tensor {
  const spec = { beta: KINDS.finite, threshold: KINDS.number };
  const { beta = 1, threshold = 20 } = readOptions('softplus', options, spec);
  return softplusOp({ x, beta, threshold });
}

const logSigmoidOp = registerPointwise({
  name: 'logSigmoid',
  schema: { x: 'tensor' },
  dtype: ({ x }) => widened(floating(x.dtype)),
  body: ({ x }) => x.minimum(0).sub(x.abs().neg().exp().log1p()),
  saves: ['x'],
  backward: (grad, { x }) => ({ x: grad.mul(x.to('float32').neg().sigmoid()) }),
});

export function logSigmoid(x: Tensor): Tensor {
  return logSigmoidOp({ x });
}

const leakyReluOp = registerPointwise({
  name: 'leakyRelu',
  schema: { x: 'tensor', negativeSlope: 'finite' },
  dtype: ({ x }) => floating(x.dtype),
  body: ({ x, negativeSlope }) => select(x.gt(0), x, x.mul(negativeSlope)),
  saves: ['x'],
  backward: (grad, { x, negativeSlope }) => ({ x: where(x.gt(0), grad, grad.mul(negativeSlope)) }),
});

/** `negativeSlope` is 0.01 by default. */
export function leakyRelu(x: Tensor, options?: { negativeSlope?: number }): Tensor {
  const { negativeSlope = 0.01 } = readOptions('leakyRelu', options, {
    negativeSlope: KINDS.finite,
  });
  return leakyReluOp({ x, negativeSlope });
}

const eluOp = registerPointwise({
  name: 'elu',
  schema: { x: 'tensor', alpha: 'finite' },
  dtype: ({ x }) => floating(x.dtype),
  body: ({ x, alpha }) => select(x.gt(0), x, x.expm1().mul(alpha)),
  saves: ['x'],
  backward: (grad, { x, alpha }) => ({
    x: where(x.gt(0), grad, x.to('float32').clamp(null, 0).exp().mul(alpha).mul(grad)),
  }),
});

/** `x` where it is positive, and elsewhere `alpha (exp(x) - 1)`. */
export function elu(x: Tensor, options?: { alpha?: number }): Tensor {
  const { alpha = 1 } = readOptions('elu', options, { alpha: KINDS.finite });
  return eluOp({ x, alpha });
}
