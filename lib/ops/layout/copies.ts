// Ops that move elements without changing them: clones and transfers.
import { canonical, isDevice, type Device } from '../../backend/device';
import { badArgument } from '../../backend/errors';
import { BYTES, type DType } from '../../backend/view';
import { expectFloating, expect, KINDS, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import type { Spec } from '../../core/dispatch/registry';
import { temporaries } from '../../core/scope';
import { isContiguous } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { elementwise } from '../sharding/rules';
import { cast, convert } from './casts';

/** For `prepare`: `x` itself if it is contiguous, else a copy. */
export function dense<T extends Tensor | undefined>(x: T): T {
  return x && !isContiguous(x) ? (x.clone() as T) : x;
}

/** A floating argument as dense float32. Where it is that already, it is the same handle. */
export function denseFloats(where: string, name: string, x: Tensor): Tensor {
  expectFloating(where, name, x);
  return dense(x.dtype === 'float32' ? x : x.to('float32'));
}

/** `result`, or a copy if it shares the memory of `x`. */
export const unshared = (result: Tensor, x: Tensor): Tensor =>
  result.storage === x.storage ? result.clone() : result;

function throughHost({ x }: { x: Tensor }, out: Tensor): void {
  if (out.device === 'meta') return;
  const size = BYTES[x.dtype];
  const bytes = x.numel() * size;
  const buffer = new Uint8Array(Math.min(bytes, 64 << 20));
  for (let done = 0; done < bytes; done += buffer.length) {
    const piece = buffer.subarray(0, bytes - done);
    x.storage.read(x.offset * size + done, piece);
    out.storage.write(out.offset * size + done, piece);
  }
}

const transfer = register({
  name: 'transfer',
  schema: { x: 'tensor', device: 'device' },
  takesFloat8: ['x'],
  prepare: ({ x }) => ({ x: dense(x) }),
  meta: ({ x, device }: { x: Tensor; device: Device }): Spec => {
    if (x.device === 'meta')
      throw badArgument('to', 'the tensor', 'one that has data', x, 'DEVICE_MISMATCH');
    return { shape: x.shape, dtype: x.dtype, device: canonical(device) };
  },
  sharding: elementwise,
  kernels: { cpu: throughHost, cuda: throughHost, hip: throughHost },
  backward: (grad, { x }) => ({ x: grad.to(x.device) }),
});

export interface Placement {
  dtype?: DType;
  device?: Device;
}

export const PLACEMENT = { dtype: KINDS.dtype, device: KINDS.device };

/** What `to` accepts. */
export function readPlacement(target: unknown, dtype?: unknown): Placement {
  if (dtype !== undefined) {
    return {
      device: expect('to', 'the first of two arguments', target, KINDS.device),
      dtype: expect('to', 'dtype', dtype, KINDS.dtype),
    };
  }
  if (isDevice(target)) return { device: target };
  if (KINDS.dtype.test(target)) return { dtype: target };
  if (typeof target === 'object') return readOptions('to', target, PLACEMENT);
  throw badArgument(
    'to',
    'the target',
    `a device (${KINDS.device.expected}) or a dtype (${KINDS.dtype.expected})`,
    target,
  );
}

declare module '../../core/tensor' {
  interface Tensor {
    /** A contiguous copy. */
    clone(): Tensor;
    /** A copy, or a new handle on the same memory where none is needed. */
    contiguous(): Tensor;
    /**
     * Converts to a device, a dtype, or both in that order. The result is always a new tensor,
     * which shares this one's memory if no conversion is needed.
     *
     * A float that becomes an integer loses its fraction. NaN, an infinity or a value outside the
     * dtype's range is an error, so use `nanToNum` and `clamp` first where those can occur. Only in
     * a mod is there no check: the value saturates, and NaN becomes 0. An integer that becomes a
     * narrower one keeps its low bits.
     */
    to(target: Device | DType | Placement): Tensor;
    to(device: Device, dtype?: DType): Tensor;
  }
}

defineMethods({
  clone() {
    return cast({ x: this, dtype: this.dtype });
  },
  contiguous() {
    return this.isContiguous() ? this.view(this.shape) : this.clone();
  },
  to(target: unknown, newDtype?: unknown) {
    this.expectUsable('to', 'the tensor');
    const { dtype = this.dtype, device = this.device } = readPlacement(target, newDtype);
    if (canonical(device) === this.device)
      return dtype === this.dtype ? this.expand(this.shape) : convert(this, dtype);
    return temporaries(() =>
      transfer({ x: dtype === this.dtype ? this : convert(this, dtype), device }),
    );
  },
});
