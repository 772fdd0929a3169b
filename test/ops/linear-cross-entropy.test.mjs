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

onEachDevice('cross-entropy and its gradient in one kernel', (device) => {
  it('gives what the two do, whether all of a row, a half or a part fits shared memory', () => {
    for (const classes of [7, 16384, 16392, 50304, 100000, 128256]) {
      const logits = ft.randn([4, classes], { device, dtype: 'bfloat16' }).mul(3);
      const targets = ft.tensor([0, classes - 1, -100, classes >> 1], { dtype: 'int32', device });
      const [grad, common] = [ft.randn([4], { device }), { targets, ignoreIndex: -100 }];
      const [losses, lse, residuals] = ft.ops.crossEntropy({ logits, ...common });
      const expected = ft.ops.crossEntropyBackward({ logits, grad, lse, residuals, ...common });
      const actual = ft.ops.crossEntropyInPlace({ logits, grad, ...common });
      assertNear(actual.slice(0, 2), [losses, lse], 1e-6, `${classes}`);
      const isNear = logits
        .sub(expected)
        .abs()
        .le(expected.abs().mul(2 ** -7));
      assert.ok(isNear.all().item(), `${classes}`);
    }
  });
});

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

  describe('on enough rows to compute its gradients in the forward pass', () => {
    const [ROWS, CLASSES] = [[2, 2600], 136];
    const productsOf = (fn) =>
      ft
        .profile(fn)
        .rows()
        .filter(({ name }) => /^(linear|matmul|addProduct)$/.test(name))
        .reduce((sum, { calls }) => sum + calls, 0);

    it('gives what the two ops do, in three products for each block', () => {
      const weight = ft.rand([CLASSES], { device });
      for (const options of [undefined, { reduction: 'sum', ignoreIndex: 1 }, { weight }]) {
        const args = problem(ROWS, CLASSES, options?.ignoreIndex);
        const [fused, plain] = [ft.linearCrossEntropy, apart].map((f) => bothPasses(f, options));
        assertNear(fused(...args), plain(...args), 4e-6, 'eager');
        assertNear(
          ft.compile(fused, { fullgraph: true })(...args),
          plain(...args),
          4e-6,
          'compiled',
        );
        assert.equal(
          productsOf(() => fused(...args)),
          3 * 4,
        );
      }
    });

    it('takes either operand frozen, a backward pass outside its graph, and only ignored targets', () => {
      const [hidden, weight, targets] = problem(ROWS, CLASSES);
      for (const pair of [
        [hidden, weight.detach()],
        [hidden.detach(), weight],
        [hidden, weight],
      ])
        for (const wanted of [targets, ft.fullLike(targets, -100)]) {
          const leaves = pair.filter(({ requiresGrad }) => requiresGrad);
          const [expected, ...others] = [
            apart,
            ft.linearCrossEntropy,
            ft.compile(ft.linearCrossEntropy),
          ].map((lossOf) => ft.grad(lossOf(...pair, wanted).mul(3), leaves));
          for (const actual of others) assertNear(actual, expected, 4e-6, 'gradients');
        }
    });

    it('has a second backward pass, and second derivatives', () => {
      const [hidden, weight, targets] = problem(ROWS, CLASSES);
      const [fused, expected] = [ft.linearCrossEntropy, apart].map((lossOf) => {
        const loss = lossOf(hidden, weight, targets);
        const [first] = ft.grad(loss, weight, { createGraph: true });
        return [
          ...[2, 3].flatMap((factor) =>
            ft.grad(loss.mul(factor), [hidden, weight], { retainGraph: true }),
          ),
          ...ft.grad(first.square().sum(), [hidden, weight]),
        ];
      });
      assertNear(fused, expected, 1e-5, 'derivatives');
    });

    it("is as accurate as the two ops under autocast, and rounds a bfloat16 weight's gradient a little more", () => {
      const [hidden, weight, targets] = problem(ROWS, CLASSES);
      const leafIn = (dtype) => (x) =>
        Object.assign(x.detach().to('bfloat16').to(dtype), { requiresGrad: true });
      const exact = bothPasses(apart)(...[hidden, weight].map(leafIn('float32')), targets);
      for (const [dtype, allowed] of [
        ['float32', 1.2],
        ['bfloat16', 2.5],
      ]) {
        const [fused, plain] = [ft.linearCrossEntropy, apart].map((lossOf) =>
          ft.autocast('bfloat16', () =>
            bothPasses(lossOf)(...[hidden, weight].map(leafIn(dtype)), targets),
          ),
        );
        const errorOf = (all, i) => all[i].to('float32').sub(exact[i]).norm().item();
        for (const i of [1, 2])
          assert.ok(errorOf(fused, i) <= allowed * errorOf(plain, i), `${dtype} ${i}`);
      }
    });
  });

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
