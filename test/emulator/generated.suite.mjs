// The kernels that are written at run time, at 64 lanes.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { verifyMods } from '../support/attention-mods.mjs';
import { codeCounts } from '../support/fusion.mjs';
import { relativeError } from '../support/numbers.mjs';
import { assertLookupSumAgrees, LOOKUP_SUMS } from '../support/lookup-sums.mjs';
import { assertPairsAgree } from '../support/pairs.mjs';
import { assertPatternAgrees } from '../support/patterns.mjs';
import { CASES, verify } from '../support/pytorch-ops.mjs';
import {
  assertLossAgrees,
  assertNormAgrees,
  assertRoundingAgrees,
  ROUNDINGS,
} from '../support/roundings.mjs';
import { sampler } from '../support/tensors.mjs';

describe("generated kernels on the emulated 'hip'", () => {
  it('run mods, with gradients that pool along rows, columns and both', () => {
    const learned = (length) => ({ shape: [length], gain: 0.3, learned: true });
    const tables = { byHead: learned(2), byQuery: learned(70), byKey: learned(90) };
    const mods = ({ byHead, byQuery, byKey }) => ({
      scoreMod: (score, b, h, q, k) => score.mul(byHead.at(h).add(byQuery.at(q))).add(byKey.at(k)),
      maskMod: (b, h, q, k) => q.add(k).remainder(5).ne(0),
    });
    const sizes = { batch: 1, queries: 70, keys: 90, kvHeads: 1, dim: 16 };
    verifyMods({ ...sizes, seed: 1, mods, tables }, 'float16', 'hip');
  });

  it("run ops' bodies: loads, stores, atomic updates, loops and faults", () => {
    for (const name of ['gather', 'scatterReduce', 'sort', 'cumprod', 'softplus'])
      verify(
        CASES.findLast((entry) => entry.name === name && entry.grads && entry.results[0].values),
        'hip',
      );
    const x = ft.ones([2], { dtype: 'int32', device: 'hip' });
    assert.throws(() => x.scatterAdd(0, x.add(1), x).toArray(), { code: 'INDEX_OUT_OF_RANGE' });
  });

  for (const name of [
    'handWrittenNorm',
    'rotary',
    'modulatedNorm',
    'combine',
    'logprobs',
    'entropy',
  ])
    it(`run both passes of ${name}`, () => {
      for (const sizes of [
        { width: 512, length: 4 },
        { width: 516, length: 9, vocabulary: 4099 },
      ])
        assertPatternAgrees(name, sizes, { dtype: 'float32', device: 'hip' });
    });

  for (const name of Object.keys(ROUNDINGS))
    it(`round ${name} to float8`, () => assertRoundingAgrees(name, [259, 264], 'hip'));

  it("round cross-entropy's gradient to float8", () => assertLossAgrees([259, 264], 'hip'));

  it('round a norm to float8', () => assertNormAgrees('rmsNorm', [259, 264], 'hip'));

  it("keep eager's bits in 16-bit arithmetic", () => {
    for (const dtype of ['float16', 'bfloat16']) assertPairsAgree(16, dtype, 'hip');
  });

  it("gather a table's rows, and touch nothing for an index outside it", () => {
    for (const columns of [13, 136]) {
      const [table, ids] = [sampler('hip')([5, columns]), ft.randint(0, 5, [9], { device: 'hip' })];
      const fn = (rows) => ft.embedding(rows, table).neg();
      assert.ok(ft.equal(ft.compile(fn)(ids), fn(ids)));
      assert.throws(() => ft.compile(fn)(ids.add(5)).toArray(), { code: 'INDEX_OUT_OF_RANGE' });
    }
  });

  for (const name of Object.keys(LOOKUP_SUMS))
    it(`look up the rows of ${name}`, () =>
      assertLookupSumAgrees(name, [9, 3, 24], 'bfloat16', 'hip'));

  it('fuse a chain with sums over part of a wavefront, a whole one and several', () => {
    const chain = (x) => {
      const y = ft.layerNorm(x.add(1)).mul(x).softmax();
      return [y, y.sum(0), y.sum()];
    };
    const compiled = ft.compile(chain);
    const kernels = () => codeCounts.compiled + codeCounts.cached;
    const before = kernels();
    for (const columns of [5, 200, 264, 520, 1001]) {
      const x = sampler('hip')([9, columns]);
      const expected = chain(x.to('cpu'));
      // The third call replays a captured graph.
      for (let call = 0; call < 3; call++) {
        compiled(x).forEach((actual, i) =>
          assert.ok(relativeError(actual, expected[i]) < 32 * 2 ** -23, `${columns}: result ${i}`),
        );
      }
    }
    assert.ok(kernels() > before);
  });
});
