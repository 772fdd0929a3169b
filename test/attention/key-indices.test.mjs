import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertNear } from '../support/higher-order.mjs';
import { sampler } from '../support/tensors.mjs';

onEachDevice('attention to chosen keys', (device) => {
  const ints = (values) => ft.tensor(values, { dtype: 'int32', device });
  const draw = sampler(device);
  const [QUERIES, KEYS] = [150, 170];

  /** `[2, QUERIES, heads, n]`, with no key twice in a row, and none at all for the first query. */
  function choose(heads, n) {
    const { indices } = draw([2, QUERIES, heads, KEYS]).topk(n);
    const isFirst = ft.arange(QUERIES, { device }).eq(0).view([-1, 1, 1]);
    return ft.where(isFirst.or(indices.remainder(7).eq(0)), -1, indices);
  }

  for (const [name, heads, more] of [
    ['shared by the heads', 1, () => ({})],
    ['of each key head, under a causal mask', 2, () => ({ causal: true, softcap: 1.5 })],
    ['in a window, heads first', 2, () => ({ window: [40, 9], layout: 'bhsd', scale: 0.2 })],
    ['within lengths', 1, () => ({ kvLengths: ints([KEYS, 60]), causal: 'top-left' })],
  ]) {
    it(`is dense attention under the mask of keys ${name}`, () => {
      const [options, indices] = [more(), choose(heads, 40)];
      const laidOut = (shape) =>
        options.layout ? [shape[0], shape[2], shape[1], shape[3]] : shape;
      const xs = [
        [2, QUERIES, 4, 32],
        [2, KEYS, 2, 32],
        [2, KEYS, 2, 24],
      ].map((shape) => draw(laidOut(shape), { requiresGrad: true }));
      const chosen = indices.unsqueeze(4).eq(ft.arange(KEYS, { device })).sum(3).gt(0);
      const bias = chosen.transpose(1, 2).repeatInterleave(4 / heads, 1);
      const passes = (given) => {
        const { out, lse } = ft.attentionWithLse(...xs, { ...options, ...given });
        const finite = ft.where(lse.eq(-Infinity), 7, lse);
        return [out, finite, ...ft.grad(out.sin().sum().add(finite.sum()), xs)].map((x) =>
          x.detach(),
        );
      };
      const keyIndices = heads === 1 ? indices.squeeze(2) : indices;
      for (const run of [passes, ft.compile(passes, { fullgraph: true })])
        assertNear(run({ keyIndices }), passes({ bias }), name, 2 ** -16);
      // With no gradient to make, the keys are read in place.
      const forward = (given) =>
        ft.noGrad(() => {
          const { out, lse } = ft.attentionWithLse(...xs, { ...options, ...given });
          return [out, ft.where(lse.eq(-Infinity), 7, lse)];
        });
      for (const run of [forward, ft.compile(forward, { fullgraph: true })])
        assertNear(run({ keyIndices }), forward({ bias }), name, 2 ** -16);
    });
  }

  it('counts a repeated key twice, and never reads a key that none chose', () => {
    const [q, k] = [1, 3].map((length) => ft.zeros([1, length, 1, 1], { device }));
    const v = ft.tensor([NaN, 3, 9], { device }).view(k.shape);
    assert.equal(ft.attention(q, k, v, { keyIndices: ints([[[1, -1, 1, 2]]]) }).item(), 5);
  });

  it('refuses bad indices, and options that it lacks', () => {
    const q = ft.zeros([1, 2, 1, 4], { device });
    const call = (indices, options) => () =>
      ft.attention(q, q, q, { keyIndices: ints(indices), ...options }).toArray();
    assertFails(call([[[0], [2]]]), 'INDEX_OUT_OF_RANGE');
    const two = ft.zeros([2, 1, 1, 4], { device });
    assertFails(
      () => ft.attention(two, two, two, { keyIndices: ints([[[1]], [[0]]]) }).toArray(),
      'INDEX_OUT_OF_RANGE',
    );
    assertFails(
      call([[0], [1]]),
      'SHAPE_MISMATCH',
      /keyIndices must be \[1, 2, n\] or \[1, 2, 1, n\]/,
    );
    assertFails(call([[[0], [1]]], { dropout: 0.5 }), 'NOT_SUPPORTED', /dropout.*keyIndices/);
  });
});
