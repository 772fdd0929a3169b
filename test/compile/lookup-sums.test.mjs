import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onGpu } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { planOf } from '../support/fusion.mjs';
import { assertLookupSumAgrees, LOOKUP_SUMS, lookupOperands } from '../support/lookup-sums.mjs';

describe('the plan for a sum of looked-up rows', () => {
  const planFor = (fn, terms = 4) =>
    planOf(() => ft.compile(fn)(lookupOperands([9, terms, 16], 'bfloat16', 'cpu')));

  for (const [name, [fn, kernels]] of Object.entries(LOOKUP_SUMS))
    it(`stores no rows for ${name}`, () => {
      const { names, sources } = planFor(fn);
      assert.deepEqual(names, kernels);
      assert.equal(sources[0].text.split('walk.gather(').length, 5);
    });

  it('stores them for many terms, another reader, another dim or a maximum', () => {
    const lookingUp = (use) => (operands) => use(ft.embedding(operands.ids, operands.table));
    for (const [use, terms] of [
      [(rows) => rows.sum(1), 9],
      [(rows) => [rows.sum(1), rows]],
      [(rows) => [rows.sum(1), rows.cumsum(0)]],
      [(rows) => rows.view([-1, 2, 8]).sum(1)],
      [(rows) => rows.max(1)],
    ])
      assert.equal(planFor(lookingUp(use), terms).names[0], 'gather');
  });
});

onGpu('a sum of looked-up rows', (device) => {
  for (const name of Object.keys(LOOKUP_SUMS))
    it(`agrees with eager mode for ${name}`, () => {
      assertLookupSumAgrees(name, [9, 2, 13], 'float32', device);
      assertLookupSumAgrees(name, [301, 8, 1024], 'bfloat16', device);
      assertLookupSumAgrees(name, [70, 3, 5000], 'float16', device);
    });

  it('reports a bad index', () => {
    const operands = lookupOperands([9, 4, 16], 'bfloat16', device);
    operands.ids.narrow(1, 3, 1).fill_(9);
    const [fn] = LOOKUP_SUMS['a sum alone'];
    assertFails(() => ft.compile(fn)(operands)[0].toArray(), 'INDEX_OUT_OF_RANGE');
  });
});
