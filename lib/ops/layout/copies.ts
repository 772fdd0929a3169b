// Ops that move elements without changing them: clones, transfers and joins.
import { canonical, isDevice, type Device } from '../../backend/device';
import { badArgument, formatShape } from '../../backend/errors';
import { BYTES, viewOf, type DType } from '../../backend/view';
import { expectFloating, expect, KINDS, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import type { Spec } from '../../core/dispatch/registry';
import { temporaries } from '../../core/scope';
import { axis, isContiguous, sameShape } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { numbered } from '../sharding/labels';
import { byDims, elementwise } from '../sharding/rules';
import { commonDtype, copy } from '../shared/elementwise';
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

const catOp = register({
  name: 'cat',
  schema: { tensors: 'tensors', dim: 'int' },
  takesFloat8: ['tensors'],
  meta({ tensors, dim: given }) {
    if (tensors.length === 0) throw badArgument('cat', 'tensors', 'at least one tensor', tensors);
    const { shape } = tensors[0];
    const dim = axis('cat', 'dim', given, shape.length);
    let size = 0;
    tensors.forEach((tensor, index) => {
      if (!sameShape(tensor.shape, shape.with(dim, tensor.shape[dim]))) {
        throw badArgument(
          'cat',
          `tensors[${index}]`,
          `of shape ${formatShape(shape)}, but for dim ${dim}`,
          tensor,
          'SHAPE_MISMATCH',
        );
      }
      size += tensor.shape[dim];
    });
    return { shape: shape.with(dim, size), dtype: commonDtype(tensors) };
  },
  sharding: byDims(({ tensors, dim }) => {
    const labels = numbered(tensors[0].shape, dim);
    return { args: { tensors: labels }, out: labels };
  }),
  launches({ tensors, dim: given }, out) {
    const dim = axis('cat', 'dim', given, out.shape.length);
    let offset = out.offset;
    return tensors.map((tensor) => {
      const part = viewOf(out, { offset, shape: tensor.shape });
      offset += tensor.shape[dim] * out.strides[dim];
      return copy(part, tensor);
    });
  },
  backward: (grad, { tensors, dim }) => ({
    tensors: grad.split(
      tensors.map(({ shape }) => shape.at(dim) ?? 0),
      dim,
    ),
  }),
});

/** Joins tensors along a dim that they have. */
export function cat(tensors: readonly Tensor[], dim = 0): Tensor {
  return catOp({ tensors, dim });
}

/** Joins tensors of one shape along a new dim. */
export function stack(tensors: readonly Tensor[], dim = 0): Tensor {
  expect('stack', 'tensors', tensors, KINDS.tensors).forEach((tensor, index) => {
    tensor.expectUsable('stack', `tensors[${index}]`);
    if (sameShape(tensor.shape, tensors[0].shape)) return;
    throw badArgument(
      'stack',
      `tensors[${index}]`,
      `of shape ${formatShape(tensors[0].shape)}`,
      tensor,
      'SHAPE_MISMATCH',
    );
  });
  if (tensors.length === 0) throw badArgument('stack', 'tensors', 'at least one tensor', tensors);
  axis('stack', 'dim', dim, tensors[0].ndim + 1);
  return temporaries(() =>
    cat(
      tensors.map((tensor) => tensor.unsqueeze(dim)),
      dim,
    ),
  );
}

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
