import assert from 'node:assert/strict';
import fc from 'fast-check';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';

/** Each class's probability after the cuts, by a sort. */
function sharesOf(row, { temperature, topK, topP, minP }) {
  const order = [...row.keys()].sort((a, b) => row[b] - row[a]).slice(0, topK || undefined);
  const weightOf = (index) => Math.exp((row[index] - row[order[0]]) / temperature);
  const sumOf = (indices) => indices.reduce((sum, index) => sum + weightOf(index), 0);
  let left = topP * sumOf(order);
  const kept = order.filter((index, place) => {
    const isNeeded = place === 0 || topP === 1 || left > 0;
    left -= weightOf(index);
    return isNeeded && weightOf(index) >= minP;
  });
  const total = sumOf(kept);
  return new Map(kept.map((index) => [index, weightOf(index) / total]));
}

onEachDevice('sampleRows', (device) => {
  const drawn = (rows, settings) => ft.sampleRows(ft.tensor(rows, { device }), settings).toArray();

  it('gives each class that a sort would keep its share of the uniform numbers', () => {
    const cases = fc.record({
      classes: fc.constantFrom(7, 4099, 9000),
      temperature: fc.constantFrom(0.3, 1, 1.7),
      topK: fc.constantFrom(0, 1, 3, 50),
      topP: fc.constantFrom(0, 0.5, 0.9, 1),
      minP: fc.constantFrom(0, 0, 0.1),
    });
    const count = 24;
    ft.manualSeed(1);
    for (const { classes, ...settings } of fc.sample(cases, { seed: 1, numRuns: 12 })) {
      const row = ft.randn([classes]).mul(4).to(device);
      const shares = sharesOf(row.toArray(), settings);
      const tokens = ft
        .sampleRows(
          row.expand([count, classes]),
          Array.from({ length: count }, (_, i) => ({ ...settings, uniform: i / (count - 1) })),
        )
        .toArray();
      const context = JSON.stringify({ classes, ...settings, tokens });
      assert.ok(
        tokens.every((token) => shares.has(token)),
        context,
      );
      // A class owns one interval of the uniform numbers.
      for (const [index, share] of shares) {
        const hits = tokens.filter((token) => token === index).length;
        assert.ok(Math.abs(hits - share * (count - 1)) <= 1.01, context);
      }
    }
  });

  it('keeps the classes that tie with the last, and takes the first of the largest', () => {
    const row = [1, 3, 3, -Infinity, 0];
    const settings = [
      { topK: 1, uniform: 0 },
      { topK: 1, uniform: 1 },
      { topP: 0, uniform: 1 },
      { temperature: 0, uniform: 1 },
      { topK: 99, temperature: 1e30, uniform: 0.9 },
    ];
    assert.deepEqual(
      drawn(
        settings.map(() => row),
        settings,
      ),
      [1, 2, 2, 1, 4],
    );
  });

  it('gives -1 for a row that has no distribution, and leaves the others alone', () => {
    const rows = [
      [0, NaN, 1],
      [-Infinity, -Infinity, -Infinity],
      [0, Infinity, 0],
      [-3e38, 3e38, 0],
    ];
    const all = (temperature) => rows.map(() => ({ temperature, uniform: 0.5 }));
    assert.deepEqual(drawn(rows, all(1)), [-1, -1, -1, 1]);
    assert.deepEqual(drawn(rows, all(0)), [-1, -1, 1, 1]);
  });

  it('refuses bad settings by name', () => {
    for (const [settings, pattern] of [
      [[], /byRow must be an array of 1/],
      [[{}], /uniform must be/],
      [[{ uniform: 0, topP: 2 }], /topP must be/],
    ])
      assertFails(() => drawn([[1, 2]], settings), 'INVALID_ARGUMENT', pattern);
  });
});
