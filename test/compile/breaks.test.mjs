// A function's first call records its ops and later ones follow them, so each test makes several.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { addonCalls } from '../support/addon.mjs';
import { customOp } from '../support/custom-ops.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { smallStep } from '../support/small-step.mjs';
import { sampler } from '../support/tensors.mjs';
import { assertLikeEager, deterministically } from './support.mjs';

const thrice = (fn) => [0, 1, 2].map(fn);

onEachDevice('graph breaks', (device) => {
  deterministically();

  const leaf = (values) => ft.tensor(values, { device, requiresGrad: true });
  const constant = (values) => ft.tensor(values, { device });

  describe('split the graph', () => {
    for (const name of ['item', 'toArray', 'dataSync']) {
      it(`at ${name}(), and run the body once for each call`, () => {
        const seen = [];
        const compiled = ft.compile((x) => {
          seen.push('start');
          const doubled = x.mul(2).to('bfloat16');
          seen.push(Number(doubled[name]()));
          return doubled.add(1);
        });
        assert.deepEqual(
          thrice((i) => compiled(constant([i])).item()),
          [1, 3, 5],
        );
        assert.deepEqual(seen, ['start', 0, 'start', 2, 'start', 4]);
        assert.deepEqual(compiled.stats, { calls: 3, traces: 1, compiles: 2 });
      });
    }

    it('at data(), which gives the values as they were', async () => {
      const compiled = ft.compile((x) => {
        const reading = x.add_(1).data();
        x.add_(10);
        return reading;
      });
      const x = constant([0]);
      const readings = await Promise.all(thrice(() => compiled(x)));
      assert.deepEqual([readings.map(([value]) => value), x.item()], [[1, 12, 23], 33]);
    });

    it('into stretches that are one call into the addon each', () => {
      const compiled = ft.compile((x) => x.exp().add(x.sin().cos().sum().item()).neg());
      const x = constant([1, 2]);
      compiled(x);
      assert.deepEqual(
        addonCalls(device, () => compiled(x)).filter((name) => name !== 'release'),
        ['runProgram', 'read', 'runProgram'],
      );
    });

    it('from the first call that reads, after some that did not', () => {
      assertLikeEager((wrap) => {
        const run = wrap((x, reads) => x.mul(reads ? x.item() : 2));
        return [false, false, true, false, true].map((reads, i) => run(constant([i]), reads));
      });
    });

    it('in a loop whose length depends on the values', () => {
      assertLikeEager((wrap) => {
        const halve = wrap((x) => {
          while (x.max().item() > 1) x = x.div(2);
          return x;
        });
        return [100, 0, 5].map((value) => halve(constant([value, 1])));
      });
    });

    it('within noGrad, autocast and scope, which go on applying', () => {
      assertLikeEager((wrap) => {
        const weight = sampler(device)([8, 8], { requiresGrad: true });
        const run = wrap(() => {
          const inner = ft.noGrad(() =>
            ft.autocast('bfloat16', () =>
              ft.scope(() => weight.mul(weight.sum().item()).matmul(weight)),
            ),
          );
          return [inner, weight.matmul(weight)];
        });
        return thrice(() => run().flatMap((result) => [result, result.requiresGrad]));
      });
    });

    it('within a compiled function that is inlined', () => {
      const inner = ft.compile((x) => x.add(x.item()));
      const outer = ft.compile((x) => inner(inner(x.neg())).neg());
      assert.deepEqual(
        thrice((i) => [outer(constant([i + 1])).item(), inner(constant([i])).item()]),
        thrice((i) => [4 * (i + 1), 2 * i]),
      );
      assert.deepEqual([outer.stats.calls, inner.stats.calls], [3, 3]);
    });
  });

  describe('keep eager behaviour', () => {
    it('of arguments that share memory with each other and with captured tensors', () => {
      assertLikeEager((wrap) => {
        const state = sampler(device)([8]);
        const run = wrap((a, b) => {
          const tail = a.narrow(0, 1, 3);
          a.add_(b);
          state.mul_(tail.sum().item());
          tail.sub_(1);
          return [b.mul(a), tail];
        });
        return [thrice((i) => run(state.narrow(0, 2 + i, 4), state.narrow(0, i, 4))), state];
      });
    });

    it('of gradients made on either side, which add to earlier ones', () => {
      assertLikeEager((wrap) => {
        const [weight, x] = [leaf([1, 2]), leaf([3, 4])];
        weight.mul(x).sum().backward();
        const run = wrap((value) => {
          const before = value.grad;
          const hidden = value.mul(weight).tanh();
          hidden.sum().backward(null, { retainGraph: true });
          const norm = weight.grad.sum().item();
          hidden.mul(value).mul(norm).sum().backward();
          return [before.clone(), value.grad.clone(), ft.grad(value.mul(x).sum(), value)];
        });
        return [thrice(() => run(x)), weight.grad, x.grad];
      });
    });

    it('of backward outside, into histories from before the call', () => {
      assertLikeEager((wrap) => {
        const weight = leaf([1, 2]);
        const captured = weight.sin();
        const run = wrap((x) => {
          const product = x.mul(captured);
          return product.mul(product.sum().item()).add(x);
        });
        const results = thrice((i) => run(weight.mul(i + 1)));
        ft.stack(results).sum().backward();
        return [results, weight.grad];
      });
    });

    it("of backward inside, into another compiled function's history", () => {
      assertLikeEager((wrap) => {
        const weight = leaf([1, 2]);
        const forward = wrap((x) => x.mul(x).exp());
        const finish = wrap((y) => y.mul(y.sum().item()).sum().backward());
        thrice(() => finish(forward(weight)));
        return weight.grad;
      });
    });

    it('of a backward pass that is the first to read', () => {
      const clipped = customOp({ backward: (grad) => ({ x: grad.div(grad.abs().max().item()) }) });
      for (const finish of [(loss) => loss.backward(), ft.grad]) {
        assertLikeEager((wrap) => {
          const x = leaf([1, 2]);
          const run = wrap((value) => finish(clipped(value.sin()).mul(value).mul(x).sum(), value));
          return [thrice(() => run(x)), x.grad];
        });
      }
      assertLikeEager((wrap) => {
        const x = leaf([1, 2]);
        const [outside, inside] = [wrap(clipped), wrap((value) => clipped(value).sum().backward())];
        thrice(() => (outside(x).mul(x).sum().backward(), inside(x.neg())));
        return x.grad;
      });
    });

    for (const place of ['before', 'within', 'after']) {
      it(`of a checkpoint, with a break ${place} it and backward inside or outside`, () => {
        const readAt = (here) => here === place && ft.synchronize();
        for (const inside of [true, false]) {
          assertLikeEager((wrap) => {
            const [weight, x] = [leaf([1, 2, 3, 4]), leaf([4, 3, 2, 1])];
            const block = (value) => {
              const hidden = ft.dropout(value.mul(weight), { p: 0.25 });
              readAt('within');
              return hidden.sin().mul(value);
            };
            const run = wrap((value) => {
              readAt('before');
              const loss = ft.checkpoint(block, value).sum();
              readAt('after');
              return inside ? loss.backward() : loss;
            });
            thrice(() => run(x.mul(2))?.backward());
            return [weight.grad, x.grad];
          });
        }
      });
    }

    for (const place of [0, 1, 2, 3]) {
      it(`of loss scaling, with a break after ${place} of its calls`, () => {
        assertLikeEager((wrap) => {
          const weight = leaf([1, 2]);
          const [optimizer, scaler] = [new ft.optim.Adam([weight]), new ft.optim.GradScaler()];
          const step = wrap((x) => {
            const calls = [
              () => scaler.scale(weight.mul(x).sum()).backward(),
              () => scaler.step(optimizer),
              () => scaler.update(),
            ];
            optimizer.zeroGrad();
            for (const call of calls.toSpliced(place, 0, ft.synchronize)) call();
          });
          for (const value of [1, Infinity, 2]) step(constant([value]));
          return [weight, Object.values(scaler.stateDict())];
        });
      });
    }

    it('of a saved tensor that is changed before the break, or after it', () => {
      const run = ft.compile((x, late) => {
        const factor = x.detach().add(1).mul_(2);
        const product = x.mul(factor);
        product.item();
        if (late) factor.add_(1);
        return ft.grad(product, x)[0];
      });
      assert.deepEqual(
        thrice((i) => run(leaf([i]), false).item()),
        [2, 4, 6],
      );
      assertFails(() => run(leaf([1]), true), 'AUTOGRAD', /changed in place/);
    });

    it('of a training step with dropout, that logs its loss and sets lr from it', () => {
      assertLikeEager((wrap) => {
        const { model, optimizer, batch } = smallStep(device, 'float32');
        const log = [];
        const step = wrap((x, target) => {
          optimizer.zeroGrad();
          const loss = ft.mseLoss(ft.dropout(model.forward(x), { p: 0.25 }), target);
          log.push(loss.item());
          loss.backward();
          optimizer.lr = 1e-3 * log.at(-1);
          optimizer.step();
        });
        for (let i = 0; i < 4; i++) ft.scope(() => step(...batch()));
        return [log, model.parameters(), ft.getRngState()];
      });
    });

    it('of seeds and states that are set after a break', () => {
      assertLikeEager((wrap) => {
        const layer = new ft.nn.Linear(2, 2, { device });
        const run = wrap((seed) => {
          ft.synchronize();
          const [draw, scaled] = [ft.rand([4], { device }), layer.weight.mul(2)];
          ft.manualSeed(seed);
          layer.loadStateDict({ weight: ft.rand([2, 2], { device }) }, { strict: false });
          return [draw, scaled];
        });
        return thrice(run);
      });
    });

    it('of tensors that the body keeps, arguments among them', () => {
      assertLikeEager((wrap) => {
        const kept = [];
        const run = wrap((x) => {
          kept.push(x, x.narrow(0, 1, 1), x.mul(2));
          kept.push(x.add(x.sum().item()));
        });
        const args = thrice((i) => constant([i, 1]));
        for (const x of args) (run(x), x.add_(5));
        return kept;
      });
    });

    it('of arrays and objects among the arguments that the body changes', () => {
      assertLikeEager((wrap) => {
        const state = { total: constant([0]), log: [], queue: [1, 2, 3, 4], stale: true };
        const run = wrap((given) => {
          given.total = given.total.add(given.queue.shift());
          given.log.push(given.total.item());
          delete given.stale;
          return given;
        });
        return [thrice(() => run(state) === state), Object.entries(state)];
      });
    });

    it('of a body that throws after a break', () => {
      assertLikeEager((wrap) => {
        const counter = constant([0]);
        const run = wrap(() => {
          const count = counter.add_(1).item();
          counter.add_(10);
          throw new RangeError(`at ${count}`);
        });
        thrice((i) => assert.throws(run, new RangeError(`at ${11 * i + 1}`)));
        return counter;
      });
    });

    it('of dispose, keep and the scope around the call', () => {
      const kept = [];
      const run = ft.compile((x, spare) => {
        const [doubled, lost] = [x.mul(2), x.neg()];
        x.dispose();
        const total = doubled.item();
        kept.push({ lost, x, spare, held: ft.keep(spare) && ft.keep(doubled) });
        return doubled.add(total);
      });
      assert.deepEqual(
        thrice((i) => ft.scope(() => run(constant([i]), constant([7]))).item()),
        [0, 4, 8],
      );
      kept.forEach(({ lost, x, spare, held }, i) => {
        assert.deepEqual([held.item(), spare.item()], [2 * i, 7]);
        for (const gone of [lost, x]) assertFails(() => gone.item(), 'DISPOSED');
      });
    });
  });

  it('report a kernel that fails, and then work again', () => {
    const table = ft.arange(4, { device });
    const look = ft.compile((index) => table.at(index).add(1).item());
    const at = (index) => look(ft.tensor(index, { dtype: 'int32', device }));
    for (const index of [1, 3]) {
      assertFails(() => at(4), 'INDEX_OUT_OF_RANGE');
      assert.equal(at(index), index + 1);
    }
  });

  describe('take what changes as inputs', () => {
    const allocated = () => ft.memoryStats(device).allocatedBytes;

    it('so that numbers, host data and sizes compile nothing, in flat memory', () => {
      const compiled = ft.compile((x) => {
        const values = x.exp().toArray();
        return x.mul(values[0]).add(constant(values)).sum();
      });
      const call = (i) =>
        ft.scope(() => {
          const [length, value] = [1 + (i % 7), i / 300];
          const total = compiled(ft.full([length], value, { device })).item();
          assert.ok(Math.abs(total / (length * (value + 1) * Math.exp(value)) - 1) < 1e-5);
        });
      call(0);
      const { compiles } = compiled.stats;
      for (let i = 1; i < 20; i++) call(i);
      const before = allocated();
      const calls = addonCalls(device, () => {
        for (let i = 20; i < 300; i++) call(i);
      });
      const count = (name) => calls.filter((made) => made === name).length;
      assert.deepEqual([compiled.stats.compiles, compiles], [2, 2]);
      assert.ok(allocated() <= before, `${allocated()} bytes, from ${before}`);
      assert.ok(count('createProgram') - count('releaseProgram') <= 128);
    });

    it('so that a second call builds nothing, wherever its arguments start', () => {
      const { step, batch } = smallStep(device, 'float32');
      const rows = ft.randn([3, 5], { device });
      const compiled = ft.compile((row, ...args) => row.mul(constant(step(...args).item())).neg());
      const builds = thrice((i) =>
        addonCalls(device, () => compiled(rows.select(0, i), ...batch())).includes('createProgram'),
      );
      assert.deepEqual(builds, [true, false, false]);
    });
  });

  it('never come from views, or from an attention bias that is built from tensors', () => {
    const attend = ft.compile(
      (qkv, lengths) => {
        const [q, k, v] = qkv.permute([1, 2, 0, 3]).unsqueeze(0).unbind(3);
        const attnBias = ft.attnBias.BlockDiagonalCausalMask.fromSeqlens(lengths);
        return ft.memoryEfficientAttention(q, k, v, { attnBias }).split(3, 1);
      },
      { fullgraph: true },
    );
    for (const lengths of [Int32Array.of(2, 4), Int32Array.of(5, 1)])
      assert.equal(attend(ft.randn([3, 6, 2, 8], { device }), constant(lengths)).length, 2);
    assert.equal(attend.stats.traces, 1);
  });
});

describe('a graph that fails at a break', () => {
  it('leaves tensors that throw, and never show unwritten memory', () => {
    const kept = [];
    const look = ft.compile((index) => {
      kept.push(ft.arange(4).at(index).neg());
      ft.synchronize();
    });
    thrice(() => assertFails(() => look(ft.tensor(Int32Array.of(4))), 'INDEX_OUT_OF_RANGE'));
    for (const tensor of kept) assertFails(() => tensor.item(), 'TRACING', /failed at .*breaks/);
  });
});
