import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails, failure } from '../support/errors.mjs';
import { assertClose, assertSame, DTYPES, FLOATS, valuesOf } from '../support/numbers.mjs';
import { LAYOUTS, sampler } from '../support/tensors.mjs';

onEachDevice('lookups', (device) => {
  const ints = (values) => ft.tensor(values, { dtype: 'int32', device });

  it('embedding copies rows of each dtype, width and layout', () => {
    const sample = sampler(device);
    for (const dtype of DTYPES)
      for (const width of [0, 1, 3, 4, 16])
        for (const layout of LAYOUTS) {
          const table = sample([6, width], { dtype, layout });
          const ids = sample([2, 5], { dtype: 'int32', layout, low: 0, high: 6 });
          const [out, values] = [ft.embedding(ids, table), valuesOf(table)];
          assert.deepEqual([out.dtype, out.shape], [dtype, [2, 5, width]]);
          assert.deepEqual(
            valuesOf(out),
            valuesOf(ids).flatMap((id) => values.slice(id * width, (id + 1) * width)),
          );
        }
  });

  it('at broadcasts tensors and numbers over the leading dims', () => {
    const x = ft.arange(24, { device }).view([2, 3, 4]);
    assert.equal(x.at(1, 2, 3).toArray(), 23);
    assert.deepEqual(x.at(1, ints([2, 0])).toArray(), [
      [20, 21, 22, 23],
      [12, 13, 14, 15],
    ]);
    assert.deepEqual(x.at(ints([[0], [1]]), 1, ints([3, 0])).toArray(), [
      [7, 4],
      [19, 16],
    ]);
    assert.deepEqual(x.at(ints([])).shape, [0, 3, 4]);
  });

  for (const dtype of FLOATS) {
    it(`sums ${dtype} gradients into repeated rows, the same on each run`, () => {
      const sample = sampler(device);
      // A GPU sorts the indices in runs of 2048.
      for (const [count, rows, width] of [
        [0, 3, 2],
        [9, 20, 3],
        [2048, 1, 1],
        [2049, 50, 5],
        [4500, 11, 8],
      ]) {
        const table = sample([rows, width], { dtype, requiresGrad: true });
        const ids = sample([count], { dtype: 'int32', low: 0, high: rows });
        const grad = sample([count, width], { dtype });
        const [expected, scale] = [new Float64Array(rows * width), new Float64Array(rows * width)];
        const chosen = valuesOf(ids);
        valuesOf(grad).forEach((value, i) => {
          const at = chosen[Math.floor(i / width)] * width + (i % width);
          expected[at] += value;
          scale[at] += Math.abs(value);
        });
        const run = () => ft.grad(ft.embedding(ids, table), table, { gradOutputs: grad })[0];
        assertClose(run(), expected, { scale });
        assertSame(run(), run());
      }
    });
  }

  it('reports an index out of range by the next read, and then works again', async () => {
    const table = ft.ones([4, 2], { device });
    for (const index of [4, -5, 2 ** 31 - 1, -(2 ** 31)])
      assertFails(
        () => table.at(ints([0, index])).toArray(),
        'INDEX_OUT_OF_RANGE',
        new RegExp(`index ${index} .* less than 4`),
      );
    assertFails(
      () => (table.at(0, ints([2])), ft.synchronize()),
      'INDEX_OUT_OF_RANGE',
      /less than 2/,
    );
    await assert.rejects(async () => table.at(ints([9])).data(), failure('INDEX_OUT_OF_RANGE'));
    assertFails(
      () =>
        ft
          .ones([0, 2], { device })
          .at(ints([0]))
          .toArray(),
      'INDEX_OUT_OF_RANGE',
    );
    assertFails(() => table.at(-5), 'INDEX_OUT_OF_RANGE', /indices\[0\]/);
    assert.deepEqual(table.at(ints([3])).toArray(), [[1, 1]]);
  });
});
