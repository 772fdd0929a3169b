import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertClose } from '../support/ranks.mjs';

onEachDevice('mergeAttention', (device) => {
  const LENGTHS = [3, 0, 9, 5];

  /** `out`, `lse` and the gradients, where `attend` is given q, k, v and a bias. */
  function outcomeOf(attend, layout, level) {
    ft.manualSeed(0);
    const laidOut = (x) => (layout === 'bhsd' ? x.transpose(1, 2) : x);
    const leaves = [6, 17, 17].map((length) =>
      ft.randn([2, length, 3, 8], { device, requiresGrad: true }),
    );
    // The first query sees no key, and the others see none of some parts.
    const hidden = ft.arange(17, { device }).ge(ft.arange(6, { device }).mul(4).unsqueeze(1));
    const bias = ft.where(hidden, -Infinity, ft.full([], level, { device }));
    const { out, lse } = attend(...leaves.map(laidOut), bias);
    const gradOutputs = [out, lse].map(({ shape }) => ft.randn(shape, { device }));
    return [out, lse, ...ft.grad([out, lse], leaves, { gradOutputs })].map((x) => x.dataSync());
  }

  for (const [layout, level] of [
    ['bshd', 0],
    ['bhsd', -1e9],
    ['bshd', 3e30],
  ]) {
    it(`gives attention over all the keys, in ${layout} with scores near ${level}`, () => {
      const merged = (q, k, v, bias) => {
        const [keys, values] = [k, v].map((x) => x.split(LENGTHS, layout.indexOf('s')));
        const [first, second, ...rest] = bias
          .split(LENGTHS, 1)
          .map((part, i) => ft.attentionWithLse(q, keys[i], values[i], { layout, bias: part }));
        const inner = ft.mergeAttention([first, second], { layout });
        return ft.mergeAttention([inner, ...rest], { layout });
      };
      const whole = (q, k, v, bias) => ft.attentionWithLse(q, k, v, { layout, bias });
      const expected = outcomeOf(whole, layout, level);
      outcomeOf(merged, layout, level).forEach((values, i) => assertClose(values, expected[i]));
    });
  }

  it('takes packed parts with no residual, and ignores what an empty row holds', () => {
    const part = (values, lse) => ({
      out: ft.tensor(values, { shape: [2, 1, 1], dtype: 'bfloat16', device }),
      lse: ft.tensor([lse], { device }),
    });
    const { out } = ft.mergeAttention([part([1, NaN], [0, -Infinity]), part([3, 5], [0, 7])]);
    assert.deepEqual([out.dtype, [...out.dataSync()]], ['bfloat16', [2, 5]]);
  });

  it('refuses parts that do not fit', () => {
    const q = ft.ones([1, 3, 2, 4], { device });
    const part = ft.attentionWithLse(q, q, q);
    for (const [parts, options, code, pattern] of [
      [[], {}, 'INVALID_ARGUMENT', /parts must be an array of one or more/],
      [[{ out: q }], {}, 'INVALID_ARGUMENT', /parts\[0\]\.lse must be a tensor/i],
      [[part], { layout: 'bhsd' }, 'SHAPE_MISMATCH', /parts\[0\]\.lse .* layout 'bhsd'/],
      [[part, { ...part, out: q.to('float16') }], {}, 'DTYPE_MISMATCH', /parts\[1\]\.out/],
    ])
      assertFails(() => ft.mergeAttention(parts, options), code, pattern);
  });
});
