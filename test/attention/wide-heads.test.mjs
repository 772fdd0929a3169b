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
