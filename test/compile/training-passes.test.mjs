// The passes that only a whole training step gives room for.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice, onGpu } from '../support/devices.mjs';
import { inBlocksOf, inFusedOrder, planOf } from '../support/fusion.mjs';
import { assertSame, relativeError } from '../support/numbers.mjs';
import { kernelsOf } from './support.mjs';

function leavesOf(shapes, options) {
  ft.manualSeed(1);
  return shapes.map((shape) => ft.randn(shape, { ...options, requiresGrad: true }));
}

onEachDevice("a step's gradients", (device) => {
  it('lend their memory to activations until they are written, and change no result', () => {
    const [x, ...weights] = leavesOf(Array(9).fill([512, 512]), { device });
    const step = () =>
      ft.grad(weights.reduce((y, w) => y.matmul(w).mul(0.05).tanh(), x).sum(), weights);
    const allocated = () => ft.memoryStats(device).allocatedBytes;
    const [expected, run] = [ft.scope(step), ft.compile(step)];
    const before = allocated();
    for (let call = 0; call < 3; call++)
      ft.scope(() =>
        run().forEach((grad, i) => assert.ok(relativeError(grad, expected[i]) < 1e-5)),
      );
    // Each of the eight layers keeps 1 MiB for the backward pass.
    assert.ok(allocated() - before < 7 * 2 ** 20, `${allocated() - before} bytes`);
  });
});

onEachDevice("an embedding's gradient", (device) => {
  const idsOf = (count) => ft.randint(0, 6, [count], { device });

  it("is added to the rows of a tied output layer's, or of an earlier batch's", () => {
    for (const [count, width] of [
      [5, 3],
      [4100, 8],
      [9, 264],
    ]) {
      const [[table], [twin], ids] = [0, 1]
        .map(() => leavesOf([[7, width]], { device }))
        .concat(idsOf(count));
      const tied = (weight) =>
        ft.grad(ft.linear(ft.embedding(ids, weight), weight).sum(), [weight]);
      assert.ok(relativeError(ft.compile(tied)(table)[0], tied(table)[0]) < 1e-6);
      assert.ok(kernelsOf(tied, table).includes('scatterSum+add'));

      const add = (weight) => ft.embedding(ids, weight).square().sum().backward();
      const run = ft.compile(add);
      for (let call = 0; call < 3; call++) (run(table), add(twin));
      assertSame(table.grad, twin.grad);
      assert.ok(kernelsOf(add, table).includes('scatterSum+add'));
    }
  });

  it('leaves alone another gradient that is still wanted', () => {
    const [[table, other], ids] = [
      leavesOf(
        [
          [7, 4],
          [7, 4],
        ],
        { device },
      ),
      idsOf(5),
    ];
    const step = () => {
      const held = other.detach().exp();
      return [held, held.add(ft.grad(ft.embedding(ids, table).sum(), [table])[0])];
    };
    const expected = step();
    ft.compile(step)().forEach((actual, i) => assertSame(actual, expected[i]));
  });
});

onEachDevice('an activation whose derivative reads its inputs', (device) => {
  const LAYERS = 8;

  function stepWith(norm, change = () => {}) {
    const shapes = [[6, 16], [16], [16], ...Array(3 * LAYERS).fill([16, 16])];
    const [input, gain, shift, ...weights] = leavesOf(shapes, { device });
    const layer = (x, i) => {
      const [normed, [gate, up, down]] = [norm(x, gain, shift), weights.slice(3 * i)];
      const hidden = ft.silu(ft.linear(normed, gate)).mul(ft.linear(normed, up));
      return x.add(ft.linear(hidden, down).mul(0.01));
    };
    return () => {
      const loss = ft.autocast('bfloat16', () =>
        [...Array(LAYERS).keys()].reduce(layer, input).sum(),
      );
      change(shift);
      return ft.grad(loss, weights);
    };
  }
  const NORMS = [
    (x, weight) => ft.rmsNorm(x, [16], { weight }),
    (x, weight, bias) => ft.layerNorm(x, [16], { weight, bias }),
  ];

  it("is computed again in that derivative's kernel, and gives the same gradients", () => {
    for (const step of NORMS.map((norm) => stepWith(norm))) {
      const expected = step();
      const actual = device === 'cpu' ? inFusedOrder(ft.compile(step)) : ft.compile(step)();
      actual.forEach((grad, i) => assert.ok(relativeError(grad, expected[i]) < 2 ** -6, `${i}`));
      const names = device === 'cpu' ? planOf(ft.compile(step)).names : kernelsOf(step);
      for (const pattern of [/^silu\+mul\+.*siluBackward/, /mul\+mul\+.*normBackward/])
        assert.ok(names.filter((name) => pattern.test(name)).length >= LAYERS / 2, `${names}`);
    }
  });

  if (device === 'cpu')
    it('is kept if something that it read has changed since', () => {
      const step = stepWith(NORMS[1], (shift) => shift.detach().zero_());
      assert.ok(!planOf(ft.compile(step)).names.some((name) => name.includes('sub')));
    });
});

onGpu("a grouped product's float32 weights", (device) => {
  it('get their gradient from the product itself', () => {
    for (const [rows, k, n] of [
      [70, 24, 40],
      [300, 130, 263],
      [2000, 512, 1024],
    ]) {
      const offsets = ft.tensor(
        [0, 3, 3, 9, 20, 33, 50, 64, 65].map((end) => Math.floor((end * rows) / 70)),
        { dtype: 'int32', device },
      );
      const [x, grad] = [k, n].map((size) =>
        ft.randint(-1, 2, [rows, size], { device }).to('float32'),
      );
      const [weights] = leavesOf([[9, k, n]], { device });
      const step = (dtype) =>
        ft.grad(
          ft
            .autocast(dtype, () => ft.groupedMatmul(x, weights, offsets))
            .mul(grad)
            .sum(),
          [weights],
        )[0];
      assertSame(ft.compile(step)('bfloat16'), step('float32'));
      assert.ok(kernelsOf(step, 'bfloat16').includes('groupedOuterSum+cast'));
    }
  });
});

describe('an output layer in blocks of rows', () => {
  const targets = () =>
    ft.tensor(
      [
        [3, 0, -100, 6, 1],
        [2, 2, 5, -100, 4],
      ],
      { dtype: 'int32' },
    );

  /** How many blocks there are, once the results have been seen to agree with eager mode's. */
  function blocksOf(lossOf, learned = (leaves) => leaves.slice(0, 2), bound = 1e-6) {
    const [leaves, wanted] = [leavesOf([[2, 5, 4], [7, 4], [7]]), targets()];
    const step = () => {
      const [loss, ...others] = [lossOf(...leaves, wanted)].flat();
      return [loss, ...others, ...ft.grad(loss, learned(leaves))];
    };
    const expected = step();
    inBlocksOf(3, ft.compile(step)).forEach((actual, i) =>
      assert.ok(relativeError(actual, expected[i]) < bound, `result ${i}`),
    );
    const kernels = inBlocksOf(3, () => kernelsOf(step));
    return kernels.filter((name) => /^crossEntropy\b/.test(name)).length;
  }
  const plain = (x, weight, bias, wanted) => ft.crossEntropy(ft.linear(x, weight, bias), wanted);

  it('gives the loss and any of the gradients, with a short last block and ignored targets', () => {
    for (const learned of [
      undefined,
      (leaves) => leaves,
      ([, , bias]) => [bias],
      ([x]) => [x],
      ([, weight]) => [weight],
    ])
      assert.equal(blocksOf(plain, learned), 3);
    const byMatmul = (x, weight, _, wanted) =>
      ft.crossEntropy(x.matmul(weight.transpose(0, 1).contiguous()), wanted).mul(3);
    assert.equal(blocksOf(byMatmul), 3);
  });

  it("sums a float32 weight's gradient where autocast would cast it to", () => {
    const lowered = (...args) => ft.autocast('bfloat16', () => plain(...args));
    assert.equal(
      blocksOf(lowered, (leaves) => leaves, 2 ** -7),
      3,
    );
  });

  it('stays whole where the logits are wanted, or the gradient needs the losses', () => {
    const keeping = (x, weight, _, wanted) => {
      const logits = ft.linear(x, weight);
      return [ft.crossEntropy(logits, wanted), logits];
    };
    assert.equal(blocksOf(keeping), 1);
    assert.equal(
      blocksOf((...args) => plain(...args).square()),
      1,
    );
  });
});

onGpu('a large output layer', (device) => {
  it('never holds its whole logits, and is as accurate as eager mode', () => {
    const [rows, width, classes] = [16384, 1024, 32768];
    const [x, weight, bias] = leavesOf([[rows, width], [classes, width], [classes]], { device });
    const targets = ft.randint(0, classes, [rows], { device });
    const step = (dtype) => () => {
      const loss = ft.autocast(dtype, () =>
        ft.crossEntropy(ft.linear(x, weight.mul(0.05), bias), targets),
      );
      return [loss, ...ft.grad(loss, [x, weight, bias])];
    };
    const [exact, eager] = ['float32', 'bfloat16'].map((dtype) => ft.scope(step(dtype)));
    const actual = ft.compile(step('bfloat16'), { memoryBudget: 1.5 * rows * classes })();
    const errorOf = (result, i) => result.sub(exact[i]).norm().div(exact[i].norm()).item();
    actual.forEach((result, i) =>
      assert.ok(errorOf(result, i) < 1.2 * errorOf(eager[i], i) + 1e-6),
    );
  });
});
