import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { valuesOf } from '../support/numbers.mjs';

const [LEAST, MOST] = [-(2 ** 31), 2 ** 31 - 1];
const EDGES = [LEAST, -46341, -2, -1, 0, 1, 2, 31, 46341, MOST];
const [OVERFLOW, BY_ZERO, NOT_FLAG, NO_DRAW] = [/overflow/, /divisor/, /0 and 1/, /no class/];

const rest = (x, y) => ((x % y) + y) % y;
const dividing = (divide) => (x, y) => (y === 0n ? BY_ZERO : divide(x, y));
const logical = (join) => (x, y) => ((x | y) >> 1n ? NOT_FLAG : join(x, y));
const power = (x, y) => x ** (y > 64n ? 64n + (y % 2n) : y);

/** Each gives the true result for BigInts, or the fault. */
const EXACT = {
  add: (x, y) => x + y,
  sub: (x, y) => x - y,
  mul: (x, y) => x * y,
  pow: (x, y) => (y >= 0n ? power(x, y) : x * x === 1n ? power(x, -y) : 0n),
  floorDiv: dividing((x, y) => (x - rest(x, y)) / y),
  truncDiv: dividing((x, y) => x / y),
  remainder: dividing(rest),
  and: logical((x, y) => x & y),
  or: logical((x, y) => x | y),
};

onEachDevice('faults in numbers', (device) => {
  const ints = (values) => ft.tensor(values, { dtype: 'int32', device });
  const assertFaults = (compute, pattern) =>
    assertFails(() => compute().dataSync(), 'INVALID_ARGUMENT', pattern);

  for (const [name, reference] of Object.entries(EXACT)) {
    it(`${name} of int32 gives the true result or a fault, at every pair of edges`, () => {
      for (const x of EDGES)
        for (const y of EDGES) {
          const exact = reference(BigInt(x), BigInt(y));
          const compute = () => ft.ops[name](ints([x]), ints([y]));
          if (exact instanceof RegExp) assertFaults(compute, exact);
          else if (exact < LEAST || exact > MOST) assertFaults(compute, OVERFLOW);
          else assert.equal(compute().item(), Number(exact), `${x}, ${y}`);
        }
    });
  }

  it('finds one bad element among many, for unary and in-place ops too', () => {
    const among = (value) => ints(Array.from({ length: 9001 }, (_, i) => (i === 8999 ? value : 1)));
    assertFaults(() => among(LEAST).neg(), OVERFLOW);
    assertFaults(() => among(LEAST).abs(), OVERFLOW);
    assertFaults(() => among(MOST).add_(1), OVERFLOW);
    assertFaults(() => among(1).div(among(0), { roundingMode: 'floor' }), BY_ZERO);
    assertFaults(() => among(2).not(), NOT_FLAG);
    assert.equal(among(0).not().sum().item(), 1);
  });

  it('converts a float to an integer by dropping its fraction, or faults if that does not fit', () => {
    const RANGES = { int32: [LEAST, MOST], uint8: [0, 255], int8: [-128, 127] };
    const EDGE_FLOATS = [NaN, Infinity, -Infinity, 2 ** 31, 2 ** 31 - 128, LEAST, LEAST - 256];
    const values = [...EDGE_FLOATS, -129, -128.5, -1, -0.75, 127.5, 128, 255.5, 256];
    for (const [dtype, [least, most]] of Object.entries(RANGES)) {
      const conversions = [
        (x) => x.to(dtype),
        (x) => ft.zeros(x.shape, { dtype, device }).copy_(x.to('cpu')),
        ft.compile((x) => x.mul(1).to(dtype)),
      ];
      for (const from of ['float32', 'float16', 'bfloat16'])
        for (const value of values) {
          const x = ft.tensor([1.5, value], { dtype: from, device });
          const whole = Math.trunc(x.dataSync()[1]) + 0;
          for (const convert of conversions) {
            if (whole >= least && whole <= most) assert.deepEqual(convert(x).toArray(), [1, whole]);
            else assertFaults(() => convert(x), /integer dtype must be within its range/);
          }
        }
    }
    const float8 = ft.tensor([300], { dtype: 'float8_e4m3', device });
    assert.equal(float8.to('int32').item(), 288);
    assertFaults(() => float8.to('uint8'), /within its range/);
  });

  it('saturates such a float in a mod, where a masked-out score may be anything', () => {
    const v = ft.arange(4, { device, dtype: 'float32' }).view([1, 4, 1, 1]);
    const scoreMod = (score, b, h, q, k) => score.add(k.log().to('int32').clamp(-200, 0));
    assert.deepEqual(ft.attention(v.mul(0), v, v, { scoreMod }).flatten().toArray(), [2, 2, 2, 2]);
  });

  it('refuses an int32 sum or running sum that overflows, and no other', () => {
    for (const length of [3, 70, 40_000])
      for (const width of [1, 17]) {
        const filled = (value) => ft.full([length, width], value, { dtype: 'int32', device });
        const share = Math.floor(MOST / length);
        for (const name of ['sum', 'cumsum']) {
          assert.equal(valuesOf(filled(share)[name](0)).at(-1), share * length);
          assertFaults(() => filled(share + 1)[name](0), OVERFLOW);
          assertFaults(() => filled(-share - 2)[name](0), OVERFLOW);
        }
      }
    assert.equal(ints([MOST, MOST, LEAST, LEAST]).sum().item(), -2);
    assertFaults(() => ints([MOST, MOST, LEAST, LEAST]).cumsum(0), OVERFLOW);
    assert.deepEqual(valuesOf(ints([LEAST, 0, MOST, MOST]).cumsum(0)), [
      LEAST,
      LEAST,
      -1,
      MOST - 1,
    ]);
  });

  it("reports them from a compiled function's replays, and goes on working", () => {
    const run = ft.compile((x, y) => x.mul(2).floorDiv(y).add(1), { fullgraph: true });
    // Five elements leave most of a fused kernel's lanes holding zeros.
    const call = (x, y) => run(ints([3, 3, 3, 3, x]), ints([2, 2, 2, 2, y]));
    for (let round = 0; round < 3; round++) {
      assert.deepEqual(call(9, 3).toArray(), [4, 4, 4, 4, 7]);
      assertFaults(() => call(9, 0), BY_ZERO);
      assertFaults(() => call(MOST, 3), OVERFLOW);
    }
  });

  it('reports them from a mod, where the score is visible', () => {
    const x = ft.ones([1, 70, 1, 16], { device });
    const attend = (options) => ft.attention(x, x, x, options);
    const scoreMod = (score, b, h, q, k) => score.add(k.floorDiv(q.sub(k).add(1)));
    assert.ok(valuesOf(attend({ scoreMod, causal: true })).every((v) => Math.abs(v - 1) < 1e-2));
    assertFaults(() => attend({ scoreMod }), BY_ZERO);
    assertFaults(() => attend({ maskMod: (b, h, q, k) => q.mul(2 ** 25).ge(k) }), OVERFLOW);
  });

  it('draws nothing from bad weights', () => {
    const rows = (bad) => ft.tensor([[1, 2, 3], bad], { device });
    for (const bad of [
      [0, 0, 0],
      [-1, -2, -3],
      [0, -1, 0],
      [5, -1e-9, 5],
      [1, NaN, 1],
      [1, 1, Infinity],
    ])
      for (const replacement of [false, true])
        assertFaults(() => rows(bad).multinomial(1, { replacement }), NO_DRAW);
    assertFaults(() => rows([0, 4, 0]).multinomial(2), NO_DRAW);
    assert.deepEqual(rows([0, 4, 0]).multinomial(2, { replacement: true }).toArray()[1], [1, 1]);
  });

  it('draws in proportion from the largest and the smallest weights', () => {
    ft.manualSeed(3);
    for (const unit of [1e38, 2e-38]) {
      const draws = ft
        .tensor([unit, 3 * unit], { device })
        .multinomial(4000, { replacement: true });
      assert.ok(Math.abs(draws.sum().item() - 3000) < 4 * Math.sqrt(750));
    }
  });

  it('draws nothing from bad logits, eager or compiled', () => {
    const rows = (bad) => ft.tensor([[1, 2, -Infinity], bad], { device });
    for (const options of [{}, { topK: 2 }, { temperature: 0 }])
      for (const wrap of [(fn) => fn, (fn) => ft.compile(fn, { fullgraph: true })]) {
        const draw = wrap((logits) => ft.sampleLogits(logits, options));
        assertFaults(() => draw(rows([1, NaN, 2])), NO_DRAW);
        assertFaults(() => draw(rows([-Infinity, -Infinity, -Infinity])), NO_DRAW);
        assert.equal(draw(rows([-Infinity, -Infinity, 0])).toArray()[1], 2);
      }
    assertFaults(() => ft.sampleLogits(rows([1, Infinity, 2])), NO_DRAW);
  });
});

describe('whole numbers that are drawn', () => {
  it('are refused in a dtype that would round them', () => {
    const most = { bool: 1, bfloat16: 256, float16: 2048 };
    for (const [dtype, n] of Object.entries(most)) {
      assert.equal(new Set(ft.randperm(n + 1, { dtype }).dataSync()).size, n + 1);
      assertFails(() => ft.randperm(n + 2, { dtype }), 'DTYPE_MISMATCH', /n - 1 must be from/);
      assertFails(() => ft.randint(0, n + 2, [1], { dtype }), 'DTYPE_MISMATCH', /high - 1/);
      assertFails(() => ft.randint(-n - 1, 0, [1], { dtype }), 'DTYPE_MISMATCH', /low must/);
    }
  });
});
