import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { FLOATS } from '../../selftest/problems.mjs';
import { PAGED_CASES, verifyPaged } from '../support/attention-pages.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertClose } from '../support/numbers.mjs';

onEachDevice('attention over a paged cache', (device) => {
  const ints = (values) => ft.tensor(values, { dtype: 'int32', device });
  const zeros = (...shape) => ft.zeros(shape, { device });
  /** Three pages of two keys. With keys of 0, a row is the mean of the places that it sees. */
  const caches = () => [
    zeros(3, 2, 1, 1),
    ft.arange(6, { dtype: 'float32', device }).view([3, 2, 1, 1]),
  ];

  for (const [name, description] of Object.entries(PAGED_CASES)) {
    it(`takes ${name}`, () => {
      // A GPU compiles mods for each dtype and path.
      const paths = description.mods && ft.attentionPaths(device).slice(0, 1);
      for (const dtype of description.mods ? ['bfloat16'] : FLOATS)
        verifyPaged(description, dtype, device, paths);
    });
  }

  it("serves flash-attn's packed call, compiled too", () => {
    const attend = (q, k, v, offsets, blockTable) =>
      ft.flashAttnVarlenFunc(q, k, v, offsets, offsets.mul(2), { blockTable, causal: true });
    for (const run of [attend, ft.compile(attend, { fullgraph: true })]) {
      const out = run(
        zeros(3, 1, 1),
        ...caches(),
        ints([0, 1, 3]),
        ints([
          [1, -1],
          [2, 0],
        ]),
      );
      assertClose(out, [2.5, 3, 2.5]);
    }
  });

  it('applies mods after it appends', () => {
    const [k, v] = [zeros(1, 1, 1, 1), zeros(1, 1, 1, 1).add(9)];
    const options = { k, v, cacheSeqlens: 3, blockTable: ints([[2, 0]]) };
    const maskMod = (b, h, q, key) => key.ne(1);
    assertClose(ft.flashAttnWithKvcache(k, ...caches(), { ...options, maskMod }), [13 / 3]);
  });

  it('reports a page that is out of range, on every route', () => {
    const [blockTable, offsets] = [ints([[0, 3]]), ints([0, 1])];
    for (const [q, options] of [
      [zeros(1, 1, 1, 1), { bias: zeros(4) }],
      [zeros(1, 1, 1, 1), { maskMod: (b, h, query, key) => key.gt(0) }],
      [zeros(1, 1, 1), { layout: 'thd', cuSeqlens: { q: offsets } }],
    ]) {
      const read = () => ft.attention(q, ...caches(), { blockTable, ...options }).toArray();
      assertFails(read, 'INDEX_OUT_OF_RANGE', /blockTable/);
    }
  });

  it('reports a bad page under a long chunk', () => {
    const draw = (...shape) => ft.zeros(shape, { dtype: 'bfloat16', device });
    const [q, cache] = [draw(1, 40, 1, 8), draw(3, 16, 1, 8)];
    const read = () => ft.attention(q, cache, cache, { blockTable: ints([[0, 3, 1]]) }).toArray();
    assertFails(read, 'INDEX_OUT_OF_RANGE', /blockTable/);
  });

  it('refuses what does not fit, by name', () => {
    const [q, blockTable] = [zeros(1, 1, 1, 1), ints([[0, 1]])];
    const call = (x, options) => () => ft.attention(x, ...caches(), { blockTable, ...options });
    assertFails(
      call(q, { blockTable: ints([0, 1]) }),
      'SHAPE_MISMATCH',
      /blockTable.*row of pages/,
    );
    assertFails(call(q, { blockTable: zeros(1, 2) }), 'DTYPE_MISMATCH', /blockTable/);
    const packed = { layout: 'thd', cuSeqlens: { q: ints([0, 1]) } };
    assertFails(call(zeros(1, 1, 1), { ...packed, bias: zeros(4) }), 'INVALID_ARGUMENT', /bias/);
    const unpaged = zeros(1, 1, 1);
    assertFails(() => ft.attention(unpaged, unpaged, unpaged, packed), 'INVALID_ARGUMENT', /both/);
    q.requiresGrad = true;
    assert.throws(() => call(q)().sum().backward(), /no gradient for a paged cache/);
  });
});
