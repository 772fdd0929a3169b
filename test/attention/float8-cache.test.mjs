import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice, onGpu } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertLike, float8Caches, paged, problemOn } from '../support/float8-cache.mjs';
import { FLOAT8 } from '../support/float8.mjs';
import { assertSame, valuesOf } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

onEachDevice('attention over a float8 cache', (device) => {
  float8Caches(device);

  it("takes packed queries, sinks, a bias, and the layout 'bhsd'", () => {
    const problem = problemOn(device, { queries: 5 });
    const { q, wide, descale, kvLengths } = problem;
    const { pages, blockTable } = paged(problem, 16);
    const widePages = paged({ caches: wide, kvLengths }, 16).pages;
    const sample = sampler(device, 2);
    const cuSeqlens = { q: ft.tensor([0, 1, 2, 2, 20], { dtype: 'int32', device }) };
    const turned = (x) => x.transpose(1, 2);
    for (const [own, arrange, given] of [
      [q.flatten(0, 1), (x) => x, { layout: 'thd', cuSeqlens, causal: true, sinks: sample([4]) }],
      [q, (x) => x, { bias: sample([5, 144]) }],
      [turned(q), turned, { layout: 'bhsd' }],
    ]) {
      const options = { ...given, kvLengths, blockTable };
      assertLike(
        ft.attention(own, ...pages.map(arrange), { ...options, descale }),
        ft.attention(own, ...widePages.map(arrange), options),
      );
    }
  });

  it('takes a mod', () => {
    const { q, caches, wide, descale, kvLengths } = problemOn(device);
    const options = { kvLengths, scoreMod: (score, b, h, query, key) => score.sub(key.div(50)) };
    assertLike(
      ft.attention(q, ...caches, { ...options, descale }),
      ft.attention(q, ...wide, options),
    );
  });

  it('reports a bad page that is in use', () => {
    const problem = problemOn(device);
    const { q, descale, kvLengths } = problem;
    const { pages, blockTable } = paged(problem, 16);
    const options = { descale, kvLengths, blockTable: blockTable.add(pages[0].shape[0]) };
    assertFails(
      () => ft.attention(q, ...pages, options).dataSync(),
      'INDEX_OUT_OF_RANGE',
      /blockTable/,
    );
  });

  it('is appended to by flashAttnWithKvcache, which divides by the factors', () => {
    const { q, caches, descale, kvLengths } = problemOn(device);
    const sample = sampler(device, 3);
    const [k, v] = [0, 1].map(() =>
      sample([4, 1, 2, 64], { dtype: 'bfloat16', low: -0.8, high: 0.8 }),
    );
    const out = ft.flashAttnWithKvcache(q, ...caches, { k, v, cacheSeqlens: kvLengths, descale });
    for (const [fresh, cache, factors] of [
      [k, caches[0], descale.k],
      [v, caches[1], descale.v],
    ]) {
      const stored = valuesOf(kvLengths).map((length, b) => cache.at(b, length));
      assertSame(ft.stack(stored), fresh.squeeze(1).div(factors.unsqueeze(2)).to(FLOAT8));
    }
    assertSame(out, ft.attention(q, ...caches, { descale, kvLengths: kvLengths.add(1) }));
  });
});

onGpu('attention over a float8 cache', (device) => {
  afterEach(() => ft.setAttentionPath('auto'));

  it('agrees on every path, and is one op where the kernels read the cache in place', () => {
    const { q, caches, wide, descale, kvLengths } = problemOn(device);
    for (const path of ft.attentionPaths(device)) {
      ft.setAttentionPath(path);
      const attend = () => ft.attention(q, ...caches, { descale, kvLengths });
      assertLike(attend(), ft.attention(q, ...wide, { kvLengths }));
      assert.equal(ft.profile(attend).rows().length === 1, /sm(80|86|90)/.test(path), path);
    }
  });
});
