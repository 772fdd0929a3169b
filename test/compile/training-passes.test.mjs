// The passes that only a whole training step gives room for.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice, onGpu } from '../support/devices.mjs';
import { inBlocksOf } from '../support/fusion.mjs';
import { assertSame, relativeError } from '../support/numbers.mjs';

const kernelsOf = (fn, ...args) =>
  ft
    .explain(fn)(...args)
    .kernelsPerGraph.flat();
const countOf = (name, kernels) => kernels.filter((kernel) => kernel === name).length;

function leavesOf(shapes, options) {
  ft.manualSeed(1);
  return shapes.map((shape) => ft.randn(shape, { ...options, requiresGrad: true }));
}

onEachDevice('clipping before Adam', (device) => {
  /** Gives the kernels, once the compiled steps have been seen to leave eager mode's weights and gradients. */
  function kernelsWith(finish, { dtype = 'float32', maxNorm = 0.5 } = {}) {
    const [eager, compiled, explained] = [0, 1, 2].map(() => {
      const weights = leavesOf([[40, 8], [13], [5]], { device, dtype });
      const optimizer = new ft.optim.AdamW([
        { params: weights.slice(0, 1) },
        { params: [weights[1]], lr: 0.1 },
      ]);
      const step = () => {
        for (const weight of weights) weight.grad = weight.detach().mul(2);
        return finish(optimizer, weights, () => ft.optim.clipGradNorm(weights, maxNorm));
      };
      return { weights, step };
    });
    const run = ft.compile(compiled.step);
    for (let call = 0; call < 3; call++) {
      assertSame(run(), eager.step());
      eager.weights.forEach((weight, i) => {
        assertSame(compiled.weights[i], weight);
        assertSame(compiled.weights[i].grad, weight.grad);
      });
    }
    return kernelsOf(explained.step);
  }

  it("is part of each group's pass, and still scales a gradient that no group has", () => {
    const plain = (optimizer, _, clip) => [clip(), optimizer.step()][0];
    for (const options of [{}, { dtype: 'bfloat16' }, { maxNorm: 1e9 }]) {
      const kernels = kernelsWith(plain, options);
      assert.deepEqual(
        [countOf('scaleAll+adamStep', kernels), countOf('scaleAll', kernels)],
        [2, 1],
      );
    }
  });

  it('keeps its own pass for a gradient that is read before the step', () => {
    const reading = (optimizer, weights, clip) => {
      const seen = (clip(), weights[0].grad.clone());
      return (optimizer.step(), seen);
    };
    assert.equal(countOf('scaleAll+adamStep', kernelsWith(reading)), 1);
  });
});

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
    return countOf(
      'crossEntropy',
      inBlocksOf(3, () => kernelsOf(step)),
    );
  }
  const plain = (x, weight, bias, wanted) => ft.crossEntropy(ft.linear(x, weight, bias), wanted);

  it('gives the loss and either gradient, with a short last block and ignored targets', () => {
    for (const learned of [undefined, ([x]) => [x], ([, weight]) => [weight]])
      assert.equal(blocksOf(plain, learned), 3);
    const byMatmul = (x, weight, _, wanted) =>
      ft.crossEntropy(x.matmul(weight.transpose(0, 1).contiguous()), wanted).mul(3);
    assert.equal(blocksOf(byMatmul), 3);
  });

  it("sums a float32 weight's gradient where autocast would cast it to", () => {
    const lowered = (...args) => ft.autocast('bfloat16', () => plain(...args));
    assert.equal(blocksOf(lowered, undefined, 2 ** -7), 3);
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
    assert.equal(
      blocksOf(plain, (leaves) => leaves),
      1,
    );
  });
});

onGpu('a large output layer', (device) => {
  it('never holds its whole logits, and is as accurate as eager mode', () => {
    const [rows, width, classes] = [16384, 1024, 32768];
    const [x, weight] = leavesOf(
      [
        [rows, width],
        [classes, width],
      ],
      { device },
    );
    const targets = ft.randint(0, classes, [rows], { device });
    const step = (dtype) => () => {
      const loss = ft.autocast(dtype, () =>
        ft.crossEntropy(ft.linear(x, weight.mul(0.05)), targets),
      );
      return [loss, ...ft.grad(loss, [x, weight])];
    };
    const [exact, eager] = ['float32', 'bfloat16'].map((dtype) => ft.scope(step(dtype)));
    const actual = ft.compile(step('bfloat16'), { memoryBudget: 1.5 * rows * classes })();
    const errorOf = (result, i) => result.sub(exact[i]).norm().div(exact[i].norm()).item();
    actual.forEach((result, i) =>
      assert.ok(errorOf(result, i) < 1.2 * errorOf(eager[i], i) + 1e-6),
    );
  });
});
