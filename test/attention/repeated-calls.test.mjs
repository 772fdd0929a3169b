// A call that is like an earlier one skips its checks, and must not be confused with one that is not.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSame } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

onEachDevice('a repeated call of attention', (device) => {
  const draw = (options) => {
    const sample = sampler(device, 7);
    return [0, 1, 2].map(() => sample([2, 4, 4, 8], { dtype: 'float16', ...options }));
  };

  it('follows its values, layouts, offsets and options', () => {
    const packed = sampler(device)([2, 4, 4, 4, 8], { dtype: 'float16' }).unbind(2);
    const [q, k] = draw();
    const calls = [
      draw(),
      [q, k, k],
      [q, q, q],
      draw({ layout: 'padded' }),
      packed.slice(1),
      packed.slice(0, 3),
    ];
    const options = [
      undefined,
      { causal: true },
      { layout: 'bhsd' },
      { window: [1, 0] },
      { window: [0, 1] },
      { scale: 2 },
    ];
    for (const tensors of calls) {
      for (const given of [...options, ...options]) {
        const [expected, actual] = [
          ft.attentionWithLse(...tensors, given).out,
          ft.attention(...tensors, given),
        ];
        assertSame(actual, expected);
        assert.deepEqual(actual.strides, expected.strides);
      }
    }
  });

  it('still records gradients, casts, drops and refuses', () => {
    const [q, k, v] = draw();
    const warm = (options) => [1, 2].map(() => ft.attention(q, k, v, options));
    warm();
    assert.equal(ft.autocast('bfloat16', () => ft.attention(q, k, v)).dtype, 'bfloat16');
    assert.ok(ft.attention(...draw({ requiresGrad: true })).requiresGrad);
    assert.notDeepEqual(...warm({ dropout: 0.5 }).map((out) => out.dataSync()));
    warm({ scale: 2 });
    assertFails(() => ft.attention(q, k, v, { scale: '2' }), 'INVALID_ARGUMENT', /scale/);
    v.dispose();
    assertFails(() => ft.attention(q, k, v), 'DISPOSED', /v/);
  });

  it('leaves nothing allocated', () => {
    const tensors = draw();
    ft.attention(...tensors).dispose();
    const before = ft.memoryStats(device).allocatedBytes;
    for (let i = 0; i < 3; i++) ft.scope(() => void ft.attention(...tensors));
    assert.ok(ft.memoryStats(device).allocatedBytes <= before);
  });
});
