import assert from 'node:assert/strict';
import fc from 'fast-check';
import * as ft from 'flashtrace';
import { evaluate, checkerFor, onEachPath } from '../../selftest/attention.mjs';
import { FLOATS, problemOf } from '../../selftest/problems.mjs';
import { onEachDevice } from '../support/devices.mjs';

const sometimes = (arbitrary) => fc.option(arbitrary, { nil: undefined, freq: 2 });

const DECODES = fc.record({
  seed: fc.nat(),
  queries: fc.constantFrom(1, 1, 2, 5, 18),
  kvLengths: fc.array(fc.oneof(fc.integer({ min: 0, max: 600 }), fc.constantFrom(0, 1, 600)), {
    minLength: 1,
    maxLength: 3,
  }),
  grouping: fc.constantFrom([1, 1], [6, 2], [8, 1]),
  dim: fc.constantFrom(20, 64, 80, 128, 256),
  valueDim: sometimes(fc.constantFrom(32, 128)),
  pageSize: fc.constantFrom(undefined, 1, 15, 40, 600),
  leftPadded: fc.boolean(),
  causal: fc.boolean(),
  window: sometimes(fc.constant([90, 2])),
  scale: sometimes(fc.constantFrom(0.1, -0.1, 0)),
  softcap: sometimes(fc.constant(3)),
  alibi: sometimes(fc.constant('each')),
  sinks: fc.boolean(),
});

onEachDevice('flashAttnWithKvcache', (device) => {
  const ints = (values) => ft.tensor(values, { dtype: 'int32', device });

  /** The caches as pages in reverse order, and their table, whose unused entries are wild. */
  function inPages(caches, pageSize, lengths) {
    const perSequence = caches[0].shape[1] / pageSize;
    const count = lengths.length * perSequence;
    const table = lengths.map((length, s) =>
      Array.from({ length: perSequence }, (_, i) =>
        i * pageSize < length ? count - 1 - s * perSequence - i : -7,
      ),
    );
    const reversed = ft.arange(count - 1, -1, -1, { device });
    return [
      ...caches.map((cache) => cache.view([count, pageSize, ...cache.shape.slice(2)]).at(reversed)),
      ints(table),
    ];
  }

  for (const dtype of FLOATS) {
    it(`appends, then attends as the reference does, in ${dtype}`, () => {
      const property = fc.property(
        DECODES,
        ({ grouping: [heads, kvHeads], pageSize, leftPadded, ...description }) => {
          const { kvLengths } = description;
          const kvStarts = leftPadded ? kvLengths.map((length) => length >> 2) : undefined;
          const p = problemOf(
            { ...description, batch: kvLengths.length, keys: 600, heads, kvHeads, kvStarts },
            dtype,
          );
          const count = Math.min(p.queries, ...kvLengths);
          const checkResults = checkerFor(p);

          const decode = (a) => {
            // The last keys are taken out of the caches, and handed in as new.
            const cacheSeqlens = a.kvLengths.sub(count);
            const fresh = [
              ft.arange(p.batch, { device }).unsqueeze(1),
              cacheSeqlens.unsqueeze(1).add(ft.arange(count, { device })),
            ];
            const unwritten = ft
              .arange(600, { device })
              .ge(cacheSeqlens.unsqueeze(1))
              .view([p.batch, 600, 1, 1]);
            const caches = [a.k, a.v].map((x) => ft.where(unwritten, NaN, x));
            const [kCache, vCache, blockTable] = pageSize
              ? inPages(caches, pageSize, kvLengths)
              : caches;
            const [out, lse] = ft.flashAttnWithKvcache(a.q, kCache, vCache, {
              ...{
                k: a.k.at(...fresh),
                v: a.v.at(...fresh),
                cacheSeqlens,
                blockTable,
                cacheLeftpad: a.kvStarts,
                returnSoftmaxLse: true,
              },
              ...{
                causal: a.causal,
                windowSize: a.window,
                softmaxScale: a.scale,
                softcap: a.softcap,
                alibiSlopes: a.alibiSlopes,
                sinks: a.sinks,
              },
            });
            return { out, lse };
          };
          onEachPath(device, (path) => {
            const eager = evaluate(p, device, decode);
            checkResults(eager, path);
            assert.deepEqual(evaluate(p, device, ft.compile(decode, { fullgraph: true })), eager);
          });
        },
      );
      fc.assert(property, { seed: FLOATS.indexOf(dtype), numRuns: 16, endOnFailure: true });
    });
  }

  for (const interleaved of [true, false]) {
    it(`decodes a token at a time, with ${interleaved ? 'interleaved' : 'halved'} rotary pairs, in one graph`, () => {
      ft.manualSeed(3);
      const [q, k, v] = [4, 2, 2].map((heads) => ft.randn([2, 9, heads, 16], { device }));
      const angles = ft.rand([9, 6], { device }).mul(6);
      const [rotaryCos, rotarySin] = [angles.cos(), angles.sin()];
      const turn = (x) => ft.rotary(x, rotaryCos, rotarySin, { interleaved });
      const expected = ft.attention(turn(q), turn(k), v, { causal: true });

      const caches = [k, v].map(() => ft.full([3, 12, 2, 16], NaN, { device }));
      const cacheSeqlens = ints([0, 0]);
      const options = {
        cacheSeqlens,
        cacheBatchIdx: ints([2, 0]),
        rotaryCos,
        rotarySin,
        causal: true,
        ...(!interleaved && { rotaryInterleaved: false }),
      };
      const step = ft.compile((query, key, value) => {
        const out = ft.flashAttnWithKvcache(query, ...caches, { ...options, k: key, v: value });
        cacheSeqlens.add_(query.shape[1]);
        return out;
      });
      const chunks = [q, k, v].map((x) => x.split([4, 1, 1, 1, 1, 1], 1));
      const out = ft.cat(
        chunks[0].map((_, i) => step(...chunks.map((parts) => parts[i]))),
        1,
      );
      assert.ok(out.sub(expected).abs().max().item() < 1e-5);
      assert.equal(step.stats.traces, 2);
      assert.deepEqual(
        caches[1].select(0, 2).narrow(0, 0, 9).dataSync(),
        v.select(0, 0).dataSync(),
      );
      assert.ok(caches[0].select(0, 1).dataSync().every(Number.isNaN));
    });
  }

  describe('with enough queries for a GPU to copy the keys out of their pages', () => {
    const prefill = (p, { q, k, v, kvLengths, kvStarts }, spoil = (table) => table) => {
      const [kCache, vCache, table] = inPages([k, v], 15, p.kvLengths);
      const options = { cacheSeqlens: kvLengths, cacheLeftpad: kvStarts, blockTable: spoil(table) };
      return {
        out: ft.flashAttnWithKvcache(q, kCache, vCache, {
          ...options,
          causal: true,
          windowSize: p.window,
        }),
      };
    };
    const sizes = {
      queries: 70,
      keys: 150,
      heads: 8,
      kvHeads: 1,
      dim: 20,
      valueDim: 8,
      causal: true,
    };
    const withPage = (column, page) => (table) =>
      ft.where(ft.arange(table.shape[1], { device }).eq(column), page, table);

    for (const dtype of FLOATS) {
      it(`attends as the reference does, in ${dtype}`, () => {
        const p = problemOf({ ...sizes, kvLengths: [149, 40], kvStarts: [17, 0] }, dtype);
        const checkResults = checkerFor(p);
        onEachPath(device, (path) =>
          checkResults(
            evaluate(p, device, (a) => prefill(p, a)),
            path,
          ),
        );
      });
    }

    it('reports a bad page, but not one that the window has left behind', () => {
      const p = problemOf({ ...sizes, batch: 1, kvLengths: [150], window: [60, 0] }, 'float16');
      const spoiled = (column) => evaluate(p, device, (a) => prefill(p, a, withPage(column, 99)));
      checkerFor(p)(spoiled(0), 'the first page');
      assert.throws(() => spoiled(5), {
        code: 'INDEX_OUT_OF_RANGE',
        message: /blockTable.* of 99/,
      });
    });
  });

  const BAD = {
    'a page past the cache': [
      () => ({ blockTable: ints([[0, 4]]), cacheSeqlens: ints([9]) }),
      /blockTable.* of 4.*less than 4/,
    ],
    'a negative page': [
      () => ({ blockTable: ints([[0, -(2 ** 31)]]), cacheSeqlens: ints([9]) }),
      /blockTable.* of -2147483648/,
    ],
    'a row past the cache': [
      () => ({ cacheBatchIdx: ints([2 ** 30]), cacheSeqlens: ints([1]) }),
      /cacheBatchIdx entry of 1073741824/,
    ],
    'a full cache': [
      () => ({ cacheBatchIdx: ints([0]), cacheSeqlens: ints([8]) }),
      /key length.* of 9.*to 8/,
    ],
    'a negative length': [
      () => ({ cacheBatchIdx: ints([0]), cacheSeqlens: ints([-5]) }),
      /key length.* of -[45]/,
    ],
    'a full cache, known to the host': [
      () => ({ cacheBatchIdx: ints([0]), cacheSeqlens: 8 }),
      /cacheSeqlens must be .* 0 to 7/,
    ],
  };
  for (const [title, [options, message]] of Object.entries(BAD)) {
    it(`reports ${title}, and writes nothing`, () => {
      onEachPath(device, () => {
        const guarded = ft.zeros([3, 2, 4, 8, 1, 8], { device, dtype: 'float16' });
        const x = ft.ones([1, 1, 1, 8], { device, dtype: 'float16' });
        const attempt = () =>
          ft
            .flashAttnWithKvcache(x, ...guarded.select(0, 1).unbind(0), {
              k: x,
              v: x,
              ...options(),
            })
            .dataSync();
        assert.throws(attempt, { code: 'INDEX_OUT_OF_RANGE', message });
        assert.equal(guarded.sum().item(), 0);
      });
    });
  }

  it('leaves the caches alone when it refuses a call', () => {
    const [cache, x] = [ft.zeros([1, 4, 1, 8], { device }), ft.ones([1, 1, 1, 8], { device })];
    const wrong = { k: x, v: x, cacheSeqlens: 0, alibiSlopes: ft.ones([3], { device }) };
    assert.throws(() => ft.flashAttnWithKvcache(x, cache, cache, wrong), /alibiSlopes/);
    assert.equal(cache.sum().item(), 0);
  });
});
