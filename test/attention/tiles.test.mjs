// Problems whose sizes or masks send a GPU to tiles, or to an order of work, of their own.
import assert from 'node:assert/strict';
import { inspect } from 'node:util';
import * as ft from 'flashtrace';
import { verify } from '../../selftest/attention.mjs';
import { problemOf } from '../../selftest/problems.mjs';
import { onGpu } from '../support/devices.mjs';
import { relativeError } from '../support/numbers.mjs';

const titleOf = (description) => inspect(description, { breakLength: Infinity, compact: true });
const dtypeAt = (i) => (i % 2 ? 'float16' : 'bfloat16');

// prettier-ignore
const SIZES = {
  'short sequences': [
    { batch: 5, queries: 16, heads: 4, kvHeads: 2, causal: true },
    { batch: 3, queries: 9, keys: 13, dim: 128, softcap: 3, dropout: 0.17, bias: [-1, -1] },
    { batch: 3, queries: 31, dim: 40, kvLengths: [31, 0, 17] },
    { batch: 40, queries: 49, heads: 4, dim: 32, bias: [-1, -1, -1] },
    { batch: 30, queries: 64, heads: 5, dim: 128, causal: true },
    { batch: 3, queries: 200, keys: 60, heads: 4, kvHeads: 1, causal: true, dLse: true },
    { batch: 3, queries: 50, keys: 33, bias: [-1, 1, 1, -1], biasDtype: 'bool', dropout: 0.17 },
  ],
  'many tiles of keys, which add to dQ in turn': [
    { batch: 1, queries: 530, heads: 4, kvHeads: 2, causal: true },
    { batch: 1, queries: 400, keys: 650, dim: 128, window: [150, 20] },
    { batch: 1, queries: 600, keys: 390, dim: 128, causal: true, dropout: 0.17 },
    { packed: [[300, 0, 140], [520, 9, 130]], dim: 128, causal: true, softcap: 5 },
    { packed: [[200, 70], [400, 300]], kvLengths: [385, 0], sinks: true },
  ],
  'rows whose scores are all negative': [
    { batch: 1, queries: 140, keys: 520, logits: 60 },
    { batch: 1, queries: 70, keys: 520, dim: 128, logits: 0, padding: -40, causal: true },
  ],
  'values narrower than keys': [
    { batch: 1, queries: 300, dim: 192, valueDim: 128, causal: true },
    { batch: 2, queries: 70, keys: 400, heads: 2, kvHeads: 1, dim: 136, valueDim: 40, scale: -0.1 },
  ],
  'heads of 65 to 96 dims': [
    { batch: 1, queries: 330, dim: 72 },
    { batch: 2, queries: 200, keys: 391, heads: 4, kvHeads: 1, dim: 80, causal: true },
    { batch: 1, queries: 400, dim: 88, valueDim: 24, window: [150, 20], dLse: true },
    { batch: 1, queries: 290, keys: 150, dim: 40, valueDim: 96, layout: 'bhsd' },
    { packed: [[300, 0, 140], [200, 9, 270]], dim: 96, causal: true },
    { batch: 1, queries: 20, keys: 2500, heads: 1, dim: 80 },
  ],
  'a bias that all queries share': [
    { batch: 2, queries: 3, keys: 40, heads: 2, bias: [-1, 1, 1, -1] },
    { batch: 2, queries: 200, keys: 264, bias: [-1, -1, 1, -1], causal: true },
    { batch: 3, queries: 130, keys: 150, dim: 128, bias: [-1, 1, 1, -1], biasDtype: 'float32' },
    { batch: 9, queries: 320, heads: 8, dim: 32, bias: [-1, 1, 1, -1], biasDtype: 'bool' },
  ],
  'a bias for each head': [
    { batch: 2, queries: 200, keys: 392, bias: [-1, -1, -1] },
    { batch: 1, queries: 140, keys: 333, dim: 128, bias: [-1, -1, -1, -1], biasDtype: 'float32', causal: true },
    { batch: 1, queries: 130, keys: 270, dim: 128, bias: [-1, 1, -1], biasDtype: 'bool', scale: -0.1 },
    { batch: 2, queries: 260, heads: 2, kvHeads: 1, dim: 16, bias: [-1, -1, -1], biasDtype: 'float32', dropout: 0.17 },
  ],
};

/** Each gives whether an entry's query sees a key, and the shape that it fills. */
const MASKS = {
  'right padding': [(entry, query, key) => key < [130, 600][entry], [-1, 1, 1, -1]],
  'left padding': [(entry, query, key) => key >= [300, 0][entry], [-1, 1, 1, -1]],
  'no key at all': [(entry) => entry === 1, [-1, 1, 1, -1]],
  'a band': [(entry, query, key) => Math.abs(key - 2 * query) < 170, [-1, -1]],
  'a hole': [(entry, query, key) => (key < 256 || key >= 384) && query < 150, [-1, 1, -1, -1]],
};

function masked([sees, bias], biasDtype, description, dtype) {
  const p = problemOf({ ...description, bias, biasDtype }, dtype);
  const [rows, columns] = p.biasShape.slice(-2);
  const [shown, hidden] = biasDtype === 'bool' ? [1, 0] : [0, -Infinity];
  p.bias = Float32Array.from(p.bias, (_, i) =>
    sees(Math.floor(i / columns / rows), Math.floor(i / columns) % rows, i % columns)
      ? shown
      : hidden,
  );
  return p;
}

onGpu("attention's choice of tiles", (device) => {
  for (const [kind, descriptions] of Object.entries(SIZES)) {
    descriptions.forEach((description, i) =>
      it(`takes ${kind}: ${titleOf(description)}`, () =>
        verify(problemOf(description, dtypeAt(i)), device)),
    );
  }

  Object.entries(MASKS).forEach(([name, mask], i) => {
    ['bool', dtypeAt(i), 'float32'].forEach((biasDtype, j) => {
      const description = { queries: 210, keys: 603, heads: 4, kvHeads: 1 + (j % 2) };
      Object.assign(description, { dim: (i + j) % 2 ? 72 : 16, causal: (i + j) % 3 === 0 });
      it(`skips what a ${biasDtype} mask hides, with ${name}: ${titleOf(description)}`, () =>
        verify(masked(mask, biasDtype, description, dtypeAt(i)), device));
    });
  });

  it('decodes in several waves of blocks what it does a sequence at a time', () => {
    for (const [batch, dim] of [
      [64, 128],
      [100, 128],
      [90, 64],
    ]) {
      ft.scope(() => {
        const draw = (length, heads) =>
          ft.randn([batch, length, heads, dim], { dtype: 'bfloat16', device });
        const inputs = [draw(1, 16), draw(1100, 8), draw(1100, 8)];
        const kvLengths = ft.randint(1, 1101, [batch], { device });
        const all = ft.attention(...inputs, { kvLengths });
        for (const entry of [0, batch >> 1, batch - 1]) {
          const own = (x) => x.narrow(0, entry, 1);
          const alone = ft.attention(...inputs.map(own), { kvLengths: own(kvLengths) });
          assert.ok(relativeError(own(all), alone) < 2 ** -7);
        }
      });
    }
  });

  it('decodes alike however the lengths make it split the keys, and leaves no count behind', () => {
    const [batch, keys] = [40, 4200];
    const draw = (length, heads) =>
      ft.randn([batch, length, heads, 64], { dtype: 'float16', device });
    const inputs = [draw(2, 14), draw(keys, 2), draw(keys, 2)];
    const place = ft.arange(batch, { device });
    for (const kvLengths of [
      place.mul(-3).add(keys),
      place.mul(107),
      ft.where(place.eq(7), keys, place.remainder(3)),
    ]) {
      const options = { kvLengths, causal: true, sinks: ft.randn([14], { device }) };
      const [first, second] = [0, 1].map(() => ft.attention(...inputs, options));
      // A bias takes the kernels that do not decode.
      const expected = ft.attention(...inputs, { ...options, bias: ft.zeros([keys], { device }) });
      assert.ok(ft.equal(first, second));
      ft.assertClose(first, expected, { rtol: 2e-3, atol: 2e-3 });
    }
  });

  it('gives the same bits on each run, with more jobs than the GPU holds', () => {
    for (const [dim, causal] of [
      [64, true],
      [128, false],
    ]) {
      const draw = () => ft.randn([3, 2100, 12, dim], { dtype: 'bfloat16', device });
      const inputs = [draw(), draw(), draw()].map((x) => Object.assign(x, { requiresGrad: true }));
      const gradOutputs = draw();
      const dq = (deterministic) =>
        ft.grad(ft.attention(...inputs, { causal, deterministic }), inputs, { gradOutputs })[0];
      const first = dq(true);
      for (let run = 0; run < 5; run++) assert.equal(dq(true).ne(first).sum().item(), 0);
      ft.setAttentionPath('portable');
      try {
        const norm = (x) => x.to('float32').pow(2).sum().sqrt().item();
        assert.ok(norm(dq(false).sub(first)) < 2 ** -7 * norm(first));
      } finally {
        ft.setAttentionPath('auto');
      }
    }
  });

  // Only long caches take this route, so float32, which does not, stands for the reference.
  for (const { heads, kvHeads, dim, pageSize, options } of [
    { heads: 160, kvHeads: 2, dim: 64, options: { causal: true } },
    { heads: 130, kvHeads: 1, dim: 256, pageSize: 5, options: { softcap: 3 } },
    { heads: 32, kvHeads: 2, dim: 128, pageSize: 1 },
    { heads: 64, kvHeads: 1, dim: 40, pageSize: 16 },
  ]) {
    it(`takes a lone query's ${heads} heads as rows, over pages of ${pageSize ?? 'any size'}`, () => {
      const [batch, keys] = [150, 2000];
      const draw = (...shape) => ft.randn([batch, ...shape, dim], { dtype: 'float16', device });
      const [q, k, v] = [draw(1, heads), draw(keys, kvHeads), draw(keys, kvHeads)];
      const kvLengths = ft.arange(batch, { device }).mul(613).remainder(keys);
      const caches = [k, v].map((x) => x.view([-1, pageSize ?? keys, kvHeads, dim]));
      const blockTable = pageSize && ft.arange(caches[0].shape[0], { device }).view([batch, -1]);
      const actual = ft.attentionWithLse(q, ...caches, { ...options, kvLengths, blockTable });
      const expected = ft.attentionWithLse(...[q, k, v].map((x) => x.to('float32')), {
        ...options,
        kvLengths,
      });
      assert.ok(actual.out.sub(expected.out).abs().max().item() < 2 ** -8);
      assert.ok(
        actual.lse
          .sub(expected.lse)
          .narrow(0, 1, batch - 1)
          .abs()
          .max()
          .item() <
          2 ** -7,
      );
    });
  }

  it('reads each tile of a bias before the next replaces it', () => {
    for (const dtype of ['float32', 'bfloat16']) {
      const x = ft.randn([9, 260, 8, 16], { dtype: 'float16', device });
      const bias = ft.randn([8, 260, 260], { dtype, device });
      const first = ft.attention(x, x, x, { bias });
      const differences = ft.zeros([], { dtype: 'int32', device });
      for (let run = 0; run < 1000; run++)
        ft.scope(() => void differences.add_(ft.attention(x, x, x, { bias }).ne(first).sum()));
      assert.equal(differences.item(), 0);
    }
  });

  it('reports offsets whose sequences overlap, and does not hang', () => {
    const x = ft.randn([900, 2, 64], { dtype: 'bfloat16', device, requiresGrad: true });
    const offsets = ft.tensor([0, 900, 0, 900, 130, 900], { dtype: 'int32', device });
    const options = { layout: 'thd', cuSeqlens: { q: offsets, kv: offsets }, deterministic: true };
    const run = () => ft.grad(ft.attention(x, x, x, options).sum(), [x])[0].dataSync();
    assert.throws(run, /cuSeqlens/);
  });
});
