// Reading and writing whole slices by index, and elements by mask.
import { badArgument } from '../../backend/errors';
import { expect, expectDtype, expectShape, KINDS, readOptions } from '../../core/checks';
import { isFloating } from '../../core/dtype';
import { temporaries } from '../../core/scope';
import { broadcastShapes, denseStrides } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { checked, load } from '../../ir/trace';
import { arange, constantLike, empty } from '../creation';
import { cat, stack } from '../layout/copies';
import { timesAlpha, where, type AddOptions } from '../pointwise/binary';
import { replaceWith } from '../pointwise/in-place';
import { numbered } from '../sharding/labels';
import { byDims, elementwise } from '../sharding/rules';
import { registerBody } from '../shared/bodies';
import { expectHeld, type Operand } from '../shared/elementwise';
import { dimOf, expectLayout, indexOperand, operand } from '../shared/operands';
import { gather, scatterSum } from './lookup';
import { scatterAs } from './scatter';
import { searchsorted } from './sorting';

/** A list of indices into `dim`, where a scalar counts as a list of one. */
function listFor(name: string, x: Tensor, index: Tensor): Tensor {
  expectLayout(name, 'index', index, indexOperand(name, 'index', index, x).ndim <= 1, 'a vector');
  return index.reshape([index.numel()]);
}

/** The list as an index for each element of `source`, as `scatter` takes them. */
function spread(list: Tensor, dim: number, { shape }: Tensor): Tensor {
  return list.view(shape.map((size, d) => (d === dim ? size : 1))).expand(shape);
}

function writeSlices(
  name: string,
  [x, given, index, source]: [x: Tensor, dim: number, index: Tensor, source: Tensor],
  write: (dim: number, list: Tensor) => Tensor,
): Tensor {
  const dim = dimOf(name, x, given);
  return temporaries(() => {
    const list = listFor(name, x, index);
    expectDtype(name, 'source', operand(name, 'source', source, x), x.dtype, 'the tensor');
    expectShape(name, 'source', source, x.shape.with(dim, list.numel()), 'a slice for each index');
    return write(dim, list);
  });
}

type Slices = Parameters<typeof writeSlices>[1];

const ADD_OPTIONS = { alpha: KINDS.number };

function addSlices(name: string, slices: Slices, options: unknown): Tensor {
  const [x, , , source] = slices;
  return writeSlices(name, slices, (dim, list) => {
    const terms = timesAlpha(name, x, source, options) as Tensor;
    if (!isFloating(x.dtype))
      return x.scatterAdd(dim, spread(list, dim, source), terms.to(x.dtype));
    const rows = terms.transpose(0, dim);
    const sums = scatterSum({ rows, indices: [list], shape: rows.shape.with(0, x.shape[dim]) });
    return x.add(sums.transpose(0, dim)).to(x.dtype);
  });
}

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

const checkedBelowOp = registerBody({
  name: 'checkedBelow',
  schema: { x: 'tensor', limit: 'size' },
  meta: ({ x }) => ({ shape: x.shape, dtype: indexOperand('checkedBelow', 'x', x).dtype }),
  sharding: elementwise,
  body: ({ x, limit }, at) => checked(load(x, at), Math.min(limit, 2 ** 31 - 1)),
});

/** `x`, and a fault for any element that is not from 0 to below `limit`. */
export function checkedBelow(x: Tensor, limit: number): Tensor {
  return checkedBelowOp({ x, limit });
}

const oneHotOp = registerBody({
  name: 'oneHot',
  schema: { x: 'tensor', numClasses: 'count' },
  meta({ x, numClasses }) {
    expectDtype('oneHot', 'x', x, 'int32');
    return { shape: [...x.shape, numClasses], dtype: 'int32' };
  },
  sharding: elementwise,
  body: ({ x, numClasses }, at) =>
    checked(load(x, at.slice(0, -1)), numClasses).eq(at[at.length - 1]),
});

/** int32 `[...x.shape, numClasses]`. Without `numClasses` it reads the largest class to the host. */
export function oneHot(x: Tensor, numClasses?: number): Tensor {
  if (indexOperand('oneHot', 'x', x).numel() === 0 && numClasses === undefined)
    throw badArgument('oneHot', 'numClasses', 'given for an empty tensor', numClasses);
  const largest = (): number => temporaries(() => Number(x.max().item()));
  return oneHotOp({ x, numClasses: numClasses ?? Math.max(largest(), 0) + 1 });
}

declare module '../../core/tensor' {
  interface Tensor {
    /** The slices of `dim` that a vector of indices names. */
    indexSelect(dim: number, index: Tensor): Tensor;
    /** A copy with slice `i` of `source` added to slice `index[i]`. It always repeats its bits. */
    indexAdd(dim: number, index: Tensor, source: Tensor, options?: AddOptions): Tensor;
    indexAdd_(dim: number, index: Tensor, source: Tensor, options?: AddOptions): this;
    /** A copy with slice `i` of `source` in the place of slice `index[i]`. */
    indexCopy(dim: number, index: Tensor, source: Tensor): Tensor;
    indexCopy_(dim: number, index: Tensor, source: Tensor): this;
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

const selectSlices = registerBody({
  name: 'indexSelect',
  schema: { x: 'tensor', dim: 'size', index: 'tensor' },
  meta({ x, dim, index }) {
    indexOperand('indexSelect', 'index', index);
    expectLayout('indexSelect', 'index', index, index.ndim === 1, 'a vector');
    return { shape: x.shape.with(dimOf('indexSelect', x, dim), index.shape[0]), dtype: x.dtype };
  },
  sharding: byDims(({ x, dim }) => ({
    args: { x: numbered(x.shape, dim), index: [dim] },
    out: numbered(x.shape),
  })),
  body: ({ x, dim, index }, at) =>
    load(x, at.with(dim, checked(load(index, [at[dim]]), x.shape[dim]))),
  saves: ['index'],
  backward: (grad, { x, dim, index }) => ({
    x: constantLike(grad, 0, x.shape).indexAdd(dim, index, grad),
  }),
});

defineMethods({
  indexSelect(given, index) {
    const dim = dimOf('indexSelect', this, given);
    return temporaries(() => {
      const list = listFor('indexSelect', this, index);
      // Whole rows move fastest by `embedding`'s kernel.
      if (dim === 0 && this.isContiguous()) return gather({ table: this, indices: [list] });
      return selectSlices({ x: this, dim, index: list });
    });
  },
  indexAdd(dim, index, source, options) {
    readOptions('indexAdd', options, ADD_OPTIONS);
    return addSlices('indexAdd', [this, dim, index, source], options);
  },
  indexAdd_(dim, index, source, options) {
    readOptions('indexAdd_', options, ADD_OPTIONS);
    return replaceWith('indexAdd_', this, [source], (x) =>
      addSlices('indexAdd_', [x, dim, index, source], options),
    );
  },
  indexCopy(dim, index, source) {
    return writeSlices('indexCopy', [this, dim, index, source], (along, list) =>
      this.scatter(along, spread(list, along, source), source),
    );
  },
  indexCopy_(dim, index, source) {
    writeSlices('indexCopy_', [this, dim, index, source], (along, list) =>
      scatterAs('indexCopy_', this, along, spread(list, along, source), source),
    );
    return this;
  },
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
