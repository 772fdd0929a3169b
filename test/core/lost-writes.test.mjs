import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';

onEachDevice('a write to a part of a tensor', (device) => {
  const grid = () => ft.arange(4, { device, dtype: 'float32' }).view([2, 2]);
  const OVERWRITES = [
    (x) => x.fill_(0),
    (x) => x.zero_(),
    (x) => x.copy_(ft.zeros([], { device })),
    ft.nn.init.zeros_,
  ];

  it('reaches it through at with numbers, eager or compiled', () => {
    for (const write of [...OVERWRITES, (x) => x.mul_(0), (x) => ft.ops.sub_(x, x)])
      for (const wrap of [(fn) => fn, ft.compile])
        for (const [part, expected] of [
          [(x) => x.at(1), [0, 1, 0, 0]],
          [(x) => x.at(1, 0), [0, 1, 0, 3]],
          [(x) => x.transpose(0, 1).at(1).at(0), [0, 0, 2, 3]],
        ]) {
          const x = grid();
          wrap((whole) => void write(part(whole)))(x);
          assert.deepEqual(x.flatten().toArray(), expected);
        }
  });

  it("reaches a layer's cache that at took from a stack of them", () => {
    const [caches, x] = [ft.zeros([2, 1, 4, 1, 8], { device }), ft.ones([1, 1, 1, 8], { device })];
    ft.flashAttnWithKvcache(x, caches.at(0), caches.at(1), { k: x, v: x, cacheSeqlens: 0 });
    assert.equal(caches.sum().item(), 16);
  });

  it('is refused where its elements overlap, since they would race', () => {
    const x = ft.zeros([4], { device });
    assertFails(() => x.unfold(0, 2, 1).add_(1), 'INVALID_ARGUMENT', /do not overlap/);
    x.unfold(0, 1, 2).add_(1);
    assert.deepEqual(x.toArray(), [1, 0, 1, 0]);
  });

  it('is refused where it would overwrite a copy that at or reshape made', () => {
    const ids = ft.tensor([1], { dtype: 'int32', device });
    for (const copy of [
      () => grid().at(ids),
      () => grid().at(0, ids),
      () => grid().transpose(0, 1).flatten(),
    ]) {
      for (const write of OVERWRITES)
        assertFails(() => write(copy()), 'INVALID_ARGUMENT', /a copy that (at|reshape)/);
      assert.deepEqual(copy().add_(1).toArray(), copy().add(1).toArray());
      assert.equal(new ft.nn.Parameter(copy(), { requiresGrad: false }).zero_().sum().item(), 0);
    }
  });
});

describe("an assignment to a tensor's property", () => {
  // As in a CommonJS script, where JavaScript itself reports nothing.
  const assign = (object, name, value) => Reflect.set(object, name, value);

  it('is refused where it would change nothing', () => {
    for (const x of [ft.ones([2]), new ft.nn.Parameter(ft.ones([2]))]) {
      for (const name of ['data', 'device', 'ndim', 'requires_grad', 0, -1, 5000, [0, 1]])
        assertFails(() => assign(x, name, ft.zeros([2])), 'INVALID_ARGUMENT', /cannot be assigned/);
      assert.deepEqual(x.toArray(), [1, 1]);
    }
  });

  it("still adds a field of the user's own", () => {
    const [x, key] = [ft.ones([2]), Symbol('own')];
    for (const name of ['label', key]) assign(x, name, 'kept');
    assert.deepEqual([x.label, x[key], ft.ones([2]).label], ['kept', 'kept', undefined]);
  });
});

onEachDevice("a tensor's values", (device) => {
  it('are what JSON.stringify, Array.from and spread give', () => {
    const x = ft.tensor([[0.5, 2]], { device, dtype: 'bfloat16' });
    assert.equal(JSON.stringify({ x, sum: x.sum() }), '{"x":[[0.5,2]],"sum":2.5}');
    assert.deepEqual(Array.from(x), [[0.5, 2]]);
    assert.deepEqual([...x.flatten().gt(1)], [false, true]);
    assert.deepEqual(new Float32Array(x.flatten()), Float32Array.of(0.5, 2));
    assertFails(() => [...x.sum()], 'SHAPE_MISMATCH', /item\(\)/);
  });
});
