import assert from 'node:assert/strict';
import fc from 'fast-check';
import * as ft from 'flashtrace';
import { assertFails } from './errors.mjs';

/** For the tests of the suite that calls it. */
export function withBatchInvariance(device) {
  beforeEach(function () {
    const { architecture } = ft.deviceInfo(device);
    if (architecture === 'sm_75' || architecture.startsWith('gfx')) this.skip();
    ft.manualSeed(1);
    ft.setBatchInvariant(true);
  });
  afterEach(() => ft.setBatchInvariant(false));
}

const assertSameBits = (a, b, context) =>
  assert.equal(a.to('cpu').ne(b.to('cpu')).sum().item(), 0, JSON.stringify(context));

export function invariantRows(device) {
  withBatchInvariance(device);

  for (const dtype of ['float32', 'bfloat16', 'float16'])
    it(`a row's result depends on no other row, eager or compiled, in ${dtype}`, () => {
      const [rows, scale] = device === 'cpu' ? [70, 1] : [2100, 8];
      for (const [n, k] of [
        [128 * scale, 512 * scale],
        [384 * scale, 64 * scale],
        [50, 77],
      ]) {
        const [x, weight, bias] = [[rows, k], [n, k], [n]].map((shape) =>
          ft.randn(shape, { dtype, device }),
        );
        const run = (part) => {
          const out = ft.linear(ft.rmsNorm(part), weight, bias);
          const wide = ft.gelu(out, { approximate: 'tanh' }).to('float32');
          return [out, wide.logSoftmax(-1), wide.sum(1), part.matmul(weight.transpose(0, 1))];
        };
        const [whole, compiled] = [run(x), ft.compile(run)];
        for (const [start, count] of [
          [0, 1],
          [rows - 1, 1],
          [5, 3],
          [1, 8],
          [9, 33],
          [3, rows >> 2],
        ])
          for (const each of [run, compiled])
            each(x.narrow(0, start, count)).forEach((part, i) =>
              assertSameBits(part, whole[i].narrow(0, start, count), { n, k, start, count, i }),
            );
      }
    });
}

/** On Hopper the library chooses other tiles for other counts of rows. */
export function invariantProducts(device) {
  withBatchInvariance(device);
  const counts = [1, 2, 3, 4, 7, 8, 16, 17, 32, 48, 64, 100, 128, 192, 256, 300, 512, 1256, 2048];

  for (const dtype of ['bfloat16', 'float16'])
    it(`a product of a model's size has the same bits for any count of rows, in ${dtype}`, () => {
      for (const [n, k] of [
        [64, 4096],
        [192, 576],
        [576, 1536],
        [1024, 4096],
        [2304, 768],
        [4096, 14336],
        [14336, 4096],
        [49152, 576],
      ])
        ft.scope(() => {
          const [x, weight, bias] = [[4100, k], [n, k], [n]].map((shape) =>
            ft.randn(shape, { dtype, device }),
          );
          const stored = weight.transpose(0, 1).contiguous();
          for (const product of [
            (rows) => ft.linear(rows, weight),
            (rows) => ft.linear(rows, weight, bias),
            (rows) => rows.matmul(stored),
          ]) {
            const whole = product(x);
            for (const count of counts) {
              const differing = product(x.narrow(0, 5, count)).ne(whole.narrow(0, 5, count));
              assert.equal(differing.sum().item(), 0, JSON.stringify({ n, k, count }));
            }
          }
        });
    });
}

export function invariantAttention(device) {
  withBatchInvariance(device);
  const ints = (values) => ft.tensor(values, { dtype: 'int32', device });
  const cases = fc.record({
    dtype: fc.constantFrom('float32', 'bfloat16', 'float16'),
    heads: fc.constantFrom([1, 1], [4, 2], [3, 1]),
    dim: fc.constantFrom(24, 64, 128, 192),
    length: fc.integer({ min: 70, max: 150 }),
    window: fc.constantFrom(undefined, [9, -1], [66, -1]),
    softcap: fc.constantFrom(0, 5),
    other: fc.integer({ min: 1, max: 40 }),
  });

  fc.sample(cases, { seed: 1, numRuns: 6, unbiased: true }).forEach((one, number) => {
    it(`a query's attention is the same in any chunk, page or packing: case ${number}`, () => {
      const { dtype, heads, dim, length, window, softcap, other } = one;
      const made = (count) =>
        [heads[0], heads[1], heads[1]].map((size) => ft.randn([1, count, size, dim]).to(dtype));
      const on = (tensors) => tensors.map((x) => x.to(device));
      const attend = (inputs, options) =>
        ft.attention(...on(inputs), { causal: true, window, softcap, ...options });
      const [own, before] = [made(length), made(other)];
      const whole = attend(own);
      const plain = ft.attention(...own.map((x) => x.to('float32')), {
        causal: true,
        window,
        softcap,
      });
      assert.ok(
        whole.to('cpu').sub(plain).abs().max().item() < (dtype === 'float32' ? 1e-5 : 0.03),
      );

      // A page is one key, in reverse order.
      const pages = own.slice(1).map((x) => x.flip([1]).transpose(0, 1).contiguous());
      const blockTable = ints([Array.from({ length }, (_, i) => length - 1 - i)]);
      for (const [start, count] of [
        [length - 1, 1],
        [other, 1],
        [other, length - other],
        [3, 17],
      ]) {
        const chunk = attend([own[0].narrow(1, start, count), ...pages], {
          blockTable,
          kvLengths: ints([start + count]),
        });
        assertSameBits(chunk, whole.narrow(1, start, count), { ...one, start, count });
      }

      const joined = own.map((x, i) => ft.cat([before[i], x], 1));
      const offsets = ints([0, other, other + length]);
      const packed = attend(
        joined.map((x) => x.squeeze(0)),
        { layout: 'thd', cuSeqlens: { q: offsets, kv: offsets } },
      );
      assertSameBits(packed.narrow(0, other, length), whole.squeeze(0), one);
      const ids = ints([Array.from({ length: other + length }, (_, i) => (i < other ? 7 : 2))]);
      const segmented = attend(joined, { segmentIds: { q: ids, kv: ids } });
      assertSameBits(segmented, ft.cat([attend(before).to('cpu'), whole.to('cpu')], 1), one);
    });
  });

  if (device === 'cpu') return;
  it('refuses the options that its kernel lacks', () => {
    const x = ft.ones([1, 2, 1, 8], { device });
    assertFails(
      () => ft.attention(x, x, x, { bias: ft.ones([2, 2], { device }) }),
      'NOT_SUPPORTED',
      /with a bias/,
    );
  });
}
