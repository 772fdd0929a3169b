// The ways in which tracing compilers are known to fail.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { inChild } from '../support/process.mjs';
import { sampler } from '../support/tensors.mjs';
import { assertLikeEager, deterministically } from './support.mjs';

const layoutOf = ({ shape, strides, dtype }) => ({ shape, strides, dtype });

onEachDevice('a compiled function', (device) => {
  deterministically();

  it("sees fakes with the real tensors' rank, strides, dtype and padding", () => {
    const cuSeqlens = ft.tensor(Int32Array.of(0, 5, 13), { device });
    for (const [shape, options] of [
      [[2, 13, 3, 20], {}],
      [[13, 3, 20], { layout: 'thd', cuSeqlens: { q: cuSeqlens, kv: cuSeqlens } }],
    ]) {
      assertLikeEager((wrap) => {
        const x = sampler(device)(shape, { dtype: 'bfloat16', requiresGrad: true });
        return wrap((q) => {
          const { out, lse } = ft.attentionWithLse(q, q, q, options);
          const made = [out, lse, ...ft.grad([out.sum(), lse.sum()], q)];
          return [made.map(layoutOf), made];
        })(x);
      });
    }
  });

  it('returns what aliases an input as an alias, and nothing else', () => {
    const run = ft.compile((x) => [x, x.contiguous(), x.to(x.dtype), x.clone(), x.add(0)]);
    for (let i = 0; i < 2; i++) {
      const x = ft.zeros([1], { device });
      const results = run(x);
      x.fill_(1);
      assert.deepEqual(ft.cat(results).toArray(), [1, 1, 1, 0, 0]);
    }
  });

  it('keeps a mutation that no result depends on, in its order', () => {
    assertLikeEager((wrap) => {
      const cache = ft.zeros([3], { device });
      const run = wrap((x) => {
        const before = cache.exp();
        cache.add_(x);
        const after = cache.exp();
        cache.narrow(0, 1, 1).zero_();
        return [before, after];
      });
      return [[1, 2].map((value) => run(ft.full([3], value, { device }))), cache];
    });
  });

  it('does not break at the start of a device, a query of it, or logging', () => {
    const firstCall = (ft, device) => {
      const explanation = ft.explain(() => {
        const x = ft.randn([1, 8, 2, 16], { device });
        require('node:util').format(x, ft.bestDevice(), ft.deviceInfo(device), `${x}`);
        return ft.attention(x, x, x, { dropout: 0.1 });
      })();
      return [explanation.graphCount, explanation.graphBreakCount];
    };
    assert.deepEqual(inChild(firstCall, [device]), [1, 0]);
  });

  it("bakes in no learning rate, Adam's step count or seed", () => {
    assertLikeEager((wrap) => {
      const weight = sampler(device)([16], { requiresGrad: true });
      const optimizer = new ft.optim.Adam([weight]);
      const step = wrap(() => {
        optimizer.zeroGrad();
        ft.dropout(weight, { p: 0.5 }).pow(2).sum().backward();
        optimizer.step();
        return weight.clone();
      });
      const weights = [1, 2, 3, 4].map((i) => {
        optimizer.lr = 0.1 / i;
        if (i % 2) ft.manualSeed(i);
        return step();
      });
      assert.equal(step.stats?.traces ?? 1, 1);
      return weights;
    });
  });

  for (const breaks of [false, true]) {
    it(`overwrites no result, and accumulates gradients, ${breaks ? 'with' : 'without'} a break`, () => {
      const weight = ft.ones([1], { device, requiresGrad: true });
      const pass = ft.compile((x) => {
        const loss = weight.mul(x);
        if (breaks) ft.synchronize();
        loss.backward();
        return loss;
      });
      const losses = [1, 2, 3, 4].map((value) => pass(ft.full([1], value, { device })));
      assert.deepEqual([ft.cat(losses).toArray(), weight.grad.item()], [[1, 2, 3, 4], 10]);
    });
  }

  it('compiles nothing for a new length, new mask contents or a new closure', () => {
    assertLikeEager((wrap) => {
      const run = wrap((x, bias, finish) => finish(ft.attention(x, x, x, { bias })));
      const sample = sampler(device);
      const results = [5, 5, 9, 17].map((length, i) =>
        run(sample([1, length, 2, 8]), sample([length, length], { dtype: 'bool' }), (out) =>
          out.mul(i + 2),
        ),
      );
      assert.equal(run.stats?.compiles ?? 1, 1);
      return results;
    });
  });

  it('is not confused with another that has the same text', () => {
    const [twice, thrice] = [2, 3].map((factor) => ft.compile((x) => x.mul(factor)));
    const x = ft.ones([1], { device });
    assert.deepEqual(
      [twice, thrice, twice].map((fn) => fn(x).item()),
      [2, 3, 2],
    );
  });

  it("refuses JavaScript's % on a tensor, and its remainder rounds down", () => {
    const x = ft.tensor(Int32Array.of(-7, -1, 7), { device });
    assertFails(() => ft.compile((value) => value % 3)(x), 'INVALID_ARGUMENT', /remainder/);
    assert.deepEqual(
      ft
        .compile((value) => value.remainder(3))(x)
        .toArray(),
      [2, 2, 1],
    );
  });
});
