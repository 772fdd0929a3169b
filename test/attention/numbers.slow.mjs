// Values at which attention kernels are known to go wrong.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { droppedIn, evaluate, checkerFor, onEachPath, verify } from '../../selftest/attention.mjs';
import { FLOATS, problemOf } from '../../selftest/problems.mjs';
import { rounder } from '../../selftest/rounding.mjs';
import { onEachDevice } from '../support/devices.mjs';

const CASES = {
  'rows that see no key': { queries: 200, keys: 40, causal: true, dLse: true },
  'rows that see no key, but a sink': {
    queries: 70,
    keys: 3,
    causal: true,
    sinks: true,
    dLse: true,
  },
  'no keys at all': { keys: 0, dLse: true },
  'no keys at all, but a sink': { keys: 0, sinks: true },
  'no queries': { queries: 0, keys: 5 },
  'an empty batch': { batch: 0 },
  'sequences of length 0': {
    packed: [
      [0, 5, 7, 0],
      [4, 0, 9, 0],
    ],
    dLse: true,
  },
  'no sequences': { packed: [[], []] },
  'key lengths of 0': { keys: 140, kvLengths: [0, 131] },
  'a scale of 0': { queries: 140, scale: 0, causal: true },
  'a negative scale': { queries: 140, scale: -0.2, causal: true },
  'a negative scale under softcap': { scale: -0.2, softcap: 2, causal: true },
  'the default scale, at a head dim that is padded': { dim: 40 },
  'a softcap that bites, under a mask': {
    queries: 140,
    softcap: 0.5,
    causal: true,
    bias: [-1, -1],
  },
  "lse's gradient": { queries: 140, dLse: true },
  'six query heads over two': { heads: 6, kvHeads: 2, causal: true },
  'a window of [0, 0]': { queries: 70, keys: 150, window: [0, 0] },
  'a window wider than the sequence': { window: [2 ** 40, 500] },
  'a window, with more queries than keys': { queries: 150, keys: 70, window: [9, 3] },
  'a top-left window, with more queries than keys': {
    queries: 150,
    keys: 70,
    window: [9, 3],
    causal: 'top-left',
  },
  'a window that hides whole tiles': { batch: 1, heads: 1, queries: 700, window: [130, 10] },
  'dropout alone, over several tiles and grouped heads': {
    queries: 200,
    keys: 270,
    heads: 2,
    kvHeads: 1,
    causal: true,
    dropout: 0.17,
  },
  'segments that hide whole tiles': { batch: 1, heads: 1, queries: 700, segments: 2 },
  'few queries against many keys': {
    queries: 3,
    keys: 700,
    heads: 4,
    kvHeads: 2,
    causal: true,
    kvLengths: [650, 13],
  },
};

const RAMPS = [
  [20, -0.02],
  [-20, -0.02],
  [0, 0.02],
  [400, -0.9],
];

/** Makes every score the given one, give or take a few. */
function shiftScores(p, score, signs = [1]) {
  const round = rounder(p.dtype);
  const part = Math.sqrt(Math.abs(score));
  for (let i = 0; i < p.q.length; i += p.dim)
    p.q[i] = round(part * signs[((i / p.dim / p.heads) % signs.length) | 0]);
  for (let i = 0; i < p.k.length; i += p.dim) p.k[i] = round(part * Math.sign(score));
  return p;
}

onEachDevice("attention's numbers", (device) => {
  for (const dtype of FLOATS) {
    for (const [title, description] of Object.entries(CASES))
      it(`${title}, in ${dtype}`, () => verify(problemOf(description, dtype), device));

    for (const dim of [64, 128, 256]) {
      it(`every score near -120, with a last tile partly full, at head dim ${dim} in ${dtype}`, () => {
        verify(
          shiftScores(problemOf({ batch: 1, queries: 67, dim, scale: 0.125 }, dtype), -120 / 0.125),
          device,
        );
      });
    }

    // A kernel may keep a stale maximum until a tile passes it by enough, and may go either way.
    for (const [start, slope] of RAMPS) {
      it(`scores from ${start} that change by ${slope} a key, in ${dtype}`, () => {
        const p = problemOf({ batch: 1, heads: 1, queries: 20, keys: 900, scale: 0.125 }, dtype);
        const round = rounder(dtype);
        for (let i = 0; i < p.queries; i++) p.q[i * p.dim] = i % 3 ? 8 : 0;
        for (let j = 0; j < p.keys; j++) p.k[j * p.dim] = round(start + slope * j);
        verify(p, device);
      });
    }

    it(`scores near ±60,000, under a mask, in ${dtype}`, () => {
      verify(
        shiftScores(
          problemOf({ queries: 70, dim: 8, scale: 1, causal: true }, dtype),
          60000,
          [1, -1],
        ),
        device,
      );
    });

    for (const least of [
      -Infinity,
      { float16: -65504, bfloat16: -(2 ** 128 - 2 ** 120), float32: -(2 ** 128 - 2 ** 104) }[dtype],
    ]) {
      it(`a bias of ${least}, over whole tiles and a whole row, in ${dtype}`, () => {
        const p = problemOf({ batch: 1, queries: 20, keys: 300, bias: [-1, -1] }, dtype);
        p.bias = p.bias.map((x, i) => (i < 300 || i % 300 > 100 || x > 1 ? least : x));
        verify(p, device);
      });
    }
  }

  it('gives 0, -Infinity and zero gradients, exactly, where a row sees no key', () => {
    const p = problemOf({ batch: 1, heads: 1, queries: 200, keys: 40, causal: true }, 'bfloat16');
    onEachPath(device, () => {
      const { out, lse, dq } = evaluate(p, device);
      assert.ok([out, dq].every((values) => values.subarray(0, 160 * 64).every((x) => x === 0)));
      assert.deepEqual([...new Set(lse.subarray(0, 160))], [-Infinity]);
    });
  });

  it('merges partial attention through lse, gradients included', () => {
    const p = problemOf({ queries: 40, keys: 90 }, 'float32');
    const checkResults = checkerFor(p);
    const merged = ({ q, k, v, dOut }) => {
      for (const leaf of [q, k, v]) leaf.requiresGrad = true;
      const [keys, values] = [k, v].map((x) => x.split([50, 40], 1));
      const parts = keys.map((part, i) => ft.attentionWithLse(q, part, values[i]));
      const shares = ft.stack(parts.map(({ lse }) => lse.transpose(1, 2))).softmax(0);
      const out = ft
        .stack(parts.map((part) => part.out))
        .mul(shares.unsqueeze(-1))
        .sum(0);
      const [dq, dk, dv] = ft.grad(out, [q, k, v], { gradOutputs: dOut });
      return { out, dq, dk, dv };
    };
    onEachPath(device, (path) => checkResults(evaluate(p, device, merged), path));
  });

  it('gives a sequence the same bits whatever else is in the batch', () => {
    onEachPath(device, () => {
      ft.manualSeed(0);
      const x = ft.randn([3, 150, 2, 64], { device, dtype: 'bfloat16' });
      const passes = (input, options) => {
        const leaf = Object.assign(input.detach(), { requiresGrad: true });
        const out = ft.attention(leaf, leaf, leaf, {
          causal: true,
          deterministic: true,
          ...options,
        });
        return ft.stack([out, ...ft.grad(out, leaf, { gradOutputs: input })]);
      };
      assert.deepEqual(passes(x).select(1, 1).dataSync(), passes(x.narrow(0, 1, 1)).dataSync());

      const packed = (input, offsets) => {
        const cu = ft.tensor(offsets, { dtype: 'int32', device });
        return passes(input, { layout: 'thd', cuSeqlens: { q: cu, kv: cu } });
      };
      const tokens = x.flatten(0, 1);
      assert.deepEqual(
        packed(tokens, [0, 37, 200, 450]).narrow(1, 37, 163).dataSync(),
        packed(tokens.narrow(0, 37, 163), [0, 163]).dataSync(),
      );
    });
  });

  describe('dropout', () => {
    const masks = (q, options) =>
      droppedIn(
        ft.ops
          .attentionForward({ q, k: q, v: q, dropout: 0.17, returnSDmask: true, ...options })[3]
          .dataSync(),
      );
    const rate = (flags) => flags.reduce((a, b) => a + b, 0) / flags.length;

    it('drops at the rate asked, with no link between neighbours or heads', () => {
      ft.manualSeed(5);
      const dropped = masks(ft.zeros([2, 256, 4, 8], { device }));
      const spread = 5 * Math.sqrt(0.17 / dropped.length);
      assert.ok(Math.abs(rate(dropped) - 0.17) < spread, `the rate is ${rate(dropped)}`);
      for (const apart of [1, 2, 8, 16, 256, 8 * 256, 256 * 256, 4 * 256 * 256]) {
        const both = rate(dropped.subarray(apart).map((flag, i) => flag & dropped[i]));
        assert.ok(
          Math.abs(both - 0.17 ** 2) < spread / 2,
          `${apart} apart, both are dropped at a rate of ${both}`,
        );
      }
    });

    it('drops in a shard what it drops in the whole', () => {
      const q = ft.zeros([2, 40, 3, 8], { device });
      ft.manualSeed(6);
      const whole = masks(q);
      ft.manualSeed(6);
      assert.deepEqual(
        masks(q.narrow(0, 1, 1).narrow(2, 2, 1), { batchOffset: 1, headOffset: 2 }),
        whole.slice(5 * 1600),
      );
    });

    it('draws afresh on each replay of a graph, as eager mode does', () => {
      const x = ft.randn([1, 50, 2, 64], { device, dtype: 'float16' });
      const attend = () => ft.attention(x, x, x, { dropout: 0.17 });
      const [eager, compiled] = [attend, ft.compile(attend)].map(
        (fn) => (ft.manualSeed(7), [0, 1, 2].map(() => fn().dataSync())),
      );
      assert.deepEqual(compiled, eager);
      assert.notDeepEqual(compiled[1], compiled[2]);
    });
  });
});
