import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { addonCalls } from '../support/addon.mjs';
import { customOp } from '../support/custom-ops.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSame, valuesOf } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';
import { assertLikeEager, deterministically } from './support.mjs';

onEachDevice('gradients and compile', (device) => {
  deterministically();

  const leaf = (values) => ft.tensor(values, { device, requiresGrad: true });
  const constant = (values) => ft.tensor(values, { device });

  describe('with backward inside', () => {
    it('accumulate across calls, and with eager passes between them', () => {
      const weight = leaf([1, 1]);
      const pass = (x) => weight.mul(x).sum().backward();
      const compiled = ft.compile(pass);
      for (let round = 1; round <= 3; round++) {
        weight.grad = null;
        for (const run of [compiled, compiled, pass, compiled]) run(constant([round, 2]));
        assert.deepEqual(weight.grad.toArray(), [4 * round, 8]);
      }
      assert.equal(compiled.stats.traces, 2);
    });

    it('feed a separately compiled optimizer step', () => {
      const [expected, actual] = [(fn) => fn, ft.compile].map((wrap) => {
        const weight = leaf([1, -2, 3]);
        const optimizer = new ft.optim.AdamW([weight], { lr: 0.1 });
        const pass = wrap((x) => weight.mul(x).pow(2).sum().backward());
        const update = wrap(() => {
          const norm = ft.optim.clipGradNorm([weight], 1);
          optimizer.step();
          optimizer.zeroGrad();
          return norm;
        });
        const sample = sampler(device);
        const norms = [1, 3, 2, 2].map((count) => {
          for (let i = 0; i < count; i++) pass(sample([3]));
          return update();
        });
        assert.equal(weight.grad, null);
        return ft.cat([weight, ft.stack(norms)]);
      });
      assertSame(actual, expected);
    });

    it('never overwrite a gradient that the caller has seen', () => {
      const weight = leaf([1]);
      const step = ft.compile((x, returns) => {
        weight.grad = null;
        weight.mul(x).backward();
        return returns ? weight.grad : null;
      });
      const read = [1, 2, 3].map((value) => (step(constant([value]), false), weight.grad));
      const returned = [4, 5, 6].map((value) => step(constant([value]), true));
      assert.deepEqual(ft.cat([...read, ...returned]).toArray(), [1, 2, 3, 4, 5, 6]);
    });

    it('reach whichever leaf is passed', () => {
      const pass = ft.compile((x) => x.pow(2).sum().backward());
      const [a, b] = [leaf([1]), leaf([5])];
      for (const x of [a, b, a]) pass(x);
      assert.deepEqual([a.grad.item(), b.grad.item()], [4, 10]);
    });

    it('treat an argument that is also captured as one tensor', () => {
      const weight = leaf([3]);
      const pass = ft.compile((x) => x.mul(weight).backward());
      const slope = ft.compile((x) => ft.grad(x.mul(weight), [x, weight]));
      pass(weight);
      assert.equal(weight.grad.item(), 6);
      assert.deepEqual(slope(weight).map(valuesOf), [[6], [6]]);
      assert.deepEqual(slope(leaf([5])).map(valuesOf), [[3], [5]]);
    });

    it('notice a saved argument that is changed under its captured name', () => {
      const weight = leaf([3]);
      const pass = ft.compile((x) => {
        const square = x.mul(x);
        ft.noGrad(() => weight.add_(1));
        square.backward();
      });
      assertFails(() => pass(weight), 'AUTOGRAD', /changed in place/);
    });

    it('go on through a tensor that was computed outside', () => {
      const [x, pass] = [leaf([1]), ft.compile((value) => value.sum().backward())];
      for (const factor of [2, 3, 4]) pass(x.mul(factor));
      assert.equal(x.grad.item(), 9);
    });

    it('tell apart histories that differ only in what has a gradient, or in their links', () => {
      const passes = [
        (a, b) => a.sub(b.detach()),
        (a, b) => a.detach().sub(b),
        (a, b) => a.sub(b),
        (a, b) => b.sub(a),
        (a) => a.sub(a),
      ];
      assertLikeEager((wrap) => {
        const [a, b] = [leaf([1, 2]), leaf([3, 5])];
        const run = wrap((pass) => {
          a.grad = b.grad = null;
          pass(a, b).exp().sum().backward();
          return [a.grad, b.grad];
        });
        return [...passes, ...passes].map((pass) => run(pass));
      });
    });

    it("call a custom op's derivative each time", () => {
      let gain = 0;
      const op = customOp({ backward: (grad) => ({ x: grad.mul(++gain) }) });
      const slope = ft.compile((x) => ft.grad(op(x), x)[0]);
      assert.deepEqual(
        [0, 1, 2, 3].map(() => slope(leaf([1])).item()),
        [1, 2, 3, 4],
      );
    });

    it('invalidate an eager history that read what the graph changes', () => {
      const weight = leaf([2]);
      const nudge = ft.compile(() => void ft.noGrad(() => weight.add_(1)));
      nudge();
      const square = weight.mul(weight);
      nudge();
      assertFails(() => square.backward(), 'AUTOGRAD', /changed in place/);
    });
  });

  describe('with backward outside', () => {
    it('keep several calls outstanding, each with its own dropout mask', () => {
      const [expected, actual] = [(fn) => fn, ft.compile].map((wrap) => {
        ft.manualSeed(5);
        const sample = sampler(device);
        const weight = sample([16], { requiresGrad: true });
        const forward = wrap((x) => ft.dropout(x.mul(weight).tanh(), { p: 0.5 }).exp());
        const inputs = [0, 1, 2, 3].map(() => sample([16], { requiresGrad: true }));
        const outputs = inputs.map((x) => forward(x.mul(2)));
        for (const i of [2, 0, 3, 1]) outputs[i].sum().backward();
        return ft.stack([weight, ...inputs].map(({ grad }) => grad));
      });
      assertSame(actual, expected);
    });

    it('chain calls of one function', () => {
      const square = ft.compile((x) => x.mul(x));
      const x = leaf([2]);
      square(square(square(x))).backward();
      assert.equal(x.grad.item(), 8 * 2 ** 7);
    });

    it('replay the backward pass with one call into the addon', () => {
      const forward = ft.compile((x) => x.sin().exp().mul(x));
      const [x, gradOutputs] = [leaf([1, 2]), constant([1, 1])];
      ft.grad(forward(x), x, { gradOutputs });
      const out = forward(x);
      const calls = addonCalls(device, () => ft.grad(out, x, { gradOutputs }));
      assert.deepEqual(
        calls.filter((name) => name !== 'release'),
        ['runProgram'],
      );
    });

    it('follow only the results that are used', () => {
      const forward = ft.compile((x, y) => [x.mul(3), y.log(), x.detach(), x.argmax()]);
      const [x, y] = [leaf([1]), leaf([0])];
      const results = forward(x, y);
      assert.deepEqual(
        results.map(({ requiresGrad }) => requiresGrad),
        [true, true, false, false],
      );
      results[0].backward();
      assert.deepEqual([x.grad.item(), y.grad], [3, null]);
    });

    it('pass through an argument that is returned, passed twice or also captured', () => {
      const weight = leaf([3]);
      const forward = ft.compile((a, b) => [a, a.mul(b).mul(weight)]);
      const [same, cube] = forward(weight, weight);
      same.add(cube).backward();
      assert.equal(weight.grad.item(), 1 + 27);
    });

    it('need retainGraph for a second pass', () => {
      const x = leaf([3]);
      const out = ft.compile((value) => value.mul(value))(x);
      out.backward(null, { retainGraph: true });
      out.backward();
      assert.equal(x.grad.item(), 12);
      assertFails(() => out.backward(), 'AUTOGRAD', /retainGraph/);
    });

    it('notice a change to an argument or a result that was saved', () => {
      const forward = ft.compile((x, factor) => x.mul(factor).exp());
      for (const choose of [(factor) => factor, (_, out) => out]) {
        const factor = constant([2]);
        const out = forward(leaf([1]), factor);
        ft.noGrad(() => choose(factor, out).add_(1));
        assertFails(() => out.backward(), 'AUTOGRAD', /changed in place/);
      }
    });

    it('leave a detached result usable after its memory is rewritten', () => {
      const [out, detached] = ft.compile((x) => {
        const doubled = x.mul(2);
        return [doubled, doubled.detach()];
      })(leaf([1]));
      out.mul_(3);
      assert.equal(detached.add(1).item(), 7);
    });
  });
});

describe('grad inside a compiled function', () => {
  it('follows a path that runs through a history from outside it', () => {
    const weight = ft.full([1], 3, { requiresGrad: true });
    const ofWeight = ft.compile((doubled) => ft.grad(doubled.mul(weight), weight));
    assert.deepEqual(ofWeight(weight.mul(2))[0].toArray(), [12]);
    const ofArgument = ft.compile((doubled) => ft.grad(doubled.mul(weight), doubled));
    assert.deepEqual(ofArgument(weight.mul(2))[0].toArray(), [3]);
  });
});
