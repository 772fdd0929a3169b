import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { verifyMods } from '../support/attention-mods.mjs';
import { verifyPaged } from '../support/attention-pages.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertNear } from '../support/higher-order.mjs';
import { sampler } from '../support/tensors.mjs';

const learned = { shape: [60], learned: true, gain: 0.3 };
const relative = ({ table }) => ({
  scoreMod: (score, b, h, q, k) => score.add(table.at(q.sub(k))),
  maskMod: (b, h, q, k) => q.add(k).remainder(3).ne(0),
});

// prettier-ignore
const CASES = {
  float32: { dim: 576, valueDim: 512, batch: 1, queries: 9, keys: 21, kvHeads: 1, causal: true, dLse: true },
  bfloat16: { dim: 264, packed: [[7, 0, 9], [12, 3, 0]], window: [4, 2], sinks: true, alibi: 'shared' },
  float16: { dim: 16, valueDim: 300, queries: 270, keys: 11, layout: 'bhsd', kvLengths: [11, 4], softcap: 2, bias: [-1, -1] },
};

// prettier-ignore
const WITHOUT_GRADIENTS = {
  'a lone query with many heads': { queries: 1, keys: 208, heads: 72, kvLengths: [208, 65], pageSize: 16 },
  'keys that are split': { batch: 1, queries: 2, keys: 1300, heads: 3, causal: true, sinks: true, pageSize: 100 },
  'a window over pages of one key': { dtype: 'float16', queries: 30, keys: 150, heads: 6, kvHeads: 2, dim: 264, valueDim: 328, window: [70, 3], kvLengths: [150, 0], pageSize: 1 },
  'packed queries': { packed: [[1, 0, 40, 3], [140, 5, 40, 0]], heads: 2, dim: 300, valueDim: 20, causal: true, pageSize: 7 },
};

onEachDevice('attention at head dims above 256', (device) => {
  const ints = (values) => ft.tensor(values, { dtype: 'int32', device });
  const leaves = (...shapes) =>
    shapes.map((shape, i) => sampler(device, i)(shape, { requiresGrad: true }));

  for (const [dtype, description] of Object.entries(CASES))
    it(`is within the usual bound in ${dtype}`, () =>
      verifyMods({ ...description, mods: () => ({}) }, dtype, device));

  it('takes mods', () =>
    verifyMods(
      { dim: 320, queries: 13, keys: 20, mods: relative, tables: { table: learned } },
      'float32',
      device,
    ));

  it('takes pages', () => {
    const sizes = { dim: 576, valueDim: 512, kvHeads: 1, pageSize: 4 };
    verifyPaged({ ...sizes, queries: 1, keys: 12, kvLengths: [12, 5] }, 'bfloat16', device);
    verifyPaged({ ...sizes, queries: 2, keys: 8, layout: 'bhsd' }, 'float32', device);
    verifyPaged(
      {
        ...sizes,
        packed: [
          [2, 1],
          [9, 3],
        ],
        causal: true,
      },
      'float32',
      device,
    );
  });

  for (const [name, { dtype = 'bfloat16', ...description }] of Object.entries(WITHOUT_GRADIENTS))
    it(`decodes ${name}`, () => {
      const [fastest] = ft.attentionPaths(device);
      verifyPaged({ dim: 576, valueDim: 512, kvHeads: 1, ...description }, dtype, device, [
        fastest,
      ]);
    });

  it('gives the same without gradients, and whether or not the values are a view of the keys', () => {
    const draw = (shape, seed) => sampler(device, seed)(shape).to('bfloat16');
    const [q, k] = [draw([2, 40, 2, 576], 1), draw([2, 200, 1, 576], 2)];
    const packed = { layout: 'thd', cuSeqlens: { q: ints([0, 1, 70]), kv: ints([0, 333, 390]) } };
    const keyIndices = draw([2, 40, 200], 3).topk(70).indices;
    for (const options of [
      { causal: true, scale: -0.02 },
      { kvLengths: ints([129, 7]), scale: 30 },
      { keyIndices, causal: true },
      packed,
    ]) {
      const [queries, keys] = [q, k].map((x) => (options.layout ? x.flatten(0, 1) : x));
      const attend = (...xs) => {
        const { out, lse } = ft.attentionWithLse(...xs, options);
        return [out.to('float32'), ft.where(lse.eq(-Infinity), 7, lse)];
      };
      const values = keys.narrow(-1, 0, 512);
      const viewed = attend(queries, keys, values);
      assertNear(viewed, attend(queries, keys, values.clone()), 'a copy', 2 ** -20);
      const exact = attend(...[queries, keys, values].map((x) => x.to('float32')));
      assertNear(viewed, exact, 'float32', 2 ** -7);
    }
  });

  it('decodes a latent cache in one op on Hopper, and reports a bad page', function () {
    if (!ft.attentionPaths(device).includes('sm90')) this.skip();
    const [q, k] = [1, 64].map((rows) => ft.ones([1, rows, 1, 576], { dtype: 'float16', device }));
    const decode = (blockTable) => ft.attention(q, k, k.narrow(3, 0, 512), { blockTable });
    assert.deepEqual(ft.explain(decode)(ints([[0]])).kernelsPerGraph, [['attentionForward']]);
    assertFails(() => decode(ints([[1]])).toArray(), 'INDEX_OUT_OF_RANGE');
  });

  it('appends to a latent cache whose values are a view of its keys', () => {
    const [q, whole] = [
      [1, 1, 4, 576],
      [1, 6, 1, 576],
    ].map((shape, i) => sampler(device, i)(shape));
    const values = (x) => x.narrow(3, 0, 512);
    const [cache, k] = [
      whole.mul(ft.arange(6, { device }).lt(5).view([6, 1, 1])),
      whole.narrow(1, 5, 1),
    ];
    const out = ft.flashAttnWithKvcache(q, cache, values(cache), {
      k,
      v: values(k),
      cacheSeqlens: 5,
    });
    assertNear([out, cache], [ft.attention(q, whole, values(whole)), whole], 'latent', 2 ** -20);
  });

  it('drops what the fused kernels drop', () => {
    const shape = [2, 11, 2, 8];
    const xs = leaves(shape, shape, shape);
    const [fused, wide] = [0, 300].map((more) => {
      ft.manualSeed(5);
      const padded = xs.map((x) => ft.pad(x, [0, more]));
      const out = ft.attention(...padded, { dropout: 0.4, scale: 0.3 }).narrow(3, 0, 8);
      return [out, ...ft.grad(out.sin().sum(), xs)];
    });
    assertNear(wide, fused, 'dropout', 2 ** -18);
  });

  it('can be merged at large scores', () => {
    const [q, k] = [1, 3].map((length) => ft.full([1, length, 1, 300], 8192, { device }));
    const v = ft.tensor([0, 3, 9], { device }).view([1, 3, 1, 1]);
    const parts = [k, v].map((x) => x.split([1, 2], 1));
    const results = [0, 1].map((i) =>
      ft.attentionWithLse(q, parts[0][i], parts[1][i], { scale: 1 / 64 }),
    );
    assert.ok(Math.abs(ft.mergeAttention(results).out.item() - 4) < 1e-5);
  });

  it('gives 0 with no keys, and reports a bad length', () => {
    const [q, none] = leaves([1, 2, 1, 260], [1, 0, 1, 260]);
    assert.deepEqual(ft.attention(q, none, none).toArray(), ft.zerosLike(q).toArray());
    assertFails(
      () => ft.attention(q, q, q, { kvLengths: ints([3]) }).toArray(),
      'INDEX_OUT_OF_RANGE',
    );
  });

  it('is refused where only the fused kernels would do', () => {
    const q = ft.zeros([1, 1, 1, 257], { device });
    assertFails(() => ft.ops.attentionForward({ q, k: q, v: q }), 'SHAPE_MISMATCH', /at most 256/);
    assertFails(() => ft.flashAttnFunc(q, q, q, { returnAttnProbs: true }), 'NOT_SUPPORTED', /256/);
  });
});
