// Runs of small kernels, which a GPU's graph makes one launch.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { sampler } from './tensors.mjs';

export function bundles(device) {
  const indices = (values, shape) => ft.tensor(values, { dtype: 'int32', shape, device });

  /** Gives the kernels of `fn`, having checked that each call of it has eager mode's bits. */
  function kernelsOf(fn, ...args) {
    const run = (each) => each(...args.map((arg) => arg.clone())).map((out) => out.toArray());
    const [expected, compiled] = [run(fn), ft.compile(fn)];
    for (let call = 0; call < 3; call++) assert.deepEqual(run(compiled), expected);
    return ft.explain(fn)(...args).kernelsPerGraph[0];
  }

  for (const [interleaved, dtype, pairs] of [
    [false, 'bfloat16', 8],
    [false, 'float32', 5],
    [true, 'float16', 5],
  ]) {
    it(`joins rotary and cache writes, in ${dtype} with ${pairs} pairs`, () => {
      const sample = sampler(device);
      const heads = [3, 2, 2].map((count) => sample([1, 11, count, 16], { dtype }));
      const caches = [0, 1].map(() => sample([1, 20, 2, 16], { dtype }));
      const [cos, sin] = [0, 1].map(() => sample([1, 11, pairs]));
      const slots = indices([7, 3, 19, 0, 1, 2, 12, 11, 10, 5, 4], [1, 11, 1, 1]);
      const step = (q, k, v, keys, values) => {
        const turned = [q, k].map((x) => ft.rotary(x, cos, sin, { interleaved }));
        keys.scatter_(1, slots.expand(k.shape), turned[1]);
        values.scatter_(1, slots.expand(k.shape), v);
        return [turned[0], keys, values];
      };
      const kernels = kernelsOf(step, ...heads, ...caches);
      assert.deepEqual(kernels, ['rotatePairs+rotatePairs+scatter_+scatter_']);
    });
  }

  it('turns back as the kernel does', () => {
    const sample = sampler(device);
    const [cos, sin] = [0, 1].map(() => sample([1, 3, 4]));
    const options = { cos, sin, layout: 'bhsd', backwards: true };
    const both = (x) =>
      [false, true].map((interleaved) => ft.ops.rotatePairs({ x, interleaved, ...options }));
    assert.equal(kernelsOf(both, sample([1, 2, 3, 8])).length, 1);
  });

  it("keeps apart a kernel that touches another thread's element", () => {
    const x = sampler(device)([600]);
    const reversed = ft.arange(600, { device }).flip(0);
    const readsOthers = (a) => [a.gather(0, reversed).gather(0, reversed)];
    const overwritesOthers = (a, b) => [a.gather(0, reversed), a.scatter_(0, reversed, b)];
    const readsShifted = (a, b) => [
      b.scatter_(0, reversed.narrow(0, 1, 599), a.gather(0, reversed).narrow(0, 1, 599)),
    ];
    for (const fn of [readsOthers, overwritesOthers, readsShifted])
      assert.equal(kernelsOf(fn, x, x.neg()).length, 2, fn.name);
  });

  it("splits a run that passes a kernel's room for parameters, and still reports a bad index", () => {
    const shape = [2, 1, 1, 1, 1, 1, 1, 2];
    const tensors = Array.from({ length: 12 }, () => ft.randn(shape, { device }));
    const index = indices([1, 0, 0, 1], shape);
    const gathers = (...all) => all.map((x) => x.gather(0, index));
    assert.equal(kernelsOf(gathers, ...tensors).length, 2);
    index.add_(1);
    assert.throws(
      () =>
        ft
          .compile(gathers)(...tensors)[0]
          .toArray(),
      {
        code: 'INDEX_OUT_OF_RANGE',
      },
    );
  });
}
