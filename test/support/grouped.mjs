// Products by groups of rows, against one plain product for each group on the CPU.
import assert from 'node:assert/strict';
import fc from 'fast-check';
import * as ft from 'flashtrace';
import { assertFails } from './errors.mjs';

function byGroups(x, weights, ends, bias) {
  const parts = ends.map((end, i) => {
    const product = x.slice(0, ends[i - 1] ?? 0, end).matmul(weights.at(i));
    return bias ? product.add(bias.at(i)) : product;
  });
  return ft.cat([...parts, ft.zeros([x.shape[0] - ends.at(-1), weights.shape[2]])]);
}

/** With `isLarge`, some products have more tiles than a GPU has multiprocessors. */
export function groupedProducts(device, isLarge) {
  const offsetsOf = (ends) => ft.tensor(ends, { dtype: 'int32', device });
  beforeEach(() => ft.manualSeed(1));

  /** Small whole numbers, whose sums are exact in any order. */
  function assertExact({ dtype, sizes, spare, k, n, isTransposed, hasBias }) {
    const ends = sizes.map((_, i) => sizes.slice(0, i + 1).reduce((a, b) => a + b));
    const [groups, rows] = [ends.length, ends.at(-1) + spare];
    const shapes = [[rows, k], isTransposed ? [groups, n, k] : [groups, k, n], [groups, n]];
    const values = shapes.slice(0, hasBias ? 3 : 2).map((shape) => ft.randint(-2, 3, shape));
    const dOut = ft.randint(-2, 3, [rows, n]);
    const resultsOf = (product, place) => {
      const leaves = values.map((each) => Object.assign(place(each), { requiresGrad: true }));
      const [x, weights, bias] = leaves;
      const out = product(x, isTransposed ? weights.transpose(1, 2) : weights, bias);
      const grads = ft.grad(out, leaves, { gradOutputs: place(dOut) });
      return [out.detach(), ...grads].map((each) => each.to(dtype).to('cpu'));
    };
    const actual = resultsOf(
      (x, weights, bias) => ft.groupedMatmul(x, weights, offsetsOf(ends), bias),
      (tensor) => tensor.to(dtype).to(device),
    );
    resultsOf(
      (x, weights, bias) => byGroups(x, weights, ends, bias),
      (tensor) => tensor.to('float32'),
    ).forEach((expected, i) => ft.assertClose(actual[i], expected, { rtol: 0, atol: 0 }));
  }

  const layouts = { isTransposed: fc.boolean(), hasBias: fc.boolean() };

  it('is exact in both passes, for any sizes, dtypes and layouts', () => {
    const cases = fc.record({
      ...layouts,
      dtype: fc.constantFrom('float32', 'float16', 'bfloat16'),
      sizes: fc.array(fc.constantFrom(0, 1, 7, 64, 131), { minLength: 1, maxLength: 4 }),
      spare: fc.constantFrom(0, 3),
      k: fc.constantFrom(0, 1, 13, 72, 136),
      n: fc.constantFrom(1, 5, 24, 136),
    });
    const numRuns = isLarge ? 60 : 16;
    for (const one of fc.sample(cases, { seed: 1, numRuns, unbiased: true })) assertExact(one);
  });

  it('is exact for more groups than a warp has lanes', () => {
    const sizes = Array.from({ length: 70 }, (_, i) => (i % 9 === 0 ? 2 : 0));
    assertExact({ dtype: 'bfloat16', sizes, spare: 130, k: 8, n: 8, hasBias: true });
  });

  if (isLarge) {
    it('is exact where a block takes many wide tiles', () => {
      const sizes = Array.from({ length: 20 }, (_, i) => (i * 137) % 500);
      for (const dtype of ['float16', 'bfloat16'])
        for (const isTransposed of [false, true])
          assertExact({ dtype, sizes, spare: 9, k: 776, n: 1032, isTransposed, hasBias: true });
      // Pairs of tiles that hold the last group and the rows after it, or only those, or one tile.
      for (const spare of [0, 130, 300])
        assertExact({ dtype: 'bfloat16', sizes: [2900, 0, 1030], spare, k: 136, n: 1288 });
    });

    it("gives a row the same bits alone as among others, and never reads another group's", () => {
      const random = (...shape) => ft.randn(shape, { device }).to('bfloat16');
      const [x, weights] = [random(9000, 320), random(3, 600, 320).transpose(1, 2)];
      const all = ft.groupedMatmul(x, weights, offsetsOf([100, 8000, 9000]));
      const alone = ft.groupedMatmul(x.slice(0, 777, 778), weights, offsetsOf([0, 1, 1]));
      assert.deepEqual(alone.toArray(), all.slice(0, 777, 778).toArray());
      x.at(100).fill_(NaN);
      const sums = ft.ops.groupedOuterSum({ x, y: x, offsets: offsetsOf([100, 101, 9000]) });
      assert.deepEqual(sums.isnan().flatten(1).any(1).toArray(), [false, true, false]);
    });
  }

  it('refuses ends that fall, or pass the rows', () => {
    const [x, weights] = [ft.ones([300, 8], { device }), ft.ones([5, 8, 8], { device })];
    for (const ends of [
      [300, 0, 300, 0, 300],
      [1, 2, 3, 4, 301],
      [-1, 2, 3, 4, 5],
    ]) {
      const offsets = offsetsOf(ends);
      assertFails(() => ft.groupedMatmul(x, weights, offsets).toArray(), 'INDEX_OUT_OF_RANGE');
      assertFails(
        () => ft.ops.groupedOuterSum({ x, y: x, offsets }).toArray(),
        'INDEX_OUT_OF_RANGE',
      );
    }
  });
}
