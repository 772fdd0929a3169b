// Hopper's own matrix product: which ops become its sums and epilogues, and what it computes.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onHopper } from '../support/devices.mjs';
import { modulesOf, planOf, withCompiler, withOwnProducts } from '../support/fusion.mjs';
import { relativeError } from '../support/numbers.mjs';

const { linear } = ft;
const flipped = (matrix) => matrix.transpose(0, 1).contiguous().transpose(0, 1);

/** Small whole numbers, so that no sum rounds in any order, and every program has eager mode's bits. */
function operandsOf([rows, depth, columns], dtype, device) {
  ft.manualSeed(rows + depth + columns);
  const draw = (shape, share = 1) =>
    ft.randint(-1, 2, shape, { device }).mul(ft.rand(shape, { device }).lt(share)).to(dtype);
  const weight = () => draw([columns, depth], 16 / depth);
  return {
    ...{ x: draw([rows, depth]), y: draw([rows, depth]), w: weight(), v: weight() },
    ...{ low: draw([rows, 8]), up: draw([columns, 8]), other: draw([rows, columns]) },
    ...{ bias: draw([columns]), byRow: draw([rows, 1]), wide: draw([rows, columns]).to('float32') },
    shifted: draw([rows * depth + 1])
      .narrow(0, 1, rows * depth)
      .view([rows, depth]),
    odd: draw([rows * columns + 1])
      .narrow(0, 1, rows * columns)
      .view([rows, columns]),
  };
}

/** Each program, and the kernels that it is to be. */
const PROGRAMS = {
  'an activation that keeps its input': [
    ({ x, w, bias }) => {
      const before = linear(x, w, bias);
      return [before, ft.gelu(before, { approximate: 'tanh' })];
    },
    ['linear+geluTanh'],
  ],
  'a SwiGLU': [
    ({ x, w, v, bias }) => [ft.silu(linear(x, w)).mul(linear(x, v, bias))],
    ['linear+linear+silu+mul'],
  ],
  'a residual in float32, with values for each row and each column': [
    ({ x, w, wide, byRow, bias }) => [linear(x, w).mul(byRow).sub(bias).add(wide)],
    ['linear+mul+sub+add'],
  ],
  'a sum down the columns': [
    ({ x, w, other }) => {
      const gradient = linear(x, w).mul(other);
      return [gradient, gradient.to('float32').sum(0)];
    },
    ['linear+mul+cast+sum'],
  ],
  'a low-rank adapter': [
    ({ x, w, low, up, bias }) => [linear(x, w, bias).add(linear(low, up))],
    ['linear+linear+add'],
  ],
  'two sums with adapters of their own': [
    ({ x, w, v, low, up }) => {
      const [gate, value] = [linear(x, w).add(linear(low, up)), linear(x, v)];
      return [gate.mul(value), value];
    },
    ['linear+linear+add+linear+mul'],
  ],
  'two products with no operand in common': [
    ({ x, y, w, v }) => [linear(x, w).maximum(linear(y, v))],
    ['linear+linear+maximum'],
  ],
  'products of one input, each with its own width and epilogue': [
    ({ x, w, v, bias, other }) => [
      linear(x, w, bias).mul(other).to('float32').sum(0),
      linear(x, v.narrow(0, 0, 8)),
      linear(x, v).neg(),
    ],
    ['linear+mul+cast+sum+linear+linear+neg'],
  ],
  'operands that are not aligned': [
    ({ shifted, w, odd }) => [linear(shifted, w).mul(odd)],
    ['linear+mul'],
  ],
  'a change in place': [
    ({ x, w, wide }) => [wide.add_(linear(x, w).to('float32')).clone()],
    ['linear+cast+add_+cast'],
  ],
};

const planFor = (fn, dtype = 'bfloat16') => {
  const operands = operandsOf([24, 16, 32], dtype, 'cpu');
  return withOwnProducts(() => planOf(() => ft.compile(fn)(operands), 2));
};

/** A projection to heads and its rotary embedding, with a row of angles for each position or token. */
function rotation([batch, length, heads, dims], isShared, device, options) {
  const { x, w, bias } = operandsOf([batch * length, 40, heads * dims], 'bfloat16', device);
  const angles = ft.randn([...(isShared ? [] : [batch]), length, dims / 2], { device });
  const [cos, sin] = [angles.cos(), angles.sin()];
  return () => ft.rotary(linear(x, w, bias).view([batch, length, heads, dims]), cos, sin, options);
}

/** With whether the sequences share their angles. */
const ROTATIONS = [
  [[2, 128, 5, 64], true],
  [[3, 77, 3, 128], false],
  [[1, 301, 9, 16], true],
  [[2, 256, 2, 256], true],
];

const rotationPlan = (shape, isShared, options) =>
  withOwnProducts(() => planOf(ft.compile(rotation(shape, isShared, 'cpu', options)), 2));

/** A residual sum after a product, its RMS norm, and products of that. */
function normed([rows, depth, columns], device, { dtype = 'bfloat16', gain = 1 } = {}) {
  ft.manualSeed(rows);
  const draw = (...shape) => ft.randn(shape, { device });
  const [x, w, gains, bias] = [draw(rows, depth), draw(columns, depth), draw(columns), draw(48)];
  const residual = draw(rows, columns).mul(draw(rows, 1).exp()).mul(gain);
  const [gate, up, other] = [48, 48, 264].map((width) => draw(width, columns).mul(columns ** -0.5));
  return (as = dtype) =>
    ft.autocast(as, () => {
      const sum = residual.add(linear(x, w));
      const y = ft.rmsNorm(sum, columns, { weight: gains });
      return [sum, ft.silu(linear(y, gate, bias)).mul(linear(y, up)), linear(y, other)];
    });
}

const normedPlan = (options) =>
  withOwnProducts(() => planOf(ft.compile(normed([136, 16, 32], 'cpu', options)), 2));

describe("the plan for Hopper's own product", () => {
  it('takes on a rotary embedding where each tile has whole heads of one sequence', () => {
    for (const each of ROTATIONS)
      assert.deepEqual(rotationPlan(...each).names, ['linear+rotatePairs']);
    for (const each of [
      [[2, 100, 2, 64], true],
      [[2, 128, 2, 96], true],
      [...ROTATIONS[0], { interleaved: true }],
    ])
      assert.deepEqual(rotationPlan(...each).names, ['linear', 'rotatePairs']);
  });

  for (const [name, [fn, kernels]] of Object.entries(PROGRAMS))
    it(`is one kernel for ${name}`, () => assert.deepEqual(planFor(fn).names, kernels));

  it('leaves products apart if one needs the result of another, or their input changes between them', () => {
    const chained = ({ x, w, v }) => linear(x, v, linear(x, w).neg().select(0, 0)).neg();
    assert.deepEqual(planFor(chained).names, ['linear+neg', 'linear+neg']);
    const changing = ({ x, w, v }) => [linear(x, w).neg(), linear(x.copy_(x.cumsum(1)), v).neg()];
    assert.equal(planFor(changing).names[0], 'linear+neg');
  });

  it("takes on an RMS norm's statistic in bfloat16, where only products read the norm", () => {
    const kernels = (options) => normedPlan(options).names.filter((name) => name !== 'cast');
    assert.deepEqual(kernels(), ['linear+add+rmsNorm+mul', 'linear+linear+silu+mul', 'linear']);
    assert.ok(kernels({ dtype: 'float16' }).includes('add+rmsNorm+cast'));
    const kept = ({ x, w, other }) => {
      const y = ft.rmsNorm(other.add(linear(x, w)));
      return [y, y.matmul(w)];
    };
    assert.deepEqual(planFor(kept).names, ['linear', 'add+rmsNorm', 'matmul']);
  });

  it('adds up the casts of products only in bfloat16, which cannot overflow sooner', () => {
    const fn = ({ x, y, w, v }) => linear(x, w).to('float32').add(linear(y, v).to('float32'));
    const passesIn = (dtype) =>
      /Product<\w+, Epilogue, (\d)/.exec(planFor(fn, dtype).sources[0].text)[1];
    assert.deepEqual(['bfloat16', 'float16'].map(passesIn), ['1', '2']);
  });

  it('leaves a product where it is if an operand changes, or its result is read meanwhile', () => {
    const changing = ({ x, y, w, v }) => {
      const first = linear(x, w);
      x.add_(x.transpose(0, 1).sum(0).unsqueeze(1));
      return first.add(linear(y, v));
    };
    assert.equal(planFor(changing).names[0], 'linear');
    const reading = ({ x, w, other }) => {
      const first = linear(x, w);
      return first.mul(first.cumsum(1).add(other));
    };
    assert.equal(planFor(reading).names[0], 'linear');
  });

  it("keeps the library's product for small matrices, and for an epilogue that would hold it up", () => {
    const names = (fn, sizes, processors) => {
      const operands = operandsOf(sizes, 'bfloat16', 'cpu');
      return planOf(() => ft.compile(fn)(operands), processors).names;
    };
    const light = ({ x, w, other }) => linear(x, w).mul(other).neg();
    const heavy = ({ x, w }) => linear(x, w).sin().erf().exp().tanh().cos().sigmoid();
    assert.deepEqual(names(light, [512, 512, 512], 2), ['linear+mul+neg']);
    assert.deepEqual(names(light, [512, 512, 512], 132), ['linear', 'mul+neg']);
    assert.deepEqual(names(light, [4, 512, 32768], 2), ['linear', 'mul+neg']);
    const three = ({ x, w, v }) => [w, v, w.narrow(0, 0, 128)].map((weight) => linear(x, weight));
    assert.deepEqual(names(three, [128, 64, 256], 132), ['linear', 'linear', 'linear']);
    assert.deepEqual(names(three, [256, 512, 256], 6), ['linear+linear+linear']);
    assert.equal(names(heavy, [512, 512, 512], 2)[0], 'linear');
  });
});

withCompiler("Hopper's own product, with NVRTC", () => {
  it('compiles', () => {
    const sources = Object.values(PROGRAMS).flatMap(([fn]) => planFor(fn).sources);
    sources.push(...rotationPlan(...ROTATIONS[0]).sources, ...normedPlan().sources);
    for (const { image } of modulesOf(sources, { backend: 'cuda', architecture: 'sm_90' }))
      assert.equal(Buffer.from(image).toString('latin1', 1, 4), 'ELF');
  });
});

onHopper("Hopper's own product", (gpu) => {
  const SIZES = [
    [8, 8, 8],
    [136, 40, 264],
    [1001, 200, 136],
    [2568, 136, 4104],
  ];

  function assertAgrees(fn, sizes, dtype, prepare = (operands) => operands) {
    const label = `[${sizes}] ${dtype}`;
    const fresh = () => prepare(operandsOf(sizes, dtype, gpu));
    const [expected, run] = [fn(fresh()), ft.compile(fn)];
    // The third call replays a captured graph.
    for (let call = 0; call < 3; call++)
      withOwnProducts(() => run(fresh())).forEach((actual, i) =>
        assert.ok(ft.equal(actual, expected[i]), `${label}, result ${i}`),
      );
  }

  for (const [name, [fn]] of Object.entries(PROGRAMS))
    it(`has eager mode's bits for ${name}`, () => {
      SIZES.forEach((sizes, i) =>
        ft.scope(() => assertAgrees(fn, sizes, i % 2 ? 'bfloat16' : 'float16')),
      );
    });

  it("has eager mode's bits for a rotary embedding", () => {
    for (const fn of ROTATIONS.map((each) => rotation(...each, gpu)))
      assert.ok(ft.equal(withOwnProducts(ft.compile(fn)), fn()));
  });

  it('is as accurate as eager mode around an RMS norm, even where the squares overflow', () => {
    for (const [i, sizes] of SIZES.slice(1).entries()) {
      const fn = normed(sizes, gpu, { gain: i === 1 ? 1e22 : 1 });
      const [exact, eager, actual] = [fn('float32'), fn(), withOwnProducts(ft.compile(fn))];
      for (const j of [1, 2])
        assert.ok(relativeError(actual[j], exact[j]) < 1.1 * relativeError(eager[j], exact[j]));
      assert.ok(relativeError(actual[0].div(1e11), eager[0].div(1e11)) < 1e-3);
    }
  });

  it('takes either operand in either layout', () => {
    const [fn] = PROGRAMS['two sums with adapters of their own'];
    for (const names of [
      ['x', 'low'],
      ['w', 'v'],
      ['x', 'w', 'up'],
    ])
      assertAgrees(fn, [264, 136, 392], 'bfloat16', (operands) => ({
        ...operands,
        ...Object.fromEntries(names.map((name) => [name, flipped(operands[name])])),
      }));
  });

  it('is chosen for a large MLP, whose gradients are as accurate as eager ones, and the same on every run', () => {
    ft.manualSeed(1);
    const draw = (shape, scale) => ft.randn(shape, { device: gpu }).mul(scale);
    const leaves = [
      draw([4096, 1024], 1),
      draw([4096, 1024], 0.03),
      draw([4096, 1024], 0.03),
      draw([1024, 4096], 0.02),
    ];
    for (const leaf of leaves) leaf.requiresGrad = true;
    const step = (dtype) => () => {
      const [x, gate, up, down] = leaves;
      const out = ft.autocast(dtype, () =>
        linear(ft.silu(linear(x, gate)).mul(linear(x, up)), down),
      );
      return ft.grad(out.to('float32').square().sum(), leaves);
    };
    assert.ok(ft.explain(step('bfloat16'))().kernelsPerGraph[0].includes('linear+linear+silu+mul'));
    const run = ft.compile(step('bfloat16'));
    const [exact, eager, first, second] = [step('float32'), step('bfloat16'), run, run].map((fn) =>
      fn(),
    );
    first.forEach((actual, i) => {
      assert.ok(ft.equal(second[i], actual));
      assert.ok(relativeError(actual, exact[i]) < 1.1 * relativeError(eager[i], exact[i]));
    });
  });
});
