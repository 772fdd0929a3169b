import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import {
  assertClose,
  assertSame,
  FLOATS,
  relativeError,
  sum,
  valuesOf,
} from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

const FORMATS = ['int4', 'float8_e4m3'];

/** The weight's rows, in float64. */
function rowsOf({ codes, scales, zeros, groupSize }) {
  const [words, factors, offsets] = [zeros ? codes : codes.to('float32'), scales, zeros].map(
    (part) => part?.toArray(),
  );
  return words.map((row, n) =>
    Array.from({ length: row.length * (zeros ? 8 : 1) }, (_, k) => {
      const group = Math.floor(k / groupSize);
      const code = zeros ? ((row[k >> 3] >> (4 * (k % 8))) & 15) - offsets[n][group] : row[k];
      return code * factors[n][group];
    }),
  );
}

// [tokens, outputs, inputs, groupSize]. Kernels take 32 columns at once if they can, and a GPU's
// lanes take 1,024 or 2,048 together, for 1 token, for 4, or beyond 12 through a copy.
const CASES = [
  [1, 5, 64, 32],
  [1, 9, 2144, 128],
  [3, 37, 96, 64],
  [6, 4, 32, 32],
  [2, 3, 40, 16],
  [13, 6, 64, 32],
  [67, 3, 24, 8],
  [0, 3, 32, 32],
  [2, 0, 32, 32],
];

onEachDevice('quantised weights', (device) => {
  for (const weights of FORMATS) {
    for (const dtype of FLOATS) {
      it(`multiply as float64 does, from ${weights} to ${dtype}`, () => {
        const sample = sampler(device);
        CASES.forEach(([tokens, outputs, inputs, groupSize], i) => {
          const weight = ft.quantizeWeight(sample([outputs, inputs]), { weights, groupSize });
          const rows = rowsOf(weight);
          assertClose(ft.dequantize(weight, dtype), rows.flat(), { ulps: 1 });
          for (const layout of ['dense', 'misaligned']) {
            const x = sample([tokens, inputs], { dtype, layout });
            const bias = i % 2 ? sample([outputs], { dtype }) : undefined;
            const isCopied = device !== 'cpu' && tokens > 12;
            const read = isCopied ? ft.dequantize(weight, dtype).toArray() : rows;
            const shifts = bias?.toArray() ?? [];
            const terms = x
              .toArray()
              .flatMap((token) =>
                read.map((row, n) => [shifts[n] ?? 0, ...row.map((w, k) => w * token[k])]),
              );
            const scale = terms.map((all) => sum(all.map(Math.abs)));
            assertClose(ft.quantizedLinear(x, weight, bias), terms.map(sum), {
              scale,
              label: `case ${i}`,
            });
          }
        });
      });
    }

    it(`are within half a step of the weight in ${weights}, and keep a group of zeros`, () => {
      const weight = sampler(device)([4, 72], { low: -1, high: 1 });
      weight.narrow(1, 0, 32).fill_(0);
      const restored = ft.dequantize(ft.quantizeWeight(weight, { weights, groupSize: 32 }));
      const bound = weights === 'int4' ? 1 / 15 : weight.abs().div(16).add(1e-5);
      assert.ok(restored.sub(weight).abs().le(bound).all().item());
      assert.equal(restored.narrow(1, 0, 32).abs().max().item(), 0);
    });

    it(`pass gradients to x and the bias in ${weights}, compiled and under autocast`, () => {
      const sample = sampler(device);
      const weight = ft.quantizeWeight(sample([6, 64]), { weights });
      const leaves = [sample([2, 3, 64]), sample([6])].map((leaf) =>
        Object.assign(leaf, { requiresGrad: true }),
      );
      const passes = (layer) => (x, bias) => ft.grad(layer(x, bias).square().sum(), [x, bias]);
      const quantized = passes((x, bias) => ft.quantizedLinear(x, weight, bias));
      const expected = passes((x, bias) => ft.linear(x, ft.dequantize(weight), bias))(...leaves);
      for (const [found, bound] of [
        [quantized(...leaves), 1e-6],
        [ft.compile(quantized, { fullgraph: true })(...leaves), 1e-6],
        [ft.autocast('bfloat16', () => quantized(...leaves)), 2 ** -6],
      ])
        found.forEach((grad, i) => assert.ok(relativeError(grad, expected[i]) < bound));
    });
  }

  it('read every float8 code, NaN included', () => {
    const magnitudes = Array.from({ length: 127 }, (_, i) =>
      i < 8 ? i / 512 : (8 + (i % 8)) * 2 ** ((i >> 3) - 10),
    );
    const values = [...magnitudes, NaN].flatMap((value) => [value, -value]);
    const rows = values.map((value, n) =>
      Array.from({ length: 32 }, (_, k) => (k === n % 32 ? value : 0)),
    );
    const codes = ft.tensor(rows, { device }).to('float8_e4m3');
    const weight = { codes, scales: ft.ones([256, 1], { device }), groupSize: 32 };
    assert.deepEqual(
      valuesOf(ft.quantizedLinear(ft.ones([32], { device }), weight)),
      values.map((value) => value + 0),
    );
  });

  it('refuse parts that do not fit each other', () => {
    const weight = ft.quantizeWeight(ft.ones([2, 16], { device }), { weights: 'int4' });
    const call =
      (changes, width = 16) =>
      () =>
        ft.quantizedLinear(ft.ones([width], { device }), { ...weight, ...changes });
    assertFails(call({}, 8), 'SHAPE_MISMATCH', /x must be \[\.\.\., 16\]/);
    assertFails(call({ groupSize: 8 }), 'SHAPE_MISMATCH', /scales .*\[2, 2\]/);
    assertFails(call({ groupSize: 12 }), 'INVALID_ARGUMENT', /groupSize/);
    assertFails(call({ zeros: undefined }), 'DTYPE_MISMATCH', /codes/);
    assertFails(call({ scales: undefined }), 'INVALID_ARGUMENT', /weight/);
    const round = (shape, options) => () => ft.quantizeWeight(ft.ones(shape, { device }), options);
    assertFails(round([2, 12], { weights: 'int4' }), 'SHAPE_MISMATCH', /multiple of 8/);
    assertFails(round([2, 8], { weights: 'int3' }), 'INVALID_ARGUMENT', /weights.*int3/);
  });
});

describe('a quantised product on the CPU', () => {
  it("gives a token the same bits whatever the batch's size", () => {
    const sample = sampler('cpu');
    for (const weights of FORMATS) {
      const [x, weight] = [sample([70, 256]), ft.quantizeWeight(sample([35, 256]), { weights })];
      const alone = ft.stack(x.unbind(0).map((token) => ft.quantizedLinear(token, weight)));
      assertSame(ft.quantizedLinear(x, weight), alone);
    }
  });
});
