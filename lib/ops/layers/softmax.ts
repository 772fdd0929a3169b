import { badArgument } from '../../backend/errors';
import type { DType } from '../../backend/view';
import { expectFloating, KINDS, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { isFloating } from '../../core/dtype';
import { withMode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { axis } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { dense } from '../layout/copies';
import { alongDim } from '../sharding/rules';
import { widened } from '../shared/precision';

/** The op works along the last dim; the function that this returns, along any. */
function softmaxOp(
  name: string,
  log: boolean,
  slope: (grad: Tensor, out: Tensor) => Tensor,
): (x: Tensor, dim: number, options: unknown) => Tensor {
  const op = register({
    name,
    schema: { x: 'tensor' },
    prepare: ({ x }) => ({ x: dense(x) }),
    meta({ x }) {
      expectFloating(name, 'x', x);
      axis(name, 'dim', -1, x.ndim);
      return { shape: x.shape, dtype: widened(x.dtype) };
    },
    sharding: alongDim,
    launches: ({ x }, out) => ({ kernel: 'Softmax', x, out, log }),
    saves: ['out'], // The gradient needs only the result, so x can be freed early.
    backward: (grad, { out }) => ({ x: slope(grad.to('float32'), out.to('float32')) }),
  });
  const along = (x: Tensor, dim: number): Tensor => {
    if (axis(name, 'dim', dim, x.ndim) === x.ndim - 1) return op({ x });
    return temporaries(() =>
      op({ x: x.transpose(dim, -1) })
        .transpose(dim, -1)
        .contiguous(),
    );
  };
  return (x, dim, options) => {
    const { dtype } = readOptions(name, options, { dtype: KINDS.dtype });
    if (!dtype) return along(x, dim);
    if (!isFloating(dtype)) throw badArgument(name, 'dtype', 'floating', dtype, 'DTYPE_MISMATCH');
    return withMode({ autocast: undefined }, () => temporaries(() => along(x.to(dtype), dim)));
  };
}

const KEEP = { keepdim: true };
const softmax = softmaxOp('softmax', false, (grad, out) =>
  out.mul(grad.sub(grad.mul(out).sum(-1, KEEP))),
);
const logSoftmax = softmaxOp('logSoftmax', true, (grad, out) =>
  grad.sub(out.exp().mul(grad.sum(-1, KEEP))),
);

declare module '../../core/tensor' {
  interface Tensor {
    /** Along the last dim unless told which. With `dtype`, the input is first cast to that. */
    softmax(dim?: number, options?: { dtype?: DType }): Tensor;
    logSoftmax(dim?: number, options?: { dtype?: DType }): Tensor;
  }
}

defineMethods({
  softmax(dim = -1, options) {
    return softmax(this, dim, options);
  },
  logSoftmax(dim = -1, options) {
    return logSoftmax(this, dim, options);
  },
});
