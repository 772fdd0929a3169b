// Indexing by tensors. The kernels check each index, and never touch what lies outside the table.
import { badArgument } from '../../backend/errors';
import type { Shape } from '../../backend/view';
import {
  expect,
  expectDtype,
  expectFloating,
  expectShape,
  expectTensor,
  KINDS,
  numberThat,
  readOptions,
} from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { copiedBy } from '../../core/guards/lost-writes';
import { mode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { broadcastShapes } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { full } from '../creation';
import { dense } from '../layout/copies';
import { where } from '../pointwise/binary';
import { broadcasting, broadcastOf, numbered } from '../sharding/labels';
import { byDims, elementwise } from '../sharding/rules';
import { pointwise, type Operand } from '../shared/elementwise';

function denseIndices(indices: readonly Tensor[]): Tensor[] {
  const shape = broadcastShapes(
    'at',
    indices.map((index) => index.shape),
  );
  return indices.map((index) => index.expand(shape).contiguous());
}

function gatheredShape(table: Shape, indices: readonly Tensor[]): Shape {
  if (indices.length === 0 || indices.length > table.length) {
    throw badArgument(
      'at',
      'the number of indices',
      `from 1 to the tensor's rank, ${table.length}`,
      indices.length,
      'SHAPE_MISMATCH',
    );
  }
  indices.forEach((index, i) => expectDtype('at', `indices[${i}]`, index, 'int32'));
  return [...indices[0].shape, ...table.slice(indices.length)];
}

export const gather = register({
  name: 'gather',
  schema: { table: 'tensor', indices: 'tensors' },
  takesFloat8: ['table'],
  prepare: ({ table, indices }) => ({ table: dense(table), indices: denseIndices(indices) }),
  meta: ({ table, indices }) => ({
    shape: gatheredShape(table.shape, indices),
    dtype: table.dtype,
  }),
  sharding: byDims(({ table, indices }) => {
    const places = broadcastOf(indices);
    const row = table.shape.map((_, dim) => (dim < indices.length ? undefined : `row ${dim}`));
    return {
      args: { table: row, indices: ({ shape }) => broadcasting(shape, places) },
      out: [...numbered(places), ...row.slice(indices.length)],
      gathers: true,
    };
  }),
  launches: ({ table, indices }, out) => ({ kernel: 'Gather', table, rows: out, indices }),
  saves: ['indices'],
  backward: (grad, { table, indices }): { table: Tensor } => ({
    table: scatterSum({ rows: grad, indices, shape: table.shape }),
  }),
});

/** The transpose of `gather`: a table of `shape`, each row the sum of the `rows` that index it. */
export const scatterSum = register({
  name: 'scatterSum',
  schema: { rows: 'tensor', indices: 'tensors', shape: 'shape', distinct: 'boolean?' },
  prepare: ({ rows, indices }) => ({ rows: dense(rows), indices: denseIndices(indices) }),
  meta({ rows, indices, shape }) {
    expectFloating('scatterSum', 'rows', rows);
    expectShape('scatterSum', 'rows', rows, gatheredShape(shape, indices));
    return { shape, dtype: rows.dtype };
  },
  // Each rank adds up its own rows, where the indices' first dim is split.
  sharding: byDims(({ indices }) => {
    const places = broadcastOf(indices);
    const labels = places.map((_, dim) => (dim === 0 ? 'index' : undefined));
    return {
      args: { rows: labels, indices: (index) => broadcasting(index.shape, places, labels) },
      out: [],
      sums: 'index',
    };
  }),
  launches: ({ rows, indices, distinct = false }, out) => ({
    kernel: 'ScatterSum',
    table: out,
    rows,
    indices,
    distinct,
    adds: false,
  }),
  saves: ['indices'],
  backward: (grad, { indices }): { rows: Tensor } => ({ rows: gather({ table: grad, indices }) }),
});

export interface EmbeddingOptions {
  /** A row that gets no gradient. A negative one counts from the end. */
  paddingIdx?: number;
}

/** The option for a table of `count` rows, as a row's number. */
export function readPaddingIdx(
  caller: string,
  given: number | undefined,
  count: number,
): number | undefined {
  if (given === undefined) return undefined;
  const within = numberThat(
    `from ${-count} to ${count - 1}`,
    (row) => row >= -count && row < count,
  );
  return (expect(caller, 'paddingIdx', given, within) + count) % count;
}

/** The rows of `weight` that `ids` name: `[...ids.shape, weight.shape[1]]`. */
export function embedding(ids: Tensor, weight: Tensor, options?: EmbeddingOptions): Tensor {
  const { paddingIdx } = readOptions('embedding', options, { paddingIdx: KINDS.int });
  expectDtype('embedding', 'ids', expectTensor('embedding', 'ids', ids), 'int32');
  if (expectTensor('embedding', 'weight', weight).ndim !== 2)
    throw badArgument('embedding', 'weight', '[count, width]', weight, 'SHAPE_MISMATCH');
  if (ids.device !== weight.device) {
    throw badArgument(
      'embedding',
      'ids',
      `on ${weight.device}, like weight (use to('${weight.device}'))`,
      ids,
      'DEVICE_MISMATCH',
    );
  }
  const padding = readPaddingIdx('embedding', paddingIdx, weight.shape[0]);
  if (padding === undefined || !mode.grad || !weight.requiresGrad)
    return gather({ table: weight, indices: [ids] });
  return temporaries(() => {
    const rows = gather({ table: weight, indices: [ids] });
    return where(ids.eq(padding).unsqueeze(-1), rows.detach(), rows);
  });
}

declare module '../../core/tensor' {
  interface Tensor {
    /**
     * Indexes the leading dims by numbers or by int32 tensors, which broadcast. A negative index
     * counts from the end. Numbers alone give a view. With a tensor among the indices the result is
     * a copy, which `fill_`, `zero_` and `copy_` refuse, since the write would be lost.
     */
    at(...indices: Operand[]): Tensor;
  }
}

const fromEnd = register({
  name: 'fromEnd',
  schema: { index: 'tensor', size: 'size' },
  meta({ index }) {
    expectDtype('at', 'each index', index, 'int32');
    return { shape: index.shape, dtype: 'int32' };
  },
  sharding: elementwise,
  launches: ({ index, size }, out) =>
    pointwise('fromEnd', 'int32', out, [index, Math.min(size, 2 ** 31 - 1)]),
});

function expectIndex(x: Tensor, index: unknown, dim: number): void {
  if (typeof index !== 'number') return void expect('at', `indices[${dim}]`, index, KINDS.operand);
  const size = x.shape[dim] ?? Infinity;
  if (Number.isInteger(index) && index >= -size && index < size) return;
  const expected = `a whole number from ${-size} to ${size - 1}`;
  throw badArgument('at', `indices[${dim}]`, expected, index, 'INDEX_OUT_OF_RANGE');
}

defineMethods({
  at(...given) {
    given.forEach((index, dim) => expectIndex(this, index, dim));
    // A mod can capture only a few tensors, and each view would be one more.
    const isView = !mode.mod && given.length > 0 && given.length <= this.ndim;
    return temporaries(() => {
      if (isView && given.every((index) => typeof index === 'number'))
        return given.reduce((part, index) => part.select(0, index), this);
      const indices = given.map((index, dim) => {
        const size = this.shape[dim] ?? 0;
        if (typeof index === 'number')
          return full([], index < 0 ? index + size : index, {
            dtype: 'int32',
            device: this.device,
          });
        // In a mod a negative index is nearly always a difference of positions that lacks its offset.
        return mode.mod || index.dtype !== 'int32' ? index : fromEnd({ index, size });
      });
      return copiedBy('at', gather({ table: this, indices }));
    });
  },
});
