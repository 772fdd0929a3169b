import assert from 'node:assert/strict';
import { inspect } from 'node:util';
import * as ft from 'flashtrace';
import { onEachDevice, onGpu } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { FLOAT8, PRECISIONS, referenceRows } from '../support/float8.mjs';
import { assertSame, relativeError, spacing } from '../support/numbers.mjs';
import { inChild } from '../support/process.mjs';
import { LAYOUTS, sampler } from '../support/tensors.mjs';

/** Inputs over all of e4m3's range, with descales that differ for each batch and key head. */
function problemOn(device, description = {}, seed = 1) {
  const { batch = 2, heads = 2, kvHeads = heads, queries = 70, keys = 150 } = description;
  const { dim = 64, valueDim = dim, layout } = description;
  const sample = sampler(device, seed);
  const draw = (shape) => sample(shape, { dtype: FLOAT8, low: -448, high: 448, layout });
  const factors = () => sample([batch, kvHeads], { low: 0.7 / 256, high: 1.7 / 256, layout });
  return {
    inputs: [
      draw([batch, queries, heads, dim]),
      draw([batch, keys, kvHeads, dim]),
      draw([batch, keys, kvHeads, valueDim]),
    ],
    descale: { q: factors(), k: factors(), v: factors() },
  };
}

const rowOf = (descale, b) =>
  Object.fromEntries(Object.entries(descale).map(([name, x]) => [name, x.narrow(0, b, 1)]));

function verify([q, k, v], options, { out, lse } = ft.attentionWithLse(q, k, v, options)) {
  const [[batch, queries, heads], dims] = [q.shape, v.shape[3]];
  assert.deepEqual([out.dtype, out.shape], ['bfloat16', [batch, queries, heads, dims]]);
  assert.deepEqual([lse.dtype, lse.shape], ['float32', [batch, heads, queries]]);

  const [outs, lses] = [out.dataSync(), lse.dataSync()];
  const precision = q.device === 'cpu' ? PRECISIONS.cpu : PRECISIONS.sm90;
  let [squares, roundedSquares] = [0, 0];
  for (const row of referenceRows(q, k, v, options, precision)) {
    const { b, h, query } = row;
    const expectNear = (name, got, wanted, bound) => {
      if (got === wanted || Math.abs(got - wanted) <= bound) return;
      assert.fail(`${name} of ${inspect({ b, h, query })} is ${got}, not ${wanted} ± ${bound}`);
    };
    expectNear('lse', lses[(b * heads + h) * queries + query], row.lse, row.lseBound);
    row.out.forEach((wanted, i) => {
      const got = outs[((b * queries + query) * heads + h) * dims + i];
      expectNear(`out[${i}]`, got, wanted, row.bound[i]);
      squares += (got - wanted) ** 2;
      roundedSquares += (row.rounded[i] - wanted) ** 2;
    });
  }
  const ratio = squares && Math.sqrt(squares / roundedSquares);
  assert.ok(ratio <= 2, `the RMS error is ${ratio} times that of rounding the weights`);
  return { outs, lses };
}

const CASES = [
  [{ dim: 1 }],
  [{ dim: 16 }, { causal: true }],
  [{ dim: 40 }],
  [{ dim: 64, valueDim: 24 }, { causal: 'top-left' }],
  [{ dim: 59, valueDim: 131, batch: 1 }],
  ...[64, 128, 256].flatMap((dim) => [
    [{ dim, batch: 1, queries: 129, keys: 300 }],
    [{ dim, batch: 1, queries: 257, keys: 257 }, { causal: true }],
  ]),
  [{ dim: 192, valueDim: 128, batch: 1, queries: 129 }, { causal: true }],
  [{ queries: 1, keys: 1 }],
  [{ queries: 1, keys: 1000, heads: 4, dim: 128 }, { causal: true }],
  [{ queries: 129, keys: 1 }],
  [{ queries: 129, keys: 1000, batch: 1 }, { causal: true }],
  [{ queries: 1000, keys: 129, batch: 1 }, { causal: 'top-left' }],
  [{ queries: 1000, keys: 1000, batch: 1, heads: 1, dim: 128 }, { window: [150, 20] }],
  [{ queries: 129, keys: 400 }, { window: [37, -1] }],
  [
    { queries: 300, keys: 200 },
    { window: [5, 9], causal: 'top-left' },
  ],
  [{ batch: 3, heads: 6, kvHeads: 2, dim: 32 }, { causal: true }],
  [{ heads: 4, kvHeads: 1 }, { scale: 0.05 }],
  // More tiles than an H100 has multiprocessors.
  [{ batch: 9, heads: 32, kvHeads: 8, queries: 3, keys: 20, dim: 16 }],
];

onEachDevice('attention on float8', (device) => {
  before(function () {
    if (device !== 'cpu' && !ft.attentionPaths(device).includes('sm90')) this.skip();
  });

  for (const [description, options] of CASES) {
    it(inspect({ ...description, ...options }, { breakLength: Infinity }), () => {
      const { inputs, descale } = problemOn(device, description);
      verify(inputs, { ...options, descale });
    });
  }

  it('gives 0 and -Infinity to a row that sees no key', () => {
    const { inputs, descale } = problemOn(device, { batch: 1, heads: 1, queries: 300, keys: 40 });
    const { outs, lses } = verify(inputs, { causal: true, descale });
    assert.ok(outs.subarray(0, 260 * 64).every((value) => value === 0));
    assert.equal(lses.lastIndexOf(-Infinity), 259);
  });

  for (const dim of [128, 256]) {
    // One level of sums would lose a quarter of these.
    it(`is within bfloat16's spacing on 16,384 values of one sign, at head dim ${dim}`, () => {
      const sample = sampler(device);
      // So many rows that no GPU shares out their keys.
      const [batch, queries] = device === 'cpu' ? [1, 5] : [8, 2048];
      const q = sample([1, 5, 1, dim], { dtype: FLOAT8 });
      const rows = q.narrow(1, 0, 1).expand([batch, queries, 1, dim]);
      const k = sample([1, 16384, 1, dim], { dtype: FLOAT8 });
      const v = ft.full(k.shape, 3.75, { device }).to(FLOAT8);
      const spread = (x) => x.expand(x.shape.with(0, batch));
      for (const out of [ft.attention(q, k, v), ft.attention(rows, spread(k), spread(v))]) {
        const error = out.to('float32').sub(3.75).abs().max().item();
        assert.ok(error <= spacing('bfloat16', 3.75), `off by ${error}`);
      }
    });

    it(`rescales long rows' sums as their scores climb, at head dim ${dim}`, () => {
      const { inputs, descale } = problemOn(device, { batch: 1, queries: 9, keys: 3000, dim });
      const ramp = ft.arange(3000, { device }).to('float32').div(-3000).add(1).view([1, -1, 1, 1]);
      inputs[1] = inputs[1].to('float32').mul(ramp).to(FLOAT8);
      verify(inputs, { descale, scale: 2 * dim ** -0.5 });
    });
  }

  it('takes tensors with no batch, no queries or no keys', () => {
    for (const description of [{ batch: 0 }, { queries: 0 }, { keys: 0 }, { keys: 0, dim: 40 }]) {
      const { inputs, descale } = problemOn(device, description);
      verify(inputs, { descale });
    }
  });

  it('takes a descale that is left out to be 1', () => {
    const sample = sampler(device);
    const inputs = [0, 1, 2].map(() => sample([2, 40, 2, 32], { dtype: FLOAT8 }));
    const factors = sample([2, 2], { low: 0.5, high: 1.5 });
    for (const descale of [undefined, {}, { q: factors }, { k: factors }, { v: factors }])
      verify(inputs, { descale });
  });

  it('takes a scale and descales that are 0 or negative', () => {
    const { inputs, descale } = problemOn(device, { heads: 4, dim: 32 });
    const signed = (name, signs) => descale[name].mul(ft.tensor(signs, { shape: [2, 4], device }));
    const mixed = {
      q: signed('q', [-1, 1, -1, 0, 1, 1, 1, -1]),
      k: signed('k', [1, -1, -1, 1, 0, 1, 1, 0]),
      v: signed('v', [1, 1, -1, 1, -1, 0, -1, 1]),
    };
    for (const scale of [0.2, -0.2, 0]) verify(inputs, { scale, descale: mixed, window: [90, 7] });
  });

  it('takes descales that are huge and tiny', () => {
    const { inputs, descale } = problemOn(device, { dim: 32 });
    for (const factor of [2 ** 100, 2 ** -100]) {
      const [q, k, v] = [descale.q.mul(factor), descale.k.div(factor), descale.v.mul(factor)];
      verify(inputs, { descale: { q, k, v } });
    }
  });

  for (const layout of LAYOUTS) {
    it(`takes ${layout} inputs and descales`, () => {
      const { inputs, descale } = problemOn(device, { layout, dim: 32, queries: 33 });
      verify(inputs, { causal: true, descale });
    });
  }

  it("gives the same bits for parts of one projection, and in the layout 'bhsd'", () => {
    const parts = sampler(device)([2, 150, 3, 2, 64], { dtype: FLOAT8 }).unbind(2);
    const { outs } = verify(parts, { causal: true });
    const turned = parts.map((x) => x.transpose(1, 2));
    for (const inputs of [turned, turned.map((x) => x.contiguous())]) {
      const out = ft.attention(...inputs, { causal: true, layout: 'bhsd' });
      assert.deepEqual(out.transpose(1, 2).dataSync(), outs);
    }
  });

  for (const [dim, lengths, keyLengths = lengths] of [
    [64, [130, 1, 0, 257, 128, 5]],
    [128, [3, 200, 7, 1], [300, 129, 0, 900]],
    [256, [129, 40], [131, 260]],
    [40, [1, 1], [3000, 2500]],
  ]) {
    it(`takes packed sequences of ${lengths} on ${keyLengths} keys, at head dim ${dim}`, () => {
      const offsets = (sizes) => sizes.reduce((all, size) => [...all, all.at(-1) + size], [2]);
      const [ofQ, ofKv] = [lengths, keyLengths].map(offsets);
      const heads = { heads: 4, kvHeads: 2, dim };
      const sizes = { batch: 1, queries: ofQ.at(-1) + 3, keys: ofKv.at(-1) + 3 };
      const { descale } = problemOn(device, { ...heads, batch: lengths.length });
      const [q, k, v] = problemOn(device, { ...heads, ...sizes }).inputs.map((x) => x.at(0));
      for (const x of [q, k, v]) for (const row of [0, 1, -3, -1]) x.at(row).fill_(NaN);
      const [cuQ, cuKv] = [ofQ, ofKv].map((all) => ft.tensor(all, { dtype: 'int32', device }));
      const packing = { layout: 'thd', cuSeqlens: { q: cuQ, kv: cuKv }, descale };
      for (const options of [{ causal: true }, { window: [140, 3] }]) {
        const { out, lse } = ft.attentionWithLse(q, k, v, { ...options, ...packing });
        lengths.forEach((length, i) => {
          const own = (x, starts) => x.narrow(0, starts[i], starts[i + 1] - starts[i]).unsqueeze(0);
          const results = { out: own(out, ofQ), lse: lse.narrow(1, ofQ[i], length).unsqueeze(0) };
          const inputs = [own(q, ofQ), own(k, ofKv), own(v, ofKv)];
          verify(inputs, { ...options, descale: rowOf(descale, i) }, results);
        });
        for (const row of [0, 1, -3, -1]) assert.equal(out.at(row).abs().max().item(), 0);
      }
    });
  }

  it('takes lengths, past which the keys and values may be NaN', () => {
    const lengths = [150, 0, 128, 7];
    const { inputs, descale } = problemOn(device, { batch: 4 });
    const [q, k, v] = inputs;
    for (const x of [k, v])
      lengths.forEach((n, b) =>
        x
          .at(b)
          .narrow(0, n, 150 - n)
          .fill_(NaN),
      );
    const kvLengths = ft.tensor(lengths, { dtype: 'int32', device });
    const { out, lse } = ft.attentionWithLse(q, k, v, { causal: true, kvLengths, descale });
    lengths.forEach((length, b) => {
      const own = (x) => x.narrow(0, b, 1);
      const parts = [own(q), own(k).narrow(1, 0, length), own(v).narrow(1, 0, length)];
      verify(parts, { causal: true, descale: rowOf(descale, b) }, { out: own(out), lse: own(lse) });
    });
  });

  it('repeats its bits, under autocast too', () => {
    const sample = sampler(device);
    const inputs = [0, 1, 2].map(() => sample([2, 40, 2, 32], { dtype: FLOAT8 }));
    const { out } = ft.attentionWithLse(...inputs);
    for (let call = 0; call < 2; call++) assertSame(ft.attention(...inputs), out);
    assertSame(
      ft.autocast('float16', () => ft.attention(...inputs)),
      out,
    );
  });

  for (const dim of [40, 128]) {
    it(`gives eager mode's bits when compiled, at head dim ${dim}`, () => {
      const attend = ([q, k, v], descale) => {
        const halved = k.to('float32').mul(0.5).to(FLOAT8);
        return ft.attentionWithLse(q, halved, v, { causal: true, descale });
      };
      const compiled = ft.compile(attend, { fullgraph: true });
      for (const seed of [1, 2, 3, 4]) {
        const { inputs, descale } = problemOn(device, { dim, heads: 4, kvHeads: 2 }, seed);
        const [actual, expected] = [compiled(inputs, descale), attend(inputs, descale)];
        assertSame(actual.out, expected.out);
        assertSame(actual.lse, expected.lse);
      }
      assert.equal(compiled.stats.traces, 1);
    });

    it(`passes opcheck at head dim ${dim}`, () => {
      const { inputs, descale } = problemOn(device, { dim, queries: 9, keys: 20, kvHeads: 1 });
      const [q, k, v] = inputs;
      const descales = { descaleQ: descale.q, descaleK: descale.k, descaleV: descale.v };
      ft.opcheck(ft.ops.attentionForward, { q, k, v, causal: true, ...descales });
    });
  }
});

onEachDevice('attention on float8, by way of a wider dtype', (device) => {
  const meaningOf = (x, factors) => {
    const [batch, length, , dim] = x.shape;
    const groups = x.to('float32').view([batch, length, factors.shape[1], -1]);
    return groups.mul(factors.view([batch, 1, -1, 1])).view([batch, length, -1, dim]);
  };
  const assertNear = (actual, expected) => {
    const error = relativeError(actual, expected);
    assert.ok(error < 2 ** -7, `off by ${error} of the norm`);
  };

  it('has the gradients of attention on the rounded inputs, eager and compiled', () => {
    const { inputs, descale } = problemOn(device, { heads: 4, kvHeads: 2, keys: 70 });
    const factors = Object.values(descale);
    const leaves = inputs.map((x, i) => meaningOf(x, factors[i]));
    for (const leaf of leaves) leaf.requiresGrad = true;
    // Gradients this small would all be 0 in float8.
    const gradOutputs = sampler(device, 2)(leaves[0].shape, { dtype: 'bfloat16' }).mul(2 ** -20);
    const passes = (out) => [out, ...ft.grad(out, leaves, { gradOutputs })];
    const options = { causal: true, window: [50, 0] };
    const expected = passes(ft.attention(...leaves, options));
    const narrowed = () => leaves.map((x, i) => meaningOf(x, factors[i].pow(-1)).to(FLOAT8));
    const cuSeqlens = ft.tensor([0, 70, 140], { dtype: 'int32', device });
    const packing = { layout: 'thd', cuSeqlens: { q: cuSeqlens, kv: cuSeqlens } };
    const whole = () => passes(ft.attention(...narrowed(), { ...options, descale }));
    const packed = () => {
      const tokens = narrowed().map((x) => x.flatten(0, 1));
      const out = ft.attention(...tokens, { ...options, ...packing, descale });
      return passes(out.view(gradOutputs.shape));
    };
    for (const run of [whole, packed, ft.compile(whole, { fullgraph: true })])
      run().forEach((result, i) => assertNear(result, expected[i]));
  });

  it('serves every path, pages, and head dims above 256', () => {
    const blockTable = ft.tensor([[0], [1]], { dtype: 'int32', device });
    const paths = ft.attentionPaths(device).filter((path) => path.startsWith('portable'));
    for (const [path, dim, options] of [
      ['auto', 264],
      ['auto', 32, { blockTable }],
      ...paths.map((own) => [own, 32]),
    ]) {
      ft.setAttentionPath(path);
      const { inputs, descale } = problemOn(device, { dim, queries: 9 });
      const out = ft.attention(...inputs, { ...options, descale });
      assert.equal(out.dtype, 'bfloat16');
      assertNear(out, ft.attention(...inputs.map((x, i) => meaningOf(x, descale['qkv'[i]]))));
    }
  });

  afterEach(() => ft.setAttentionPath('auto'));
});

onEachDevice('attention on float8 refuses', (device) => {
  const zeros = (shape, options) => ft.zeros(shape, { device, ...options });
  const input = (dtype = FLOAT8) => zeros([2, 3, 4, 16], { dtype });
  const attend = (options) => () => ft.attention(input(), input(), input(), options);

  it('each other option, by name', () => {
    const ints = (...shape) => zeros(shape, { dtype: 'int32' });
    const maskMod = (b, h, query, key) => query.ge(key);
    const options = {
      softcap: 30,
      alibiSlopes: zeros([4]),
      bias: zeros([3, 3]),
      sinks: zeros([4]),
      segmentIds: { q: ints(2, 3), kv: ints(2, 3) },
      dropout: 0.1,
      scoreMod: (score) => score,
      maskMod,
      blockMask: ft.createBlockMask(maskMod, { qLen: 3, kvLen: 3 }),
      partitionSpec: [null, null, null, null],
    };
    for (const [name, value] of Object.entries(options))
      assertFails(attend({ [name]: value }), 'NOT_SUPPORTED', RegExp(`: ${name} does not go with`));
    const [q, k, v] = [input(), input(), input()];
    const raw = { returnSDmask: true, dropout: 0.1 };
    for (const [name, value] of Object.entries(raw)) {
      const call = () => ft.ops.attentionForward({ q, k, v, [name]: value });
      assertFails(call, 'NOT_SUPPORTED', RegExp(`: ${name} does not go with`));
    }
  });

  it('inputs of mixed dtypes, and descales for others', () => {
    const [narrow, wide] = [input(), input('bfloat16')];
    assertFails(() => ft.attention(narrow, narrow, wide), 'DTYPE_MISMATCH', /v must be float8/);
    assertFails(() => ft.attention(wide, wide, narrow), 'DTYPE_MISMATCH', /v must be bfloat16/);
    const descale = { q: zeros([2, 4]) };
    assertFails(
      () => ft.attention(wide, wide, wide, { descale }),
      'NOT_SUPPORTED',
      /descale is only for float8/,
    );
    assertFails(
      () => ft.attention(wide, wide, wide, { bias: zeros([3, 3], { dtype: FLOAT8 }) }),
      'DTYPE_MISMATCH',
      /bias .*convert/,
    );
  });

  it('bad descales', () => {
    for (const descale of [2, zeros([2, 4]), { q: 2 }, { kv: zeros([2, 4]) }])
      assertFails(attend({ descale }), 'INVALID_ARGUMENT', /descale must be \{ q, k, v \}/);
    assertFails(
      attend({ descale: { k: zeros([4]) } }),
      'SHAPE_MISMATCH',
      /descale.k must be of shape \[2, 4\]/,
    );
    assertFails(
      attend({ descale: { v: zeros([2, 4], { dtype: 'bfloat16' }) } }),
      'DTYPE_MISMATCH',
      /descale.v must be float32/,
    );
    const elsewhere = { q: zeros([2, 4], { device: 'meta' }) };
    assertFails(attend({ descale: elsewhere }), 'DEVICE_MISMATCH', /descale.q must be on/);
  });

  it("a descale's gradient, and the raw backward op", () => {
    const descale = { q: zeros([2, 4], { requiresGrad: true }) };
    assertFails(attend({ descale }), 'AUTOGRAD', /descale.q has requiresGrad/);
    const [q, out, lse] = [input(), input('bfloat16'), zeros([2, 4, 3])];
    const backward = () => ft.ops.attentionBackward({ dOut: out, q, k: q, v: q, out, lse });
    assertFails(backward, 'DTYPE_MISMATCH', /attentionBackward: q .* storage and attention/);
  });

  it('the front ends', () => {
    for (const name of [
      'flashAttnFunc',
      'flashAttnWithKvcache',
      'scaledDotProductAttention',
      'memoryEfficientAttention',
      'flexAttention',
    ])
      assertFails(
        () => ft[name](input(), input(), input()),
        'DTYPE_MISMATCH',
        RegExp(`${name}: .*convert`),
      );
  });
});

onGpu('attention on float8, on a GPU', (device) => {
  afterEach(() => ft.setAttentionPath('auto'));

  it('copies q only where it is misaligned', function () {
    if (!ft.attentionPaths(device).includes('sm90')) this.skip();
    const peakAt = (ft, device, offset) => {
      const options = { dtype: 'float8_e4m3', device };
      const q = ft.zeros([2 ** 21], options).narrow(0, offset, 2 ** 20);
      const keys = ft.zeros([1, 4, 1, 128], options);
      ft.attention(q.view([1, 1024, 8, 128]), keys, keys);
      return ft.memoryStats(device).peakBytes;
    };
    const [aligned, misaligned] = [16, 8].map((offset) => inChild(peakAt, [device, offset]));
    assert.equal(misaligned - aligned, 2 ** 20);
  });

  it('is refused by the raw op on each path but sm90', () => {
    const q = ft.zeros([1, 3, 2, 16], { dtype: FLOAT8, device });
    for (const path of ft.attentionPaths(device).filter((name) => name !== 'sm90')) {
      ft.setAttentionPath(path);
      assertFails(
        () => ft.ops.attentionForward(q, q, q),
        'NOT_SUPPORTED',
        RegExp(`path '${path}' reads`),
      );
    }
  });
});

describe("attention on float8, on 'meta'", () => {
  it('describes its results, and takes options that are off', () => {
    const [q, v] = [16, 24].map((dim) =>
      ft.empty([2, 3, 4, dim], { dtype: FLOAT8, device: 'meta' }),
    );
    const { out, lse } = ft.attentionWithLse(q, q, v, { dropout: 0, softcap: 0 });
    assert.deepEqual([out, lse].map(String), [
      'bfloat16 tensor [2, 3, 4, 24] on meta',
      'float32 tensor [2, 4, 3] on meta',
    ]);
  });
});
