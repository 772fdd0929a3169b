// Products of a few tokens with a weight, which an NVIDIA GPU runs in a kernel of its own.
import assert from 'node:assert/strict';
import fc from 'fast-check';
import * as ft from 'flashtrace';

export function skinnyProducts(device) {
  /** Small whole numbers, whose sums are exact in any order. */
  const ints = (shape, dtype) => ft.randint(-2, 3, shape).to(dtype).to(device);
  const exact = (x, weight, bias) =>
    ft
      .linear(...[x, weight, bias].map((tensor) => tensor?.to('cpu').to('float32')))
      .to(x.dtype)
      .toArray();
  const sizes = {
    dtype: fc.constantFrom('float16', 'bfloat16'),
    n: fc.constantFrom(1, 15, 16, 40, 150),
    hasBias: fc.boolean(),
  };
  beforeEach(() => ft.manualSeed(1));

  it('is exact for any sizes and pitches', () => {
    const cases = fc.record({
      ...sizes,
      m: fc.integer({ min: 1, max: 8 }),
      k: fc.constantFrom(32, 64, 96, 992, 4128),
      margin: fc.constantFrom(0, 8),
    });
    for (const { dtype, m, n, k, margin, hasBias } of fc.sample(cases, { seed: 1, numRuns: 20 })) {
      const [x, weight] = [m, n].map((rows) =>
        ft
          .pad(ints([rows, k], dtype).to('cpu'), [margin, margin], { value: NaN })
          .to(device)
          .narrow(1, margin, k),
      );
      const bias = hasBias ? ints([n], dtype) : undefined;
      assert.deepEqual(ft.linear(x, weight, bias).toArray(), exact(x, weight, bias));
    }
  });

  it('is exact with quantised weights, for any count of groups', () => {
    const cases = fc.record({
      ...sizes,
      isInt4: fc.boolean(),
      m: fc.constantFrom(1, 2, 8, 11),
      k: fc.constantFrom(128, 256, 640, 9344),
      groupSize: fc.constantFrom(128, 384, 2 ** 20),
    });
    for (const one of fc.sample(cases, { seed: 2, numRuns: 20 })) {
      const { dtype, isInt4, m, n, k, groupSize } = one;
      const groups = [n, Math.ceil(k / groupSize)];
      const weight = {
        codes: isInt4
          ? ft.randint(-(2 ** 31), 2 ** 31 - 1, [n, k / 8]).to(device)
          : ints([n, k], 'float32').mul(1.75).to('float8_e4m3'),
        scales: ints(groups, 'float32').mul(0.25),
        zeros: isInt4 ? ft.randint(0, 16, groups).to('uint8').to(device) : undefined,
        groupSize,
      };
      const [x, bias] = [ints([m, k], dtype), one.hasBias ? ints([n], dtype) : undefined];
      assert.deepEqual(
        ft.quantizedLinear(x, weight, bias).toArray(),
        exact(x, ft.dequantize(weight), bias),
        JSON.stringify(one),
      );
    }
  });

  it('sees weights that its own graph changes, and keeps apart products that share an input', () => {
    const x = ints([2, 256], 'bfloat16');
    const weights = [17, 256, 3, 40, 16].map((n) => ints([n, 256], 'bfloat16'));
    const step = ft.compile(() => {
      weights[1].mul_(-1);
      return weights.map((weight) => ft.linear(x, weight));
    });
    for (let call = 0; call < 5; call++) {
      weights[0].mul_(-1);
      step().forEach((out, i) => assert.deepEqual(out.toArray(), exact(x, weights[i])));
    }
  });
}
