// Programs that add up a few looked-up rows, each with the kernels that a GPU is to run for it.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { relativeError, spacing } from './numbers.mjs';
import { sampler } from './tensors.mjs';

export const LOOKUP_SUMS = {
  'a sum alone': [({ ids, table }) => [ft.embedding(ids, table).sum(1)], ['gather+sum']],
  'a mean over indices that start within their storage': [
    ({ ids, table }) => [ft.embedding(ids.narrow(0, 1, ids.shape[0] - 1), table).mean(1)],
    ['gather+mean'],
  ],
  'a sum that a residual and a norm follow': [
    ({ ids, table, x }) => {
      const sum = x.add(ft.embedding(ids, table).sum(1, { dtype: 'float32' }));
      return [sum, ft.rmsNorm(sum)];
    },
    ['gather+sum+add+rmsNorm'],
  ],
  'a sum that is added to its own table': [
    ({ ids, x }) => {
      const table = x.cumsum(0);
      return [table.add_(ft.embedding(ids, table).sum(1))];
    },
    ['cumsum', 'gather+sum', 'add_'],
  ],
};

export function lookupOperands([rows, terms, columns], dtype, device) {
  ft.manualSeed(rows);
  const sample = sampler(device);
  const ids = ft.randint(0, rows, [rows, terms], { device });
  return { ids, table: sample([rows, columns], { dtype }), x: sample([rows, columns]) };
}

export function assertLookupSumAgrees(name, sizes, dtype, device) {
  const [[fn, kernels], operands] = [LOOKUP_SUMS[name], lookupOperands(sizes, dtype, device)];
  const expected = fn(operands);
  ft.compile(fn)(operands).forEach((actual, i) => {
    assert.deepEqual([actual.dtype, actual.shape], [expected[i].dtype, expected[i].shape]);
    assert.ok(relativeError(actual, expected[i]) <= 2 * spacing(actual.dtype, 1));
  });
  assert.deepEqual(ft.explain(fn)(operands).kernelsPerGraph, [kernels]);
}
