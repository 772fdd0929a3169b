// Reading and writing whole slices by index.
import { expectDtype, expectShape, KINDS, readOptions } from '../../core/checks';
import { isFloating } from '../../core/dtype';
import { temporaries } from '../../core/scope';
import { defineMethods, type Tensor } from '../../core/tensor';
import { checked, load } from '../../ir/trace';
import { constantLike } from '../creation';
import { timesAlpha, type AddOptions } from '../pointwise/binary';
import { replaceWith } from '../pointwise/in-place';
import { numbered } from '../sharding/labels';
import { byDims } from '../sharding/rules';
import { registerBody } from '../shared/bodies';
import { dimOf, expectLayout, indexOperand, operand } from '../shared/operands';
import { gather, scatterSum } from './lookup';
import { scatterAs } from './scatter';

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
});
