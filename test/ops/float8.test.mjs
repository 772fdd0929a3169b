import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { inspect } from 'node:util';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { FLOAT8, FLOAT8_VALUES, roundedToFloat8 } from '../support/float8.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { planOf } from '../support/fusion.mjs';
import { assertSame, FLOATS, valuesOf } from '../support/numbers.mjs';
import { LAYOUTS, sampler } from '../support/tensors.mjs';

/** The float32 that lies so many steps further from 0. */
function nudged(value, steps) {
  const cell = Float32Array.of(value);
  new Int32Array(cell.buffer)[0] += steps;
  return cell[0];
}

onEachDevice('float8', (device) => {
  const at = scratchFolder();
  const float8 = (values) => ft.tensor(values, { dtype: FLOAT8, device });

  it('holds each of its 256 values, from and to each float', () => {
    for (const dtype of FLOATS) {
      // An odd length takes the kernels that move one element at a time.
      for (const values of [FLOAT8_VALUES, [...FLOAT8_VALUES, 1]]) {
        const narrow = ft.tensor(values, { dtype, device }).to(FLOAT8);
        assert.equal(narrow.dtype, FLOAT8);
        assert.deepEqual(valuesOf(narrow.to(dtype)), values);
      }
    }
  });

  it('rounds to the nearest value, and a tie to the even one', () => {
    for (const first of [0, 128]) {
      const [given, expected] = [[], []];
      for (let byte = first; byte < first + 126; byte++) {
        const [near, far] = FLOAT8_VALUES.slice(byte, byte + 2);
        given.push(...[-1, 0, 1].map((steps) => nudged((near + far) / 2, steps)));
        expected.push(near, byte % 2 ? far : near, far);
      }
      assert.deepEqual(valuesOf(float8(given)), expected);
    }
  });

  it('rounds every 16-bit float of either format as it does a float32', () => {
    const words = Uint32Array.from({ length: 2 ** 19 }, (_, i) => i << 13);
    for (const dtype of ['float16', 'bfloat16']) {
      const x = ft.tensor(new Float32Array(words.buffer), { dtype, device });
      const [given, actual] = [x.dataSync(), x.to(FLOAT8).dataSync()];
      const wrong = given.findIndex((value, i) => !Object.is(actual[i], roundedToFloat8(value)));
      assert.equal(wrong, -1, `${given[wrong]} became ${actual[wrong]}`);
    }
  });

  it('saturates, and keeps NaN', () => {
    const large = [449, 464, 465, 480, 1e4, 3.4e38, Infinity];
    for (const sign of [1, -1]) {
      const values = valuesOf(float8(large.map((value) => sign * value)));
      assert.deepEqual(values, Array(large.length).fill(sign * 448));
    }
    assert.deepEqual(valuesOf(float8([NaN, 1e-40, -1e-40])), [NaN, 0, -0]);
  });

  it('converts from and to int32 and bool', () => {
    const ints = ft.tensor([-3, 17, 1000], { dtype: 'int32', device });
    assert.deepEqual(ints.to(FLOAT8).toArray(), [-3, 16, 448]);
    assert.deepEqual(ints.gt(0).to(FLOAT8).toArray(), [0, 1, 1]);
    assert.deepEqual(float8([-2.5, 0, 0.25]).to('int32').toArray(), [-2, 0, 0]);
    assert.deepEqual(float8([-2.5, 0, 0.25]).to('bool').toArray(), [true, false, true]);
  });

  it('is copied, joined and moved from any layout', () => {
    for (const layout of LAYOUTS) {
      const [x, wide] = [FLOAT8, 'float32'].map((dtype) =>
        sampler(device)([3, 5, 16], { dtype, layout }),
      );
      const expected = valuesOf(wide).map(roundedToFloat8);
      for (const copy of [x, x.clone(), x.contiguous(), x.to('cpu').to(device), wide.to(FLOAT8)])
        assert.deepEqual([copy.dtype, valuesOf(copy)], [FLOAT8, expected], layout);
      const widened = x.to('float32');
      assertSame(ft.cat([x, x], 1), ft.cat([widened, widened], 1).to(FLOAT8));
      assertSame(ft.stack([x, x], 3), ft.stack([widened, widened], 3).to(FLOAT8));
    }
    const column = float8([[0.5], [3]]);
    assert.deepEqual(column.expand([2, 8]).clone().toArray(), [
      Array(8).fill(0.5),
      Array(8).fill(3),
    ]);
  });

  it('is made, filled and written in part', () => {
    const x = ft.zeros([2, 3], { dtype: FLOAT8, device });
    x.select(0, 0).fill_(0.3);
    x.select(1, 2).copy_(ft.tensor([500, -1.1]));
    assert.deepEqual(valuesOf(x), [0.3125, 0.3125, 448, 0, 0, -1.125]);
    assert.equal(ft.full([], 0.75, { dtype: FLOAT8, device }).item(), 0.75);
    assert.equal(
      String(x.to('meta').to('float16').to(FLOAT8)),
      'float8_e4m3 tensor [2, 3] on meta',
    );
  });

  it('is read and printed as numbers', async () => {
    const x = float8([0.5, -448, 0]);
    assert.deepEqual(await x.data(), Float32Array.of(0.5, -448, 0));
    assert.equal(inspect(x), `Tensor(float8_e4m3 [3] on ${device}) [ 0.5, -448, 0 ]`);
  });

  it('is saved as F8_E4M3, and loads as bfloat16 unless it is kept', async () => {
    const [path, x] = [at('float8.safetensors'), float8(FLOAT8_VALUES.with(255, 0))];
    await ft.save(path, { x, scale: ft.ones([1]) });
    const bytes = readFileSync(path);
    assert.match(bytes.toString('latin1'), /"x":\{"dtype":"F8_E4M3"/);
    assert.deepEqual([...bytes.subarray(-256)], [...Array(255).keys(), 0]);
    assertSame((await ft.load(path, { device })).x, x.to('bfloat16'));
    const kept = await ft.load(path, { device, keepFloat8: true, dtype: 'float16' });
    assertSame(kept.x, x);
    assert.equal(kept.scale.dtype, 'float16');
  });

  it('rounds in a compiled function, between ops that fuse', () => {
    const quantise = (x) => {
      const narrow = x.mul(64).neg().to(FLOAT8);
      return [ft.cat([narrow, narrow]), narrow.to('float32').mul(0.5).abs()];
    };
    const compiled = ft.compile(quantise, { fullgraph: true });
    for (const seed of [1, 2, 3]) {
      const x = sampler(device, seed)([4, 64]);
      compiled(x).forEach((result, i) => assertSame(result, quantise(x)[i]));
    }
  });

  it('passes opcheck in the ops that copy it', () => {
    const [x, wide] = [FLOAT8, 'bfloat16'].map((dtype) => sampler(device)([3, 8], { dtype }));
    ft.opcheck(ft.ops.cast, { x: wide, dtype: FLOAT8 });
    ft.opcheck(ft.ops.cast, { x, dtype: 'float32' });
    ft.opcheck(ft.ops.cat, { tensors: [x, x], dim: 1 });
    ft.opcheck(ft.ops.copy_, { x, y: wide });
  });
});

describe('float8', () => {
  const x = ft.ones([2, 2], { dtype: FLOAT8 });
  const wide = ft.ones([2, 2]);
  const indices = ft.arange(2);
  const assertRefused = (fn) => assertFails(fn, 'DTYPE_MISMATCH', /float8_e4m3.*convert/);

  it('keeps its conversions out of fused kernels', () => {
    const quantise = (given) => given.mul(2).neg().to(FLOAT8).to('float32').mul(2).abs();
    const { names } = planOf(() => ft.compile(quantise)(wide));
    assert.deepEqual(names, ['mul+neg', 'cast', 'cast', 'mul+abs']);
  });

  it('is refused by whatever computes', () => {
    const unary =
      'neg abs sign exp log sqrt rsqrt tanh sigmoid sin cos not sum mean max min argmax';
    for (const name of unary.split(' ')) assertRefused(() => x[name]());
    for (const name of ['softmax', 'logSoftmax', 'cumsum', 'topk', 'multinomial'])
      assertRefused(() => x[name](1));
    const binary =
      'add sub mul div pow floorDiv remainder minimum maximum eq ne lt le gt ge and or';
    for (const name of `${binary} matmul add_ sub_ mul_ div_`.split(' ')) {
      assertRefused(() => x[name](wide));
      assertRefused(() => wide[name](x));
    }
    for (const name of ['gelu', 'silu', 'relu', 'layerNorm', 'rmsNorm', 'dropout', 'sampleLogits'])
      assertRefused(() => ft[name](x));
    for (const name of ['linear', 'mseLoss']) {
      assertRefused(() => ft[name](x, wide));
      assertRefused(() => ft[name](wide, x));
    }
    assertRefused(() => ft.autocast('bfloat16', () => x.matmul(x)));
    assertRefused(() => ft.crossEntropy(x, indices));
    assertRefused(() => ft.where(wide.gt(0), x, 0));
    assertRefused(() => x.clamp(0, 1));
    assertRefused(() => wide.sum(0, { dtype: FLOAT8 }));
    assertRefused(() => ft.compile((given) => given.add(1))(x));
  });

  it('is refused where values are drawn or counted', () => {
    assertRefused(() => ft.randn([2], { dtype: FLOAT8 }));
    assertRefused(() => ft.randnLike(x));
    assertRefused(() => ft.arange(2, { dtype: FLOAT8 }));
  });

  it('is refused in mods', () => {
    const q = ft.ones([1, 2, 1, 8]);
    const one = ft.ones([], { dtype: FLOAT8 });
    for (const scoreMod of [
      (score, b, h, query, key) => score.add(x.at(query, key)),
      (score) => score.to(FLOAT8),
      (score) => score.add(one.to('float32')),
      () => one,
    ])
      assertRefused(() => ft.attention(q, q, q, { scoreMod }));
  });

  it('is looked up as its values would be', () => {
    assertSame(x.at(indices), wide.at(indices).to(FLOAT8));
  });

  it('passes gradients on in float32, through views, joins and lookups', () => {
    const leaf = ft.ones([2, 2], { requiresGrad: true });
    const rearranged = (all) => {
      const [first] = ft.cat([all.transpose(0, 1), all]).split([3, 1]);
      return first.narrow(1, 1, 1).at(ft.tensor([2, 0, 2], { dtype: 'int32' }));
    };
    const gradOutputs = ft.tensor([[1e-9], [1001], [3e9]]);
    const [actual, expected] = [leaf.to(FLOAT8), leaf].map(
      (from) => ft.grad(rearranged(from), [leaf], { gradOutputs })[0],
    );
    assertSame(actual, expected);
  });

  it("has a custom function's gradient, as its result and as its argument", () => {
    const leaf = ft.ones([2], { requiresGrad: true });
    const [narrow, widen] = [FLOAT8, 'float32'].map((dtype) =>
      ft.customGradient(
        (given) => given.to(dtype),
        (grad) => grad.mul(2 ** -20),
      ),
    );
    assertSame(ft.grad(widen(narrow(leaf)).sum(), [leaf])[0], ft.full([2], 2 ** -40));
  });

  it('is never a leaf, and drops no gradient silently', () => {
    assertRefused(() => (x.requiresGrad = true));
    assertRefused(() => ft.zeros([2], { dtype: FLOAT8, requiresGrad: true }));
    const leaf = ft.ones([2, 2], { requiresGrad: true });
    for (const write of [() => x.clone().copy_(leaf), () => leaf.to(FLOAT8).fill_(1)]) {
      assertFails(write, 'AUTOGRAD', /no gradient passes through a write to float8_e4m3/);
      assertSame(ft.noGrad(write), x);
    }
    const codes = ft.ones([1, 8], { requiresGrad: true }).to(FLOAT8);
    const weight = { codes, scales: ft.ones([1, 1]), groupSize: 8 };
    assertFails(() => ft.dequantize(weight), 'AUTOGRAD', /codes has requiresGrad/);
  });

  it("may be a module's buffer, and none of what it learns", () => {
    const layer = new ft.nn.Linear(2, 2, { bias: false });
    assertRefused(() => new ft.nn.Linear(2, 2, { dtype: FLOAT8 }));
    assertRefused(() => layer.to(FLOAT8));
    assertRefused(() => layer.loadStateDict({ weight: x }, { assign: true }));
    layer.cache = new ft.nn.Buffer(ft.zerosLike(x));
    layer.to('float16').loadStateDict({ weight: x, cache: wide });
    assertSame(layer.cache, x);
    assertSame(layer.weight, wide.to('float16'));
  });
});
