// Decoding in which a block takes several key heads, or heads of a width between the usual ones.
import assert from 'node:assert/strict';
import { inspect } from 'node:util';
import * as ft from 'flashtrace';
import { verifyPaged } from './attention-pages.mjs';
import { assertLike, problemOn } from './float8-cache.mjs';
import { sampler } from './tensors.mjs';

// prettier-ignore
const CASES = [
  { heads: 8, kvHeads: 8, dim: 64 },
  { heads: 16, kvHeads: 4, dim: 40, valueDim: 24, sinks: true, alibi: 'each' },
  { heads: 8, kvHeads: 4, dim: 128, queries: 3, window: [45, 0], layout: 'bhsd' },
  { heads: 8, kvHeads: 8, dim: 80, queries: 2, causal: true, softcap: 4 },
  { heads: 6, kvHeads: 6, dim: 96, valueDim: 72 },
  { heads: 4, kvHeads: 4, dim: 192, valueDim: 128 },
];

/** One that is long enough to be cut, an empty one, and others of up to `longest`. */
const lengthsOf = (batch, longest, room) =>
  Array.from({ length: batch }, (_, i) => [room, 0][i] ?? 1 + ((37 * i) % longest));

/** `batch` must be so large that its key heads would fill the device several times. */
export function decodesManyHeads(device, batch, paths) {
  CASES.forEach((given, i) => {
    const description = { batch, queries: 1, keys: 400, ...given };
    it(inspect(description, { breakLength: Infinity }), () => {
      const kvLengths = lengthsOf(batch, 90, description.keys);
      const dtype = i % 2 ? 'float16' : 'bfloat16';
      verifyPaged({ ...description, kvLengths, pageSize: i % 2 ? 5 : 16 }, dtype, device, paths);
    });
  });

  it('scales each head of a float8 cache by its own factors', () => {
    const description = { lengths: lengthsOf(batch, 90, 144), heads: 8, kvHeads: 8 };
    const { q, caches, wide, descale, kvLengths } = problemOn(device, description);
    const expected = ft.attention(q, ...wide, { kvLengths });
    assertLike(ft.attention(q, ...caches, { kvLengths, descale }), expected);
  });

  it("keeps one head's NaN from its neighbours", () => {
    const sample = sampler(device);
    const [q, k, v] = [1, 70, 70].map((n) => sample([batch, n, 8, 64], { dtype: 'bfloat16' }));
    const kvLengths = ft.tensor(lengthsOf(batch, 70, 70), { dtype: 'int32', device });
    const isSpoilt = ft.arange(8, { device }).eq(5).view([8, 1]);
    const attend = (fill) => ft.attention(...[q, k, v].map(fill), { kvLengths });
    const spoilt = attend((x) => x.maskedFill(isSpoilt, NaN));
    const others = (x) => x.maskedFill(isSpoilt, 0).toArray();
    assert.deepEqual(others(spoilt), others(attend((x) => x)));
    assert.ok(Number.isNaN(spoilt.toArray()[0][0][5][0]));
  });
}
