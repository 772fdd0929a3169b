import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { gptStep } from '../../bench/models.mjs';
import { patternsOf } from '../../bench/pattern-list.mjs';
import { onGpu } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { outcomeOf } from '../support/fusable-programs.mjs';
import {
  codeCounts,
  everyPrimitiveSources,
  inFusedOrder,
  modulesOf,
  planOf,
  withCompiler,
} from '../support/fusion.mjs';
import { assertSame, relativeError } from '../support/numbers.mjs';
import { assertPairsAgree } from '../support/pairs.mjs';
import { assertPatternAgrees, patternStep, SIZES } from '../support/patterns.mjs';
import { inChild } from '../support/process.mjs';
import { sampler } from '../support/tensors.mjs';

const TINY_GPT = { vocabulary: 64, batch: 3, length: 10, layers: 2, heads: 2, width: 128 };
const seedsTo = (count) => Array.from({ length: count }, (_, i) => i + 1);
const eagerly = (fn) => fn;

function planFor(fn, shapes, options) {
  return planOf(() => ft.compile(fn, options)(...shapes.map((shape) => ft.ones(shape))));
}

function gptPlan(sizes) {
  const [step, args] = gptStep('cpu', { ...TINY_GPT, ...sizes });
  return planOf(() => ft.compile(step)(...args));
}

describe('what is fused', () => {
  const names = (fn, ...shapes) => planFor(fn, shapes).names;

  it('is a chain, through views, broadcasts and reductions along rows', () => {
    const norm = (x, gain) => {
      const scale = x.pow(2).mean(-1, { keepdim: true }).add(1e-6).rsqrt();
      return x.mul(scale).mul(gain).view([-1]).neg();
    };
    assert.deepEqual(names(norm, [2, 3, 8], [8]), ['pow+mean+add+rsqrt+mul+mul+neg']);
  });

  it("is a gather of a table's rows, unless the kernel also writes the table", () => {
    const ids = ft.zeros([4], { dtype: 'int32' });
    assert.deepEqual(
      names((x) => ft.embedding(ids, x).neg(), [4, 8]),
      ['gather+neg'],
    );
    assert.deepEqual(
      names((x) => x.add_(ft.embedding(ids, x)), [4, 8]),
      ['gather', 'add_'],
    );
  });

  it('has no check for faults in logic on comparisons, and has one for a sum of integers', () => {
    const checks = (fn) => planFor(fn, [[4, 8]]).sources[0].text.includes('checked<');
    assert.equal(
      checks((x) => x.gt(0).and(x.lt(2)).or(x.eq(5))),
      false,
    );
    assert.equal(
      checks((x) => x.to('int32').add(1).neg()),
      true,
    );
  });

  it('is never work that needs what another thread computes', () => {
    for (const [fn, expected] of [
      [(x) => x.neg().transpose(0, 1).exp(), ['neg', 'exp']],
      [(x) => x.div(x.exp().sum(0)), ['exp+sum', 'div']],
      [(x) => x.div(x.exp().sum()), ['exp+sum', 'div']],
      [(x) => x.add_(x.neg().transpose(0, 1)), ['neg', 'add_']],
      [(x) => x.add(x.neg().matmul(x)), ['neg', 'matmul', 'add']],
    ])
      assert.deepEqual(names(fn, [4, 4]), expected);
  });

  it('is a reduction along long rows only where there are enough to fill a GPU', () => {
    const centre = (x) => x.sub(x.neg().mean(-1, { keepdim: true }));
    assert.deepEqual(names(centre, [2, 4096]), ['neg+mean+sub']);
    assert.deepEqual(names(centre, [2, 4097]), ['neg', 'mean', 'sub']);
    assert.deepEqual(names(centre, [64, 4097]), ['neg+mean+sub']);
  });

  it('is a sum over a middle dim, both parts of a cat, and a gather that follows other work', () => {
    assert.deepEqual(
      names((x) => x.exp().sum(1), [3, 64, 16]),
      ['exp+sum'],
    );
    const joined = (x) => ft.cat([x.neg(), x.exp()], 1);
    assert.deepEqual(names(joined, [4, 8]), ['neg+exp+cat+cat']);
    const ids = ft.zeros([4, 1], { dtype: 'int32' });
    assert.deepEqual(
      names((x) => x.exp().gather(1, ids).neg(), [4, 8]),
      ['exp+takeAlong+neg'],
    );
    assert.deepEqual(
      names((x) => x.gather(1, ids).neg(), [4, 8]),
      ['takeAlong', 'neg'],
    );
  });

  it('stores between the passes only what is dearer to compute again', () => {
    for (const [name, stored] of Object.entries({
      handWrittenNorm: ['bfloat16'],
      modulatedNorm: ['bfloat16'],
      swiglu: ['bfloat16'],
      flowLoss: ['bfloat16'],
      logprobs: [],
      entropy: [],
    })) {
      const { stores } = planOf(ft.compile(patternStep(name, {}, { dtype: 'bfloat16' })));
      assert.deepEqual(stores[0], stored, name);
    }
  });

  it('is never computed again from an input that has changed', () => {
    const stores = (change) =>
      planFor(
        (x) => {
          const wide = x.exp();
          const product = wide.neg().matmul(x);
          change(x);
          return wide.mul(product);
        },
        [[4, 4]],
      ).stores[0];
    assert.equal(stores(() => {}).length, 1);
    assert.equal(stores((x) => x.transpose(0, 1).narrow(0, 0, 1).zero_()).length, 2);
  });

  it("is, in a GPT's step, the norms with their neighbours and the products with theirs", () => {
    const { names } = gptPlan();
    for (const expected of [
      'add+layerNorm+cast',
      'linear+geluTanh',
      'matmul+cast',
      'geluTanh+geluTanhBackward+sum+cast',
      'cast+normBackward+add+cast+sum+cast',
    ])
      assert.ok(names.includes(expected), `${expected} is not among ${names}`);
    assert.ok(!names.some((name) => name.split('+').includes('cat')), `${names}`);
  });

  it('has the same code for other sizes and numbers, unless dynamic is false', () => {
    const textsOf = ({ sources }) => sources.map(({ text }) => text);
    for (const sizes of [{ batch: 2 }, { length: 37 }, { batch: 128, length: 2 }, { width: 24 }])
      assert.deepEqual(textsOf(gptPlan(sizes)), textsOf(gptPlan()));
    const chain = (length, options) =>
      textsOf(planFor((x) => x.mul(length).exp(), [[length]], options));
    assert.deepEqual(chain(5), chain(16));
    assert.notDeepEqual(chain(5, { dynamic: false }), chain(16, { dynamic: false }));
  });

  it('is put in an order that changes no result', () => {
    for (const smooth of [false, true]) {
      const outcome = (wrap) => outcomeOf(seedsTo(60), smooth, [2, 3, 5], 'cpu', wrap).flat();
      const actual = inFusedOrder(() => outcome(ft.compile));
      outcome(eagerly).forEach((expected, i) => assertSame(actual[i], expected));
    }
    const losses = (wrap) => {
      ft.manualSeed(0);
      const [step, args] = gptStep('cpu', TINY_GPT);
      const run = wrap(step);
      return [1, 2, 3].map(() => run(...args).item());
    };
    assert.deepEqual(
      inFusedOrder(() => losses(ft.compile)),
      losses(eagerly),
    );
  });
});

withCompiler('generated source', () => {
  it('compiles for the oldest chip and for Hopper', () => {
    const sources = everyPrimitiveSources();
    assert.equal(sources.length, 2);
    for (const architecture of ['sm_75', 'sm_90']) {
      for (const { image } of modulesOf(sources, { backend: 'cuda', architecture }))
        assert.equal(Buffer.from(image).toString('latin1', 1, 4), 'ELF');
    }
  });
});

onGpu('fused kernels', (device) => {
  const SHAPES = [
    [2, 3, 5],
    [3, 50, 24],
    [2, 5, 264],
    [3, 7, 1001],
    [2, 2, 4096],
    [2, 2, 4104],
    [2, 32, 4104],
    [4, 16, 4099],
    [5, 700, 8],
  ];

  for (const smooth of [false, true]) {
    it(smooth ? 'agree with eager, gradients too' : "keep eager's bits where no sum rounds", () => {
      const seeds = seedsTo(smooth ? 12 : 40);
      for (const shape of SHAPES) {
        ft.scope(() => {
          const [expected, actual] = [eagerly, ft.compile].map((wrap) =>
            outcomeOf(seeds, smooth, shape, device, wrap),
          );
          expected.forEach((tensors, i) =>
            tensors.forEach((tensor, j) => {
              const label = `seed ${seeds[i]}, [${shape}], result ${j}`;
              if (!smooth) return assertSame(actual[i][j], tensor, label);
              const error = relativeError(actual[i][j], tensor);
              assert.ok(error < 32 * 2 ** -23, `${label}: ${error}`);
            }),
          );
        });
      }
    });
  }

  it("agree with eager on the benchmark's patterns, in both passes", () => {
    for (const name of Object.keys(patternsOf(SIZES))) {
      for (const sizes of [{}, { length: 300, width: 1028, vocabulary: 9001 }])
        for (const dtype of ['float32', 'bfloat16'])
          ft.scope(() => assertPatternAgrees(name, sizes, { dtype, device }));
    }
  });

  it("divide by one number for a row with eager's bits, at every magnitude", () => {
    ft.manualSeed(1);
    const scaled = (shape, most) =>
      ft
        .randn(shape, { device })
        .mul(ft.randint(-most, most, [shape[0], 1], { device }).to('float32').exp());
    const divide = (x, by) => x.div(by).neg();
    for (const most of [1, 30, 100]) {
      const [x, by] = [scaled([4096, 1024], most), scaled([4096, 1], most)];
      [0, -0, NaN, Infinity].forEach(
        (value, i) => (x.select(0, i).select(0, 3).fill_(value), by.select(0, 4 + i).fill_(value)),
      );
      const [actual, expected] = [ft.compile(divide), divide].map((fn) => fn(x, by).dataSync());
      assert.ok(actual.every((value, i) => Object.is(value, expected[i])));
    }
  });

  it("keep eager's bits in 16-bit arithmetic, at every magnitude", () => {
    for (const dtype of ['float16', 'bfloat16']) assertPairsAgree(4096, dtype, device);
  });

  it("gather a table's rows, and report an index outside it", () => {
    for (const [columns, dtype] of [
      [8, 'float32'],
      [13, 'bfloat16'],
      [1032, 'float16'],
      [24, 'int32'],
    ]) {
      const table = ft.randint(-9, 9, [50, columns], { device }).to(dtype);
      const fn = (ids) => ft.embedding(ids, table).mul(2).sum(1);
      const [run, ids] = [ft.compile(fn), ft.randint(0, 50, [300, 4], { device })];
      assertSame(run(ids), fn(ids));
      for (const index of [-1, 50])
        assertFails(() => run(ids.clamp(index, index)).dataSync(), 'INDEX_OUT_OF_RANGE', /than 50/);
    }
  });

  it("report a row's index that is out of range", () => {
    const x = ft.ones([64, 5000], { device });
    for (const index of [-1, 5000]) {
      const ids = ft.full([64, 1], index, { dtype: 'int32', device });
      for (const fn of [() => x.exp().gather(1, ids), () => x.exp().scatter(1, ids, 0)])
        assertFails(() => ft.compile(fn)().dataSync(), 'INDEX_OUT_OF_RANGE', /less than 5000/);
    }
  });

  it('serve an argument wherever it starts, and a new length with no new code', () => {
    const fn = (x) => ft.layerNorm(x.add(1)).mul(x);
    const [run, data] = [ft.compile(fn), sampler(device)([4000])];
    run(data.narrow(0, 0, 128).view([2, 64]));
    const { compiled, cached } = codeCounts;
    for (const [start, rows, columns] of [
      [0, 2, 64],
      [0, 2, 64],
      [1, 2, 64],
      [4, 2, 64],
      [0, 9, 64],
      [3, 7, 333],
    ]) {
      const x = data.narrow(0, start, rows * columns).view([rows, columns]);
      assert.ok(relativeError(run(x), fn(x)) < 2 ** -21);
    }
    assert.deepEqual([codeCounts.compiled, codeCounts.cached], [compiled, cached]);
    assert.ok(
      relativeError(
        ft.compile(fn, { dynamic: false })(data.view([5, 800])),
        fn(data.view([5, 800])),
      ) <
        2 ** -21,
    );
  });

  it("keep a NaN through a product's epilogue, and are within twice eager's error", () => {
    const sample = sampler(device);
    for (const activate of [ft.relu, (x) => ft.gelu(x, { approximate: 'tanh' })]) {
      for (const columns of [64, 13]) {
        const layer = (x, weight, bias) => activate(ft.linear(x, weight, bias));
        const args = [[50, 32], [columns, 32], [columns]].map((shape) =>
          sample(shape, { dtype: 'bfloat16', low: -0.5, high: 0.5 }),
        );
        const exact = layer(...args.map((x) => x.to('float32')));
        const [eager, fused] = [layer, ft.compile(layer)].map((fn) =>
          relativeError(fn(...args), exact),
        );
        assert.ok(fused <= 2 * eager, `${fused} against ${eager}`);
        args[0].select(0, 0).fill_(NaN);
        assert.ok(
          ft
            .compile(layer)(...args)
            .select(0, 0)
            .dataSync()
            .every(Number.isNaN),
        );
      }
    }
  });

  it('take epilogues on products of any size and alignment', () => {
    const layer = (x, weight, bias) => {
      const hidden = ft.linear(x, weight, bias);
      const wide = [x.matmul(x.transpose(0, 1)), x.unsqueeze(1).matmul(x.unsqueeze(2))];
      return [
        ft.gelu(hidden, { approximate: 'tanh' }),
        hidden,
        ft.relu(ft.linear(x, weight)),
        ...wide.map((product) => product.to('float32')),
      ];
    };
    const [sample, run] = [sampler(device), ft.compile(layer)];
    for (const [rows, inner, columns] of [
      [1, 1, 8],
      [1, 64, 64],
      [7, 13, 24],
      [130, 33, 5],
      [9, 4100, 8],
    ]) {
      for (const layout of ['dense', 'misaligned', 'transposed']) {
        for (const dtype of ['bfloat16', 'float16']) {
          const args = [[rows, inner], [columns, inner], [columns]].map((shape) =>
            sample(shape, { dtype, layout, low: 0, high: 1 }),
          );
          const expected = layer(...args);
          run(...args).forEach((result, i) =>
            assert.ok(
              relativeError(result, expected[i]) < 2 ** -7,
              `${[rows, inner, columns, layout, dtype, i]}`,
            ),
          );
        }
      }
    }
  });

  it("train a GPT as eager mode does, and under setDeterministic keep eager's bits", () => {
    const losses = (wrap) => {
      ft.manualSeed(0);
      const [step, args] = gptStep(device, { ...TINY_GPT, length: 200 });
      const run = wrap(step);
      return ft.stack([1, 2, 3, 4, 5].map(() => run(...args).detach()));
    };
    assert.ok(relativeError(losses(ft.compile), losses(eagerly)) < 2 ** -9);
    ft.setDeterministic(true);
    try {
      assertSame(losses(ft.compile), losses(eagerly));
    } finally {
      ft.setDeterministic(false);
    }
  });

  it('give way to the unfused ones without the run-time compiler, with one warning', () => {
    const run = async (ft, device) => {
      const warnings = [];
      process.on('warning', ({ message }) => warnings.push(message));
      const results = [(x) => x.add(1).mul(3), (x) => x.neg().abs()].map((fn) =>
        ft
          .compile(fn)(ft.ones([2], { device }))
          .toArray(),
      );
      await new Promise(setImmediate);
      return { results, warnings };
    };
    const { results, warnings } = inChild(run, [device], {
      env: { FLASHTRACE_NVRTC: 'absent.so', FLASHTRACE_HIPRTC: 'absent.so' },
    });
    assert.deepEqual(results.flat(), [6, 6, 1, 1]);
    assert.equal(warnings.length, 1);
    assert.match(warnings[0], /unfused.*(NV|hip)RTC could not be loaded/);
  });
});
