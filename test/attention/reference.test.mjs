import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import * as ft from 'flashtrace';
import { checkerFor } from '../../selftest/attention.mjs';
import { FLOATS, problemOf } from '../../selftest/problems.mjs';
import { reference } from '../../selftest/reference.mjs';
import { rounder } from '../../selftest/rounding.mjs';

const fixture = JSON.parse(readFileSync(new URL('../fixtures/attention.json', import.meta.url)));

describe("the tests' reference for attention", () => {
  for (const { options, expected } of fixture.cases) {
    it(`equals PyTorch in float64, with ${Object.keys(options).join(', ')} (${options.causal ?? 'windowed'})`, () => {
      const results = reference({ ...fixture.problem, ...options });
      for (const [name, values] of Object.entries(expected)) {
        assert.equal(results[name].length, values.length);
        values.forEach((value, i) =>
          assert.ok(Math.abs(results[name][i] - value) < 1e-11, `${name}[${i}]`),
        );
      }
    });
  }

  for (const dtype of FLOATS) {
    it(`rounds as ${dtype} does`, () => {
      ft.manualSeed(0);
      const values = ft.randn([4000]).mul(ft.rand([4000]).mul(-20).exp());
      assert.deepEqual(
        values.dataSync().map(rounder(dtype)).map(Math.abs),
        values.to(dtype).abs().dataSync(),
      );
    });

    it(`sets a bound in ${dtype} that a mask off by one key breaks`, () => {
      const p = problemOf({ queries: 100, window: [40, 0] }, dtype);
      const wrong = reference({ ...p, window: [41, 0] });
      for (const name of ['out', 'lse', 'dq', 'dk', 'dv'])
        assert.throws(() => checkerFor(p)({ [name]: wrong[name] }), /is off by/, name);
    });
  }
});
