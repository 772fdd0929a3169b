import * as ft from 'flashtrace';

let count = 0;

export const likeX = ({ x }) => ({ shape: x.shape, dtype: x.dtype });

/** An op of `x` under a fresh name. Its `kernel`, which doubles by default, serves every backend. */
export function customOp({ kernel = ({ x }, out) => out.copy_(x.mul(2)), ...definition } = {}) {
  return ft.defineOp({
    name: `custom${++count}`,
    schema: { x: 'tensor' },
    meta: likeX,
    kernels: { cpu: kernel, cuda: kernel, hip: kernel },
    ...definition,
  });
}
