// Filling, selecting and finding elements by a mask.
import { expect, expectDtype, expectShape, KINDS, readOptions } from '../../core/checks';
import { temporaries } from '../../core/scope';
import { broadcastShapes, denseStrides } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { arange, empty } from '../creation';
import { cat, stack } from '../layout/joins';
import { where } from '../pointwise/binary';
import { replaceWith } from '../pointwise/in-place';
import { expectHeld, type Operand } from '../shared/elementwise';
import { operand } from '../shared/operands';
import { searchsorted } from './sorting';

function expectMask(name: string, x: Tensor, mask: Tensor): void {
  operand(name, 'the tensor', x);
  expectDtype(name, 'mask', operand(name, 'mask', mask, x), 'bool');
  broadcastShapes(name, [x.shape, mask.shape]);
}

function fillMasked(name: string, x: Tensor, mask: Tensor, given: Operand | boolean): Tensor {
  expectMask(name, x, mask);
  const value = typeof given === 'boolean' ? Number(given) : given;
  if (typeof expect(name, 'value', value, KINDS.operand) !== 'number')
    expectShape(name, 'value', operand(name, 'value', value, x), []);
  expectHeld(name, 'value', value, x.dtype);
  return temporaries(() => {
    if (typeof value !== 'number') return where(mask, value.to(x.dtype), x);
    return where(mask, x.dtype === 'bool' ? x.newFull([], value) : value, x);
  });
}

export interface SelectionOptions {
  /** The result's length: the first so many, with `fillValue` after the last. It spares a graph break. */
  size?: number;
  fillValue?: number;
}

const SELECTION_OPTIONS = { size: KINDS.size, fillValue: KINDS.number };

/** The row-major positions of the elements that are true. Each past the last is their `numel`. */
function positionsOf(flags: Tensor, size: number | undefined): Tensor {
  const counts = flags.flatten().cumsum(0);
  const found = size ?? (flags.numel() > 0 ? Number(counts.select(0, -1).item()) : 0);
  return searchsorted(counts, arange(found, { device: flags.device }), { right: true });
}

declare module '../../core/tensor' {
  interface Tensor {
    maskedFill(mask: Tensor, value: Operand | boolean): Tensor;
    maskedFill_(mask: Tensor, value: Operand | boolean): this;
    /**
     * The elements where `mask` is true, as a vector. Finding their count breaks a graph, unless
     * you give a `size`. `fillValue` is 0 by default.
     */
    maskedSelect(mask: Tensor, options?: SelectionOptions): Tensor;
    /**
     * The index of each element other than 0, as int32 `[count, ndim]`. Finding the count breaks a
     * graph, unless you give a `size`. `fillValue` is -1 by default.
     */
    nonzero(options?: SelectionOptions): Tensor;
  }
}

defineMethods({
  maskedFill(mask, value) {
    return fillMasked('maskedFill', this, mask, value);
  },
  maskedFill_(mask, value) {
    return replaceWith('maskedFill_', this, [value], (x) =>
      fillMasked('maskedFill_', x, mask, value),
    );
  },
  maskedSelect(mask, options) {
    const { size, fillValue = 0 } = readOptions('maskedSelect', options, SELECTION_OPTIONS);
    expectMask('maskedSelect', this, mask);
    expectHeld('maskedSelect', 'fillValue', fillValue, this.dtype);
    const shape = broadcastShapes('maskedSelect', [this.shape, mask.shape]);
    return temporaries(() => {
      const filled = cat([this.expand(shape).flatten(), this.newFull([1], fillValue)]);
      return filled.indexSelect(0, positionsOf(mask.expand(shape), size));
    });
  },
  nonzero(options) {
    const { size, fillValue = -1 } = readOptions('nonzero', options, SELECTION_OPTIONS);
    const { shape, device } = operand('nonzero', 'the tensor', this);
    expectHeld('nonzero', 'fillValue', fillValue, 'int32');
    return temporaries(() => {
      const positions = positionsOf(this.ne(0), size);
      if (shape.length === 0) return empty([positions.numel(), 0], { dtype: 'int32', device });
      const coordinates = denseStrides(shape).map((stride, dim) =>
        positions.floorDiv(stride).remainder(Math.max(shape[dim], 1)),
      );
      return where(positions.lt(this.numel()).unsqueeze(1), stack(coordinates, 1), fillValue);
    });
  },
});
