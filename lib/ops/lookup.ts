// Indexing by tensors. The kernels check each index, and never touch what lies outside the table.
import { badArgument } from '../backend/errors';
import type { Shape } from '../backend/view';
import {
  expect,
  expectDtype,
  expectFloating,
  expectShape,
  expectTensor,
  KINDS,
} from '../core/checks';
import { register } from '../core/dispatch';
import { temporaries } from '../core/scope';
import { broadcastShapes } from '../core/shape';
import { defineMethods, type Tensor } from '../core/tensor';
import { dense } from './copies';
import { full } from './creation';
import type { Operand } from './elementwise';
import { broadcasting, broadcastOf, numbered } from './sharding/labels';
import { byDims } from './sharding/rules';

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

const gather = register({
  name: 'gather',
  schema: { table: 'tensor', indices: 'tensors' },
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
  launches: ({ table, indices }, out) => ({ kernel: 'Gather', tensors: [table, out, ...indices] }),
  saves: ['indices'],
  backward: (grad, { table, indices }): { table: Tensor } => ({
    table: scatterSum({ rows: grad, indices, shape: table.shape }),
  }),
});

/** The transpose of `gather`: a table of `shape`, each row the sum of the `rows` that index it. */
export const scatterSum = register({
  name: 'scatterSum',
  schema: { rows: 'tensor', indices: 'tensors', shape: 'shape' },
  prepare: ({ rows, indices }) => ({ rows: dense(rows), indices: denseIndices(indices) }),
  meta({ rows, indices, shape }) {
    expectFloating('scatterSum', 'rows', rows);
    expectShape('scatterSum', 'rows', rows, gatheredShape(shape, indices));
    return { shape, dtype: rows.dtype };
  },
  launches: ({ rows, indices }, out) => ({
    kernel: 'ScatterSum',
    tensors: [out, rows, ...indices],
  }),
  saves: ['indices'],
  backward: (grad, { indices }): { rows: Tensor } => ({ rows: gather({ table: grad, indices }) }),
});

/** The rows of `weight` that `ids` name: `[...ids.shape, weight.shape[1]]`. */
export function embedding(ids: Tensor, weight: Tensor): Tensor {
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
  return gather({ table: weight, indices: [ids] });
}

declare module '../core/tensor' {
  interface Tensor {
    /** Indexes the leading dims by int32 tensors, which broadcast, or numbers. A negative one is out of range. */
    at(...indices: Operand[]): Tensor;
  }
}

defineMethods({
  at(...given) {
    return temporaries(() => {
      const indices = given.map((index, dim) => {
        if (typeof index !== 'number')
          return expect('at', `indices[${dim}]`, index, KINDS.operand) as Tensor;
        const size = this.shape[dim] ?? Infinity;
        if (Number.isInteger(index) && index >= 0 && index < size)
          return full([], index, { dtype: 'int32', device: this.device });
        throw badArgument(
          'at',
          `indices[${dim}]`,
          `a whole number from 0 to ${size - 1}`,
          index,
          'INDEX_OUT_OF_RANGE',
        );
      });
      return gather({ table: this, indices });
    });
  },
});
