// Grouped products that look up their own rows, as a compiled mixture of experts has on Hopper.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onHopper } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { planOf, withOwnProducts } from '../support/fusion.mjs';

/** The groups are uneven, the second is empty, and the last few rows are in none. */
function operandsOf([rows, k, n], dtype, device) {
  ft.manualSeed(rows);
  const draw = (...shape) => ft.randn(shape, { dtype, device });
  const ends = [0.1, 0.1, 0.55, 0.97].map((share) => Math.floor(share * rows));
  return {
    ...{ table: draw(rows >> 2, k), y: draw(rows, n), w: draw(4, k, n), v: draw(4, n, k) },
    ...{ bias: draw(4, n), ids: ft.randint(0, rows >> 2, [rows], { device }) },
    offsets: ft.tensor(ends, { dtype: 'int32', device }),
  };
}

function everyLayout({ table, ids, y, w, v, bias, offsets }) {
  const x = ft.embedding(ids, table);
  return [
    ft.groupedMatmul(x, w, offsets, bias),
    ft.groupedMatmul(x, v.transpose(1, 2), offsets),
    ft.ops.groupedOuterSum({ x, y, offsets }),
    ft.ops.groupedOuterSum({ x: y, y: x, offsets }),
  ];
}

describe('the plan for a lookup ahead of grouped products', () => {
  const namesOf = (fn, dtype = 'bfloat16') =>
    withOwnProducts(() => planOf(() => ft.compile(fn)(operandsOf([40, 16, 8], dtype, 'cpu')), 2))
      .names;

  it('stores no rows that only such products read', () => {
    const products = ['groupedMatmul', 'groupedMatmul', 'groupedOuterSum', 'groupedOuterSum'];
    assert.deepEqual(
      namesOf(everyLayout),
      products.map((name) => `gather+${name}`),
    );
  });

  it('stores them in float32, for another reader, or if the table or the indices change', () => {
    assert.equal(namesOf(everyLayout, 'float32')[0], 'gather');
    for (const between of [
      (x) => x.cumsum(0),
      (x, { table }) => table.copy_(table.cumsum(0)),
      (x, { ids }) => ids.copy_(ids.flip(0)),
    ]) {
      const fn = (operands) => {
        const x = ft.embedding(operands.ids, operands.table);
        return [between(x, operands), ft.groupedMatmul(x, operands.w, operands.offsets)];
      };
      assert.equal(namesOf(fn).at(-1), 'groupedMatmul');
    }
  });
});

onHopper('grouped products with a lookup', (gpu) => {
  it("have eager mode's bits", () => {
    [
      [8, 8, 8],
      [301, 136, 264],
      [9001, 520, 328],
    ].forEach((sizes, i) => {
      const operands = operandsOf(sizes, i % 2 ? 'float16' : 'bfloat16', gpu);
      const [expected, run] = [everyLayout(operands), ft.compile(everyLayout)];
      // The third call replays a captured graph.
      for (let call = 0; call < 3; call++)
        withOwnProducts(() => run(operands)).forEach((actual, j) =>
          assert.ok(ft.equal(actual, expected[j]), `[${sizes}], result ${j}`),
        );
    });
  });

  it('report a bad index', () => {
    const operands = operandsOf([40, 16, 8], 'bfloat16', gpu);
    operands.ids.narrow(0, 7, 1).fill_(10);
    const run = () => withOwnProducts(() => ft.compile(everyLayout)(operands))[0].toArray();
    assertFails(run, 'INDEX_OUT_OF_RANGE');
  });
});
