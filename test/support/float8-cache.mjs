// Attention over a float8 cache, beside the same numbers in q's dtype.
import assert from 'node:assert/strict';
import { inspect } from 'node:util';
import * as ft from 'flashtrace';
import { FLOAT8 } from './float8.mjs';
import { relativeError, spacing } from './numbers.mjs';
import { sampler } from './tensors.mjs';

/** Caches with NaN past each length, and the same keys and values in q's dtype. */
export function problemOn(device, description = {}) {
  const { lengths = [70, 1, 0, 133], queries = 1, heads = 4, kvHeads = 2 } = description;
  const { dim = 64, valueDim = dim, dtype = 'bfloat16', room = 144 } = description;
  const [sample, batch] = [sampler(device), lengths.length];
  const kvLengths = ft.tensor(lengths, { dtype: 'int32', device });
  const isPast = ft
    .arange(room, { device })
    .view([1, -1, 1, 1])
    .ge(kvLengths.view([-1, 1, 1, 1]));
  const [k, v] = [dim, valueDim].map((width) => {
    const drawn = sample([batch, room, kvHeads, width], { low: -448, high: 448 });
    const codes = drawn.maskedFill(isPast, NaN).to(FLOAT8);
    // Of 4 bits, so that bfloat16 holds their products with the codes.
    const factors = sample([batch, kvHeads], { low: 4, high: 15 }).round().div(2048);
    const wide = codes
      .to('float32')
      .mul(factors.view([batch, 1, -1, 1]))
      .to(dtype);
    return { codes, factors, wide };
  });
  return {
    q: sample([batch, queries, heads, dim], { dtype }),
    caches: [k.codes, v.codes],
    wide: [k.wide, v.wide],
    descale: { k: k.factors, v: v.factors },
    kvLengths,
  };
}

/** In reverse order. The table's entries for pages that no key is in are not pages at all. */
export function paged({ caches, kvLengths }, size) {
  const [[batch, room], { device }] = [caches[0].shape, kvLengths];
  const order = ft
    .arange((batch * room) / size, { device })
    .neg()
    .add((batch * room) / size - 1);
  const isUnused = ft
    .arange(room / size, { device })
    .mul(size)
    .ge(kvLengths.unsqueeze(1));
  return {
    pages: caches.map((x) => x.view([-1, size, ...x.shape.slice(2)]).at(order)),
    blockTable: order.view([batch, -1]).maskedFill(isUnused, 10 ** 6),
  };
}

/** Both round the weights and the result, but may add in different orders. */
export function assertLike(actual, expected) {
  assert.deepEqual([actual.dtype, actual.shape], [expected.dtype, expected.shape]);
  const error = relativeError(actual, expected);
  assert.ok(error <= Math.max(spacing(actual.dtype, 1) / 2, 1e-6), `off by ${error} of the norm`);
}

const CASES = [
  [{}],
  [{ dim: 128, dtype: 'float16', heads: 16, kvHeads: 1 }],
  [{ dim: 256, queries: 3 }, { causal: true }],
  [{ dim: 192, valueDim: 128, queries: 20, lengths: [140, 20] }, { causal: true }],
  [{ dim: 40, valueDim: 8 }, { window: [30, 0] }],
  [
    { queries: 9, heads: 6 },
    { causal: true, softcap: 2 },
  ],
  [{ lengths: [2000], room: 2016, heads: 2, kvHeads: 1 }],
  [{ queries: 64, lengths: [140, 64] }, { causal: true }],
  [{ dtype: 'float32', lengths: [33, 5] }],
];

export function float8Caches(device) {
  for (const [description, given] of CASES) {
    it(inspect({ ...description, ...given }, { breakLength: Infinity }), () => {
      const problem = problemOn(device, description);
      const { q, caches, wide, descale, kvLengths } = problem;
      const options = { ...given, kvLengths };
      const expected = ft.attention(q, ...wide, options);
      assertLike(ft.attention(q, ...caches, { ...options, descale }), expected);
      for (const size of [3, 16]) {
        const { pages, blockTable } = paged(problem, size);
        assertLike(ft.attention(q, ...pages, { ...options, descale, blockTable }), expected);
      }
    });
  }
}
