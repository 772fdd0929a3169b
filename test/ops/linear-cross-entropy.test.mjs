import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { inFusedOrder } from '../support/fusion.mjs';
import { relativeError } from '../support/numbers.mjs';

function apart(hidden, weight, targets, { softcap, ...options } = {}) {
  const logits = ft.linear(hidden, weight);
  return ft.crossEntropy(
    softcap ? logits.div(softcap).tanh().mul(softcap) : logits,
    targets,
    options,
  );
}

function assertNear(actual, expected, bound, label) {
  actual.forEach((tensor, i) => {
    assert.deepEqual([tensor.shape, tensor.dtype], [expected[i].shape, expected[i].dtype], label);
    const error = relativeError(tensor, expected[i]);
    assert.ok(error <= bound, `${label}: result ${i} is off by ${error}`);
  });
}

onEachDevice('linearCrossEntropy', (device) => {
  /** A fifth of the targets are `ignored`. */
  function problem(shape, classes, ignored = -100) {
    ft.manualSeed(classes);
    const leaf = (sizes) => Object.assign(ft.randn(sizes, { device }), { requiresGrad: true });
    const targets = ft.randint(0, classes, shape, { device });
    const isIgnored = ft.rand(shape, { device }).lt(0.2);
    return [leaf([...shape, 8]), leaf([classes, 8]), targets.maskedFill(isIgnored, ignored)];
  }

  /** Each row's loss gets a gradient of its own. */
  const bothPasses = (lossOf, options) => (hidden, weight, targets) => {
    const loss = lossOf(hidden, weight, targets, options);
    const factors = ft.arange(loss.numel(), { device }).view(loss.shape).add(2);
    return [loss.detach(), ...ft.grad(loss.mul(factors).sum(), [hidden, weight])];
  };

  for (const classes of [5, 128, 300]) {
    it(`gives what the two ops do, with any options, eager and compiled, on ${classes} classes`, () => {
      const weight = ft.rand([classes], { device });
      const all = { weight, labelSmoothing: 0.1, softcap: 3, ignoreIndex: 1, reduction: 'none' };
      const each = Object.entries(all).map(([name, value]) => ({ [name]: value }));
      for (const options of [undefined, { reduction: 'sum' }, ...each, all]) {
        const args = problem([3, 7], classes, options?.ignoreIndex);
        const [fused, expected] = [
          bothPasses(ft.linearCrossEntropy, options),
          bothPasses(apart, options)(...args),
        ];
        const label = Object.keys(options ?? {}).join();
        assertNear(fused(...args), expected, 2e-6, label);
        assertNear(ft.compile(fused, { fullgraph: true })(...args), expected, 2e-6, label);
      }
    });
  }

  it('is as near to float32 under autocast as the two ops are', () => {
    const args = problem([64], 1000);
    const lowered =
      (lossOf) =>
      (...given) =>
        ft.autocast('bfloat16', () => lossOf(...given));
    const [exact, fused, plain] = [apart, lowered(ft.linearCrossEntropy), lowered(apart)].map(
      (lossOf) => bothPasses(lossOf, { reduction: 'none' })(...args),
    );
    exact.forEach((tensor, i) => {
      const bound = 1.2 * relativeError(plain[i], tensor);
      assertNear([fused[i]], [tensor], bound, 'bfloat16');
    });
  });

  it('keeps the log of the sum at equal logits of 4e8', () => {
    const [hidden, weight] = [1, 400].map((rows) =>
      ft.full([rows, 1], 2e4, { device, requiresGrad: true }),
    );
    const args = [hidden, weight, ft.tensor([200], { dtype: 'int32', device })];
    const [loss, , dWeight] = bothPasses(ft.linearCrossEntropy)(...args);
    assert.ok(Math.abs(loss.item() - Math.log(400)) < 1e-5);
    assert.ok(Math.abs(dWeight.at(0, 0).item() - (2 * 2e4) / 400) < 1e-3);
  });

  it('has second derivatives, a forward mode, and the same gradients under checkpoint', () => {
    const [hidden, weight, targets] = problem([6], 300);
    const [fused, expected] = [ft.linearCrossEntropy, apart].map((lossOf) => {
      // The rows come from the weight, as with tied embeddings.
      const of = (h, w) => lossOf(h.add(w.narrow(0, 0, 6)), w, targets, { softcap: 5 });
      const [first] = ft.grad(of(hidden, weight), weight, { createGraph: true });
      const [, tangent] = ft.jvp(
        of,
        [hidden, weight],
        [hidden.detach().sin(), weight.detach().cos()],
      );
      return [
        ...ft.grad(first.square().sum(), [hidden, weight]),
        tangent,
        ...ft.grad(ft.checkpoint(of, hidden, weight), [hidden, weight]),
      ];
    });
    assertNear(fused, expected, 1e-5, 'derivatives');
  });

  it('takes no rows, a single one, and a frozen weight', () => {
    const [empty, weight, none] = problem([0], 300);
    const [loss, , dWeight] = bothPasses(ft.linearCrossEntropy, { reduction: 'sum' })(
      empty,
      weight,
      none,
    );
    assert.deepEqual([loss.item(), dWeight.abs().max().item()], [0, 0]);
    const [hidden, , target] = problem([], 300);
    const [fused, expected] = [ft.linearCrossEntropy, apart].map((lossOf) =>
      ft.grad(lossOf(hidden, weight.detach(), target.clamp(0, 299)), hidden),
    );
    assertNear(fused, expected, 2e-6, 'one row');
  });

  it('holds less than a quarter of the logits, eager and compiled', () => {
    const [rows, classes] = [512, 16384];
    const [args, passes] = [problem([rows], classes), bothPasses(ft.linearCrossEntropy)];
    const reordered = (...given) => inFusedOrder(() => ft.compile(passes)(...given));
    for (const run of [passes, ft.compile(passes), ...(device === 'cpu' ? [reordered] : [])]) {
      ft.resetPeakMemoryStats(device);
      const before = ft.memoryStats(device).peakBytes;
      ft.scope(() => void run(...args));
      const used = ft.memoryStats(device).peakBytes - before;
      assert.ok(used < (rows * classes * 4) / 4, `it took ${used} bytes`);
    }
  });

  it('reports a target that is out of range, and refuses operands that do not fit', () => {
    const [hidden, weight, targets] = problem([2], 300);
    const call =
      (...args) =>
      () =>
        ft.linearCrossEntropy(...args).item();
    for (const target of [-1, 300])
      assertFails(
        call(hidden, weight, ft.fullLike(targets, target)),
        'INDEX_OUT_OF_RANGE',
        new RegExp(`${target}`),
      );
    assertFails(
      call(hidden, weight.narrow(1, 0, 4), targets),
      'SHAPE_MISMATCH',
      /hidden .*\[\.\.\., 4\]/,
    );
    assertFails(call(hidden, weight, targets.narrow(0, 0, 1)), 'SHAPE_MISMATCH', /targets/);
    assertFails(call(hidden, weight.to('float16'), targets), 'DTYPE_MISMATCH', /hidden/);
    assertFails(call(hidden, weight, targets.to('float32')), 'DTYPE_MISMATCH', /targets/);
  });
});
