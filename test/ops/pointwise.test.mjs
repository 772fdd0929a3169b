import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertClose, DTYPES, FLOATS, stored, valuesOf } from '../support/numbers.mjs';
import { broadcastValues, LAYOUTS, sampler } from '../support/tensors.mjs';

function erf(x) {
  if (Math.abs(x) > 6) return Math.sign(x);
  let total = 0;
  for (let n = 1, term = x; Math.abs(term) > 1e-18; term *= (2 * x * x) / (n += 2)) total += term;
  return (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * (Number.isNaN(x) ? x : total);
}

const sigmoid = (x) => 1 / (1 + Math.exp(-x));
const remainder = (x, y) => (x % y !== 0 && x % y < 0 !== y < 0 ? (x % y) + y : x % y);
const floorDiv = (x, y) =>
  y === 0 ? x / y : Math.round((x - (x % y)) / y) - (x % y !== 0 && x % y < 0 !== y < 0);
// C's pow, which unlike JavaScript's gives 1 for 1^NaN and (±1)^±∞.
const pow = (x, y) => (x === 1 || (x === -1 && Math.abs(y) === Infinity) ? 1 : x ** y);

const UNARY = {
  neg: { reference: (x) => -x, integer: true },
  abs: { reference: Math.abs, integer: true },
  sign: { reference: (x) => (x > 0) - (x < 0), integer: true },
  relu: { reference: (x) => Math.max(x, 0), integer: true, call: ft.relu },
  exp: { reference: Math.exp },
  log: { reference: Math.log },
  sqrt: { reference: Math.sqrt },
  rsqrt: { reference: (x) => 1 / Math.sqrt(x) },
  tanh: { reference: Math.tanh },
  sigmoid: { reference: sigmoid },
  sin: { reference: Math.sin },
  cos: { reference: Math.cos },
  silu: { reference: (x) => x * sigmoid(x), call: ft.silu },
  gelu: { reference: (x) => (x * (1 + erf(x / Math.SQRT2))) / 2, call: ft.gelu, scale: 1 },
  geluTanh: {
    reference: (x) => (x * (1 + Math.tanh(Math.sqrt(2 / Math.PI) * (x + 0.044715 * x ** 3)))) / 2,
    call: (x) => ft.gelu(x, { approximate: 'tanh' }),
    scale: 1,
  },
};

const BINARY = {
  add: (x, y) => x + y,
  sub: (x, y) => x - y,
  mul: (x, y) => x * y,
  div: (x, y) => x / y,
  pow,
  floorDiv,
  remainder,
  minimum: Math.min,
  maximum: Math.max,
  eq: (x, y) => x === y,
  ne: (x, y) => x !== y,
  lt: (x, y) => x < y,
  le: (x, y) => x <= y,
  gt: (x, y) => x > y,
  ge: (x, y) => x >= y,
  and: (x, y) => x !== 0 && y !== 0,
  or: (x, y) => x !== 0 || y !== 0,
};

// Rows that are, and are not, a multiple of the eight elements that a GPU thread moves at once.
const SHAPES = [[], [0, 3], [5, 7], [3, 2, 16]];
const SPECIALS = [NaN, Infinity, -Infinity, 0, -0, 1, -1, 2, -0.5];

onEachDevice('pointwise ops', (device) => {
  for (const [name, entry] of Object.entries(UNARY)) {
    const { reference, call = (x) => x[name](), integer, scale } = entry;
    it(`${name} matches float64 in each dtype and layout`, () => {
      const sample = sampler(device);
      for (const dtype of [...FLOATS, 'int32'])
        for (const shape of SHAPES)
          for (const layout of LAYOUTS) {
            const x = sample(shape, { dtype, layout, low: -5, high: 5 });
            const out = call(x);
            assert.deepEqual(out.shape, shape);
            assert.equal(out.dtype, dtype === 'int32' && !integer ? 'float32' : dtype);
            assertClose(out, valuesOf(x).map(reference), { scale, label: layout });
          }
    });

    it(`${name} handles NaN, infinities and large values`, () => {
      for (const dtype of FLOATS) {
        const x = ft.tensor([...SPECIALS, 12, -12, 200, -200], { dtype, device });
        assertClose(call(x), valuesOf(x).map(reference), { scale });
      }
    });
  }

  for (const [name, reference] of Object.entries(BINARY)) {
    const check = (x, y, label) => {
      const out = x[name](y);
      const right = typeof y === 'number' ? undefined : broadcastValues(y, out.shape);
      const expected = broadcastValues(x, out.shape).map((a, i) => reference(a, right?.[i] ?? y));
      assertClose(out, expected, { label });
      return out;
    };

    it(`${name} matches float64 in each dtype and layout`, () => {
      const sample = sampler(device);
      for (const dtype of [...FLOATS, 'int32'])
        for (const shape of SHAPES)
          LAYOUTS.forEach((layout, i) => {
            const flags = dtype === 'int32' && ['and', 'or'].includes(name) && { low: 0, high: 2 };
            const range = flags || (dtype === 'int32' ? { low: 1, high: 6 } : {});
            const x = sample(shape, { dtype, layout, ...flags });
            check(x, sample(shape, { dtype, layout: LAYOUTS.at(-i), ...range }), layout);
            check(x, flags ? 1 : dtype === 'int32' ? 3 : -1.5, `${layout}, with a number`);
          });
    });

    it(`${name} broadcasts`, () => {
      const sample = sampler(device);
      for (const [left, right, shape] of [
        [[4, 16], [16], [4, 16]],
        [
          [4, 16],
          [4, 1],
          [4, 16],
        ],
        [
          [3, 1, 5],
          [2, 1],
          [3, 2, 5],
        ],
        [[], [8], [8]],
        [[2, 1], [0], [2, 0]],
        [
          [2, 1, 2, 1, 2, 1, 2, 1],
          [2, 1, 2, 1, 2, 1, 2],
          [2, 2, 2, 2, 2, 2, 2, 2],
        ],
      ])
        assert.deepEqual(check(sample(left), sample(right)).shape, shape);
    });

    it(`${name} handles every pair of NaN, infinities and zeros`, () => {
      for (const dtype of FLOATS) {
        const specials = ft.tensor(SPECIALS, { dtype, device });
        check(specials.unsqueeze(1), specials);
      }
    });
  }

  it('covers every element of tensors that span many blocks and threads', () => {
    const sample = sampler(device);
    for (const shape of [[70_001], [264, 264]])
      for (const layout of ['dense', 'transposed']) {
        const [x, y] = [sample(shape, { layout }), sample(shape, { dtype: 'bfloat16' })];
        const right = y.dataSync();
        assertClose(
          x.mul(y),
          valuesOf(x).map((value, i) => value * right[i]),
          { ulps: 0 },
        );
      }
  });

  it('keeps int32 exact past 2^24, and rounds its quotients down', () => {
    const ints = (values) => ft.tensor(values, { dtype: 'int32', device });
    const [least, most] = [-(2 ** 31), 2 ** 31 - 1];
    assert.deepEqual(
      ints([2 ** 24, most - 1])
        .add(1)
        .toArray(),
      [2 ** 24 + 1, most],
    );
    assert.deepEqual(
      ints([most, most - 1])
        .eq(most)
        .toArray(),
      [true, false],
    );
    assert.deepEqual(
      ints([most - 1])
        .clamp(0)
        .toArray(),
      [most - 1],
    );
    const [x, y] = [ints([7, -7, 7, -7, 5, least]), ints([2, 2, -2, -2, -1, 1])];
    assert.deepEqual(x.floorDiv(y).toArray(), [3, -4, -4, 3, -5, least]);
    assert.deepEqual(x.remainder(y).toArray(), [1, 1, -1, -1, 0, 0]);
  });

  it('compares a number as the tensor would hold it', () => {
    for (const dtype of FLOATS) {
      const x = ft.tensor([0.1], { dtype, device });
      assert.deepEqual(
        [x.eq(0.1), x.lt(0.1), x.gt(0.1)].map((t) => t.item()),
        [1, 0, 0],
      );
    }
  });

  it('selects with where and not, in each dtype', () => {
    const sample = sampler(device);
    for (const dtype of DTYPES)
      for (const shape of SHAPES)
        for (const layout of LAYOUTS) {
          const condition = sample(shape, { dtype: 'bool', layout });
          const [x, y] = [sample(shape, { dtype, layout }), sample(shape.slice(-1), { dtype })];
          const [a, b] = [valuesOf(x), broadcastValues(y, shape)];
          const flags = valuesOf(condition);
          assertClose(
            ft.where(condition, x, y),
            flags.map((flag, i) => (flag ? a[i] : b[i])),
          );
          assertClose(
            ft.where(condition.not(), 7, x),
            flags.map((flag, i) => (flag ? a[i] : 7)),
          );
        }
  });

  it('lets no NaN through the unchosen side of where', () => {
    const x = ft.tensor([NaN, 1, Infinity], { device });
    assert.deepEqual(ft.where(x.eq(1), x, 0).toArray(), [0, 1, 0]);
  });

  it('clamps by numbers, by tensors and on one side', () => {
    const sample = sampler(device);
    for (const dtype of [...FLOATS, 'int32'])
      for (const shape of SHAPES) {
        const [x, low] = [sample(shape, { dtype }), sample(shape, { dtype, layout: 'gapped' })];
        const [values, lows] = [valuesOf(x), valuesOf(low)];
        assertClose(
          x.clamp(-1, 1),
          values.map((v) => Math.min(Math.max(v, -1), 1)),
        );
        assertClose(
          x.clamp(null, 0),
          values.map((v) => Math.min(v, 0)),
        );
        assertClose(
          x.clamp(low, 1),
          values.map((v, i) => Math.min(Math.max(v, lows[i]), 1)),
        );
      }
    assert.deepEqual(ft.tensor([NaN, -Infinity], { device }).clamp(0, 1).toArray(), [NaN, 0]);
  });

  it('casts between every pair of dtypes', () => {
    const sample = sampler(device);
    for (const from of DTYPES)
      for (const to of DTYPES)
        for (const layout of LAYOUTS) {
          const x = sample([3, 16], { dtype: from, layout, low: -3000, high: 3000 });
          assertClose(
            x.to(to),
            valuesOf(x).map((v) => stored(to, v)),
            { ulps: 0, label: from },
          );
        }
  });

  it('rounds to 16 bits with ties to even, subnormals and overflow', () => {
    const values = [1 + 2 ** -11, 1 + 3 * 2 ** -11, 1 + 2 ** -8, 1 + 3 * 2 ** -8, 65519, 65520];
    values.push(2 ** -24, 2 ** -25, 3 * 2 ** -25, 3.4e38, -3.4e38, NaN);
    const x = ft.tensor(values, { device });
    for (const dtype of FLOATS)
      assert.deepEqual(
        valuesOf(x.to(dtype)),
        valuesOf(x).map((v) => stored(dtype, v)),
      );
  });

  for (const name of ['add', 'sub', 'mul', 'div', 'copy']) {
    it(`${name}_ changes its target in each dtype and layout`, () => {
      const sample = sampler(device);
      const reference = BINARY[name] ?? ((_, y) => y);
      for (const dtype of FLOATS)
        for (const shape of SHAPES)
          for (const layout of LAYOUTS.filter((kind) => kind !== 'expanded')) {
            const [x, y] = [sample(shape, { dtype, layout }), sample(shape.slice(1))];
            const right = broadcastValues(y, shape);
            const expected = valuesOf(x).map((value, i) => reference(value, right[i]));
            assert.equal(x[`${name}_`](y), x);
            assertClose(x, expected, { label: layout });
          }
    });
  }

  it('reads an operand that overlaps the target as it was', () => {
    const x = ft.arange(4096, { device });
    x.narrow(0, 1, 4095).copy_(x.narrow(0, 0, 4095));
    assertClose(
      x,
      Array.from({ length: 4096 }, (_, i) => Math.max(i - 1, 0)),
    );
    const square = ft.tensor(
      [
        [1, 2],
        [3, 4],
      ],
      { device },
    );
    assert.deepEqual(square.add_(square.transpose(0, 1)).mul_(square).toArray(), [
      [4, 25],
      [25, 64],
    ]);
  });

  it('fills only the elements of the view', () => {
    for (const dtype of DTYPES) {
      const x = ft.ones([2, 3], { dtype, device });
      x.narrow(1, 1, 2).zero_().select(0, 1).select(0, 1).fill_(true);
      assert.deepEqual(valuesOf(x), [1, 0, 0, 1, 0, 1]);
    }
  });
});
