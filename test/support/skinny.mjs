// Products of a few tokens with a weight, which an NVIDIA GPU runs in a kernel of its own.
import assert from 'node:assert/strict';
import fc from 'fast-check';
import * as ft from 'flashtrace';
import { assertFails } from './errors.mjs';

export function skinnyProducts(device) {
  /** Small whole numbers, whose sums are exact in any order. */
  const ints = (shape, dtype) => ft.randint(-2, 3, shape).to(dtype).to(device);
  const exact = (x, weight, bias) =>
    ft
      .linear(...[x, weight, bias].map((tensor) => tensor?.to('cpu').to('float32')))
      .to(x.dtype)
      .toArray();
  function exactlyQuantised(n, k, isInt4, groupSize) {
    const groups = [n, Math.ceil(k / groupSize)];
    return {
      codes: isInt4
        ? ft.randint(-(2 ** 31), 2 ** 31 - 1, [n, k / 8]).to(device)
        : ints([n, k], 'float32').mul(1.75).to('float8_e4m3'),
      scales: ints(groups, 'float32').mul(0.25),
      zeros: isInt4 ? ft.randint(0, 16, groups).to('uint8').to(device) : undefined,
      groupSize,
    };
  }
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
      const weight = exactlyQuantised(n, k, isInt4, groupSize);
      const [x, bias] = [ints([m, k], dtype), one.hasBias ? ints([n], dtype) : undefined];
      assert.deepEqual(
        ft.quantizedLinear(x, weight, bias).toArray(),
        exact(x, ft.dequantize(weight), bias),
        JSON.stringify(one),
      );
    }
  });

  it('is exact for one token, whatever the strips and the blocks', () => {
    const cases = fc.record({
      ...sizes,
      n: fc.constantFrom(3, 41, 44, 2300),
      weights: fc.constantFrom('int4', 'float8_e4m3'),
      k: fc.constantFrom(128, 1152, 3072, 8192),
    });
    for (const one of fc.sample(cases, { seed: 3, numRuns: 16, unbiased: true })) {
      const { dtype, n, k } = { ...one, k: one.n > 44 ? 128 : one.k };
      const weight = exactlyQuantised(n, k, one.weights === 'int4', 128);
      const [x, bias] = [ints([1, k], dtype), one.hasBias ? ints([n], dtype) : undefined];
      assert.deepEqual(
        ft.quantizedLinear(x, weight, bias).toArray(),
        exact(x, ft.dequantize(weight), bias),
        JSON.stringify(one),
      );
    }
  });

  it("takes one token's residual sum and norm, and still gives both", () => {
    for (const [dtype, k, isInt4, size] of [
      ['bfloat16', 64, false, 1],
      ['float16', 4224, false, 1],
      ['bfloat16', 8192, true, 1e25],
      ['float16', 384, true, 1],
      ['bfloat16', 8320, false, 1],
    ]) {
      const random = (...shape) => ft.randn(shape, { device }).to(dtype);
      const [a, b, gain] = [random(1, k).mul(size), random(1, k), random(k)];
      const weights = [40, 17].map((n) =>
        isInt4 ? exactlyQuantised(n, k, true, 128) : random(n, k),
      );
      const product = isInt4 ? ft.quantizedLinear : ft.linear;
      const layer = (sum) => {
        const x = ft.rmsNorm(sum, undefined, { weight: gain, eps: 1e-5 });
        return [sum, x, ...weights.map((weight) => product(x, weight))];
      };
      for (const fn of [() => layer(a), () => layer(a.add(b)), () => layer(a.add_(b))]) {
        const compiled = ft.compile(fn);
        for (let call = 0; call < 3; call++) {
          const before = a.clone();
          const [sum, x, ...outs] = compiled().map((out) => out.clone());
          a.copy_(before);
          const expected = fn();
          assert.deepEqual(sum.toArray(), expected[0].toArray());
          ft.assertClose(x, expected[1], { rtol: 2 ** -7, atol: 0 });
          outs.forEach((out, i) =>
            assert.deepEqual(out.toArray(), product(x, weights[i]).toArray()),
          );
        }
        assert.match(ft.explain(fn)().kernelsPerGraph[0].join(), /rmsNorm(\+\w*[lL]inear){2}$/);
      }
    }
  });

  it("takes one token's SwiGLU", () => {
    for (const [dtype, n, k, format] of [
      ['bfloat16', 40, 96, undefined],
      ['float16', 1000, 1088, undefined],
      ['bfloat16', 56, 3072, 'int4'],
      ['bfloat16', 8, 8192, 'float8'],
      ['float16', 2304, 128, 'float8'],
    ]) {
      // Of a norm that gives 1 or -1, the products are exact.
      const a = ft.randint(0, 2, [1, k]).mul(2).sub(1).to(dtype).to(device);
      const [gain, bias] = [ft.full([k], 2 ** -5, { dtype, device }), ints([n], dtype)];
      const weights = [0, 1].map(() =>
        format ? exactlyQuantised(n, k, format === 'int4', 128) : ints([n, k], dtype),
      );
      const product = format ? ft.quantizedLinear : ft.linear;
      const mlp = () => {
        const x = ft.rmsNorm(a, undefined, { weight: gain, eps: 0 });
        const [gate, up] = [product(x, weights[0], bias), product(x, weights[1])];
        const activated = ft.silu(gate);
        return [gate, up, activated, activated.mul(up)];
      };
      const valuesOf = (fn) => fn().map((out) => out.toArray());
      const [compiled, expected] = [ft.compile(mlp), valuesOf(mlp)];
      for (let call = 0; call < 3; call++) assert.deepEqual(valuesOf(compiled), expected);
      assert.equal(ft.explain(mlp)().kernelsPerGraph[0].length, 1);
    }
  });

  it("takes one token's rotary embeddings and writes to a cache", () => {
    for (const [dtype, dims, heads, k, format] of [
      ['bfloat16', 32, 3, 96, undefined],
      ['float16', 128, 2, 1088, undefined],
      ['bfloat16', 256, 1, 8192, 'int4'],
      ['bfloat16', 64, 40, 128, 'float8'],
      ['float16', 48, 2, 128, undefined],
    ]) {
      const a = ft.randint(0, 2, [1, 1, k]).mul(2).sub(1).to(dtype).to(device);
      const [gain, bias] = [ft.full([k], 2 ** -5, { dtype, device }), ints([heads * dims], dtype)];
      const weights = [2 * heads * dims, heads * dims, heads * dims].map((n) =>
        format ? exactlyQuantised(n, k, format === 'int4', 128) : ints([n, k], dtype),
      );
      const [cos, sin] = [0, 1].map(() => ft.randn([1, 1, dims / 2], { device }));
      const slot = ft.zeros([], { dtype: 'int32', device });
      const product = format ? ft.quantizedLinear : ft.linear;
      const layer = (caches) => {
        const x = ft.rmsNorm(a, undefined, { weight: gain, eps: 0 });
        const plain = weights.map((weight, i) =>
          product(x, weight, i === 1 ? bias : undefined).view([1, 1, -1, dims]),
        );
        const [q, keys] = plain.slice(0, 2).map((each) => ft.rotary(each, cos, sin));
        [keys, plain[2]].forEach((row, i) => caches[i].scatter_(1, slot.expand(row.shape), row));
        return [...plain, q, keys, ...caches];
      };
      const [compiled, eager] = [ft.compile(layer), layer].map((fn) => {
        const caches = [0, 1].map(() => ft.zeros([1, 5, heads, dims], { dtype, device }));
        return () => fn(caches).map((out) => out.dataSync());
      });
      for (const place of [4, 0, 2]) {
        slot.fill_(place);
        const [, , , , keys, cache] = eager();
        assert.deepEqual(cache.slice(place * keys.length, (place + 1) * keys.length), keys);
        assert.deepEqual(compiled(), eager());
      }
      const caches = [0, 1].map(() => ft.zeros([1, 5, heads, dims], { dtype, device }));
      assert.equal(ft.explain(layer)(caches).kernelsPerGraph[0].length, 1);
      slot.fill_(5);
      for (const fn of [compiled, eager])
        assertFails(fn, 'INDEX_OUT_OF_RANGE', /index 5 .* than 5/);
    }
  });

  it("leaves a norm and a gate apart under setDeterministic, for eager mode's bits", () => {
    const random = (...shape) => ft.randn(shape, { device }).to('bfloat16');
    const [gain, ...weights] = [random(4096), random(512, 4096), random(512, 4096)];
    const mlp = (a) => {
      const x = ft.rmsNorm(a, undefined, { weight: gain });
      const [gate, up] = weights.map((weight) => ft.linear(x, weight));
      const activated = ft.silu(gate);
      return [x, gate, up, activated, activated.mul(up)];
    };
    ft.setDeterministic(true);
    try {
      for (const compiled of new Array(6).fill(ft.compile(mlp))) {
        const a = random(1, 4096);
        assert.deepEqual(...[compiled, mlp].map((fn) => fn(a).map((out) => out.dataSync())));
      }
    } finally {
      ft.setDeterministic(false);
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
