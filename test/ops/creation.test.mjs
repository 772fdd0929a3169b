import assert from 'node:assert/strict';
import { inspect } from 'node:util';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertClose, assertSame, DTYPES, valuesOf } from '../support/numbers.mjs';
import { LAYOUTS, sampler } from '../support/tensors.mjs';

onEachDevice('making and reading tensors', (device) => {
  it('copies its data, and reads back copies', () => {
    const source = Float32Array.of(9, 1, 2, 3, 4).subarray(1);
    const x = ft.tensor(source, { shape: [2, 2], device });
    source.fill(0);
    x.dataSync().fill(0);
    assert.deepEqual([x.shape, x.strides, x.device], [[2, 2], [2, 1], device]);
    assert.deepEqual(x.toArray(), [
      [1, 2],
      [3, 4],
    ]);
  });

  it("does not freeze or keep the caller's shape", () => {
    const makers = [
      ft.zeros,
      ft.randn,
      (shape) => ft.tensor([1, 2], { shape }),
      (shape) => ft.ones([2]).reshape(shape),
    ];
    for (const make of makers) {
      const shape = [2];
      const x = make(shape, { device });
      shape.push(3);
      assert.deepEqual(x.shape, [2]);
    }
  });

  it('takes scalars, empty arrays, booleans and arrays of typed arrays', () => {
    for (const data of [2.5, true, [], [[], []], [[true], [false]]])
      assert.deepEqual(ft.tensor(data, { device }).toArray(), data);
    assert.deepEqual(ft.tensor([Int8Array.of(1, -2), Int8Array.of(3, 4)], { device }).toArray(), [
      [1, -2],
      [3, 4],
    ]);
    assert.deepEqual(ft.tensor(Uint8Array.of(0, 7), { dtype: 'bool', device }).sum().item(), 1);
  });

  it('reads each dtype and layout as its typed array, now or later', async () => {
    const sample = sampler(device);
    for (const dtype of DTYPES)
      for (const layout of LAYOUTS)
        for (const shape of [[3, 5], [0], []]) {
          const x = sample(shape, { dtype, layout });
          assert.ok(
            x.dataSync() instanceof
              ({ int32: Int32Array, bool: Uint8Array }[dtype] ?? Float32Array),
          );
          assert.deepEqual(await x.data(), x.dataSync());
        }
  });

  it('gives data() the values as they were when it was called', async () => {
    const x = ft.ones([1000], { device });
    const pending = x.data();
    x.zero_();
    assert.deepEqual(await pending, new Float32Array(1000).fill(1));
  });

  it('fills in each dtype', () => {
    for (const dtype of DTYPES)
      for (const size of [0, 5, 16]) {
        const ones = ft.ones([size], { dtype, device });
        assert.deepEqual(valuesOf(ones), new Array(size).fill(1));
        assertSame(ft.zerosLike(ones), ft.zeros([size], { dtype, device }));
        assertSame(ft.onesLike(ft.empty([size], { dtype, device })), ones);
      }
    assert.equal(ft.full([], -Infinity, { device }).item(), -Infinity);
    assert.equal(ft.full([], 2 ** 31 - 1, { dtype: 'int32', device }).item(), 2 ** 31 - 1);
  });

  it('counts with arange', () => {
    assert.deepEqual(ft.arange(3, { device }).toArray(), [0, 1, 2]);
    assert.deepEqual(ft.arange(5, -2, -3, { device }).toArray(), [5, 2, -1]);
    assert.deepEqual(ft.arange(3, 1, { device }).toArray(), []);
    assert.deepEqual(ft.arange(2 ** 31 - 2, 2 ** 31, { device }).toArray(), [
      2 ** 31 - 2,
      2 ** 31 - 1,
    ]);
    for (const dtype of ['float32', 'bfloat16'])
      assertClose(
        ft.arange(0, 100, 0.1, { dtype, device }),
        Array.from({ length: 1000 }, (_, i) => i * 0.1),
        { ulps: 1 },
      );
  });

  it('joins tensors of any layout along each dim', () => {
    const sample = sampler(device);
    for (const dtype of DTYPES)
      for (const dim of [0, 1, -1]) {
        const sizes = [2, 0, 8, 1, 3, 8];
        const parts = LAYOUTS.map((layout, i) =>
          sample([2, 3, 8].with(dim, sizes[i]), { dtype, layout }),
        );
        ft.cat(parts, dim)
          .split(sizes, dim)
          .forEach((part, i) => assertSame(part, parts[i]));
      }
    const [a, b] = [ft.tensor([1, 2], { dtype: 'int32', device }), ft.tensor([0.5, 4], { device })];
    assert.deepEqual(ft.cat([a, b]).toArray(), [1, 2, 0.5, 4]);
    assert.deepEqual(ft.stack([a, b], -1).toArray(), [
      [1, 0.5],
      [2, 4],
    ]);
  });

  it('moves each dtype and layout to the CPU and back', () => {
    const sample = sampler(device);
    for (const dtype of DTYPES)
      for (const layout of LAYOUTS) {
        const x = sample([3, 5], { dtype, layout });
        const onHost = x.to('cpu');
        assert.deepEqual(
          [onHost.device, onHost.to(device).device, x.to('meta').device],
          ['cpu', device, 'meta'],
        );
        assertSame(onHost.to(device), x);
        assertSame(ft.empty([3, 5], { dtype, device }).copy_(onHost), x);
      }
  });

  it('prints small tensors in full, and others by their shape', () => {
    assert.equal(
      inspect(ft.tensor([0.1, 2], { device })),
      `Tensor(float32 [2] on ${device}) [ 0.1, 2 ]`,
    );
    assert.equal(
      inspect(ft.arange(2000, { device }).ge(2)),
      `Tensor(bool [2000] on ${device}) [ false, false,  true, ...,  true,  true,  true ]`,
    );
    assert.deepEqual(
      inspect(ft.arange(1200, { device }).view([2, 600]).transpose(0, 1)).split('\n'),
      [
        `Tensor(int32 [600, 2] on ${device}) [`,
        ...['  [    0,  600 ],', '  [    1,  601 ],', '  [    2,  602 ],', '  ...,'],
        ...['  [  597, 1197 ],', '  [  598, 1198 ],', '  [  599, 1199 ]', ']'],
      ],
    );
    assert.match(
      inspect(ft.ones([], { device }).expand([9, 2 ** 40])),
      /1, \.\.\., 1, 1, 1 \]\n\]$/,
    );
    assert.equal(
      inspect(ft.zeros([2 ** 40, 0], { device })),
      `Tensor(float32 [${2 ** 40}, 0] on ${device})`,
    );
    assert.equal(inspect(ft.zeros([1], { device: 'meta' })), 'Tensor(float32 [1] on meta)');
  });
});
