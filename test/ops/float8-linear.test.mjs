import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice, onGpu } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { FLOAT8, roundedToFloat8 } from '../support/float8.mjs';
import { assertSame, relativeError, valuesOf } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

const inFloat8 = (fn) => ft.autocast(FLOAT8, fn);

/** A matrix in float32, with each block of `height` × 128 rounded under one power of two. */
function rounded(matrix, height) {
  const [values, [, columns]] = [valuesOf(matrix), matrix.shape];
  const blockOf = (i) => Math.floor(i / columns / height) * columns + ((i % columns) >> 7);
  const peaks = [];
  values.forEach(
    (value, i) => (peaks[blockOf(i)] = Math.max(peaks[blockOf(i)] ?? 0, Math.abs(value))),
  );
  const result = values.map((value, i) => {
    const scale = 2 ** Math.max(Math.ceil(Math.log2(peaks[blockOf(i)] / 448)), -126);
    return scale * roundedToFloat8(value / scale);
  });
  return ft.tensor(result, { shape: matrix.shape });
}

const turned = (matrix) => matrix.transpose(0, 1);
const product = (a, b) => ft.linear(rounded(a, 1), rounded(b, 128));

function assertNear(actual, expected, bound, label) {
  assert.deepEqual(actual.shape, expected.shape, label);
  const error = relativeError(actual.to('cpu'), expected.to('cpu'));
  assert.ok(error <= bound, `${label} is off by ${error} of its norm`);
}

/** Its rows and its columns differ in size, so that a scale in the wrong place shows. */
function uneven(sample, shape, dtype) {
  const sizes = (own) => sample(own, { low: -3, high: 3 }).exp();
  const [byRow, byColumn] = [sizes([shape[0], 1]), sizes([1, shape[1]])];
  return sample(shape).mul(byRow).mul(byColumn).to(dtype);
}

onEachDevice('rounding to float8 in blocks', (device) => {
  const meaning = (codes, scales, form) => {
    const byLine = form === 'lines' ? turned(scales) : scales.repeatInterleave(128, 0);
    const spread = byLine.repeatInterleave(128, 1).narrow(1, 0, codes.shape[1]);
    return codes.to('float32').mul(spread.narrow(0, 0, codes.shape[0]));
  };
  const padded = (x) => ft.pad(x, [0, -x.shape[1] & 15, 0, -x.shape[0] & 15]);

  for (const [shape, dtype] of [
    [[128, 256], 'bfloat16'],
    [[130, 264], 'float32'],
    [[17, 131], 'float16'],
    [[1, 1], 'bfloat16'],
  ]) {
    it(`gives the nearest codes for ${dtype} [${shape}], along its rows and its columns`, () => {
      const x = uneven(sampler(device), shape, dtype);
      const withoutSign = (zeros) => valuesOf(zeros.add(0));
      for (const forms of [
        ['lines', 'squares'],
        ['squares', 'lines'],
      ]) {
        const parts = ft.ops.float8Blocks(x, ...forms).map((part) => part.to('cpu'));
        [x, turned(x)].forEach((matrix, i) => {
          const expected = padded(rounded(matrix, forms[i] === 'lines' ? 1 : 128));
          const actual = meaning(parts[2 * i], parts[2 * i + 1], forms[i]);
          assert.deepEqual(withoutSign(actual), withoutSign(expected));
        });
      }
    });
  }

  it('takes the least scale that clips nothing, over the whole range of float32', () => {
    const peaks = [448, 448.00003, 224, 3.4e38, 1e-37, 1e-45, 0, -Infinity, NaN];
    const [, scales] = ft.ops.float8Blocks(ft.tensor(peaks, { shape: [9, 1], device }), 'lines');
    const least = 2 ** -126;
    const expected = [1, 2, 0.5, 2 ** 120, least, least, least, NaN, NaN];
    assert.deepEqual(valuesOf(scales).slice(0, 9), expected);
  });
});

onEachDevice("autocast('float8_e4m3')", (device) => {
  function layerOf([rows, ins, outs], dtype = 'float32') {
    const sample = sampler(device);
    const x = uneven(sample, [rows, ins], 'bfloat16');
    const [weight, bias] = [uneven(sample, [outs, ins], dtype), sample([outs], { dtype })];
    for (const leaf of [x, weight, bias]) leaf.requiresGrad = true;
    return { x, weight, bias, grad: uneven(sample, [rows, outs], 'bfloat16') };
  }
  const passes = (forward, leaves, grad) => {
    const out = inFloat8(forward);
    return [out, ...ft.grad(out, leaves, { gradOutputs: grad })];
  };

  for (const [sizes, dtype] of [
    [[256, 384, 512], 'float32'],
    [[272, 400, 304], 'bfloat16'],
    [[259, 301, 263], 'float32'],
  ]) {
    it(`multiplies the rounded operands in all three products of [${sizes}], from ${dtype}`, () => {
      const { x, weight, bias, grad } = layerOf(sizes, dtype);
      const results = passes(() => ft.linear(x, weight, bias), [x, weight, bias], grad);
      assert.deepEqual(
        results.map((result) => result.dtype),
        ['bfloat16', 'bfloat16', dtype, dtype],
      );
      const expected = [
        product(x, weight).add(bias.detach().to('bfloat16').to('cpu')),
        product(grad, turned(weight)),
        product(turned(grad), turned(x)),
        grad.to('float32').sum(0),
      ];
      // One rounding to bfloat16, where unrounded operands would be off by 3%.
      results.forEach((result, i) => assertNear(result, expected[i], 2 ** -8, `result ${i}`));
    });
  }

  it('gives the same through matmul, whatever the layouts and leading dims', () => {
    const { x, weight, grad } = layerOf([256, 272, 288]);
    const expected = passes(() => ft.linear(x, weight), [x, weight], grad);
    const matrix = turned(weight).contiguous().detach();
    matrix.requiresGrad = true;
    const stack = x.view([2, 128, 272]);
    const [out, dx, dMatrix] = passes(
      () => stack.matmul(matrix),
      [x, matrix],
      grad.view([2, 128, -1]),
    );
    assert.ok(dMatrix.isContiguous());
    [out.flatten(0, 1), dx, turned(dMatrix)].forEach((result, i) =>
      assertNear(result, expected[i], 2 ** -9, `result ${i}`),
    );
  });

  it("is 'bfloat16' for small products, for stacks of matrices, and inside that autocast", () => {
    const sample = sampler(device);
    const [large, short, stack] = [
      [256, 256],
      [255, 256],
      [2, 256, 256],
    ].map((shape) => sample(shape));
    const plainly = (fn) => ft.autocast('bfloat16', fn);
    for (const fn of [
      () => ft.linear(short, large),
      () => ft.linear(large, short),
      () => turned(short).matmul(short),
      () => stack.matmul(stack),
      () => plainly(() => large.matmul(large)),
    ])
      assertSame(inFloat8(fn), plainly(fn));
    assertSame(
      inFloat8(() => ft.autocast('float32', () => large.matmul(large))),
      large.matmul(large),
    );
  });

  it('carries an infinity into its own row of the result, and no other', () => {
    const sample = sampler(device);
    const x = sample([256, 256]);
    x.at(3, 200).fill_(Infinity);
    const counts = inFloat8(() => ft.linear(x, sample([256, 256])))
      .isnan()
      .sum(1);
    assert.deepEqual(
      valuesOf(counts),
      Array.from({ length: 256 }, (_, row) => (row === 3 ? 256 : 0)),
    );
  });

  it('keeps a byte of each input and of a float32 weight, and none of the input for a frozen one', () => {
    const { x, weight } = layerOf([512, 256, 256]);
    const keptFor = (own) =>
      ft.scope(() => {
        const before = ft.memoryStats(device).allocatedBytes;
        const out = ft.scope(() => inFloat8(() => ft.linear(x.neg(), own)));
        return ft.memoryStats(device).allocatedBytes - before - 2 * out.numel();
      });
    assert.equal((keptFor(weight) / (x.numel() + weight.numel())).toFixed(2), '1.00');
    assert.equal((keptFor(weight.detach()) / weight.numel()).toFixed(2), '1.00');
    assert.equal(keptFor(weight.detach().to('bfloat16')), 0);
  });

  it('gives the same when compiled or checkpointed, and rounds a shared input once', () => {
    const { x, weight, bias, grad } = layerOf([256, 256, 256]);
    const other = weight.detach().neg().add(1);
    other.requiresGrad = true;
    const both = () => ft.linear(x, weight, bias).mul(ft.linear(x, other));
    const step = (forward) => passes(forward, [x, weight, other], grad);
    const expected = step(both);
    const compiled = ft.compile(() => step(both), { fullgraph: true });
    for (const results of [compiled(), compiled(), compiled(), step(() => ft.checkpoint(both))])
      results.forEach((result, i) => assertNear(result, expected[i], 2 ** -9, `result ${i}`));
    const profiled = ft.profile(compiled);
    // The input, and for each layer its gradient and its weight. Some are part of other kernels.
    const names = profiled
      .rows()
      .flatMap(({ name, calls }) => Array(calls).fill(name.split('+')).flat());
    assert.equal(names.filter((name) => name === 'float8Blocks').length, 5);
  });

  it('refuses higher derivatives and batch invariance, by name', () => {
    const { x, weight } = layerOf([256, 256, 256]);
    const forward = () => inFloat8(() => ft.linear(x, weight));
    const twice = () => ft.grad(forward().sum(), [x], { createGraph: true });
    assertFails(twice, 'NOT_SUPPORTED', /createGraph and jvp cannot follow a product in float8/);
    ft.setBatchInvariant(true);
    try {
      assertFails(forward, 'NOT_SUPPORTED', /does not go with setBatchInvariant/);
    } finally {
      ft.setBatchInvariant(false);
    }
  });
});

onGpu('a product in float8', (device) => {
  it("gives the same by way of bfloat16, as it does on chips that lack Hopper's", () => {
    const sample = sampler(device);
    const blocks = (rows, form) =>
      ft.ops.float8Blocks(uneven(sample, [rows, 272], 'float32'), form).slice(0, 2);
    const [a, squares] = [blocks(48, 'lines'), blocks(144, 'squares')];
    const misaligned = (x) =>
      ft
        .cat([x.flatten().narrow(0, 0, 1), x.flatten()])
        .narrow(0, 1, x.numel())
        .view(x.shape);
    const rest = { squares, m: 48, n: 144, k: 272 };
    // The compiler has the product write float32 itself.
    const product = ft.compile((lines) => ft.ops.float8Product({ lines, ...rest }).to('float32'));
    const [fast, widened] = [a, a.map(misaligned)].map((lines) => product(lines));
    // The tensor cores keep 14 bits of a sum of float8 products.
    assertNear(fast, widened, 2 ** -11, 'the product');
  });
});
