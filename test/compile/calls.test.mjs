// What goes into and comes out of a compiled call.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertClose, assertSame, valuesOf } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';
import { deterministically } from './support.mjs';

onEachDevice('compiled calls', (device) => {
  deterministically();

  it('run the body on each call, and give its very results', () => {
    let runs = 0;
    const compiled = ft.compile(({ pair: [a, b] }) => ({
      runs: ++runs,
      parts: [a.add(b), null, { b }],
    }));
    for (const value of [1, 2, 3]) {
      const { runs: seen, parts } = compiled({
        pair: [value, 10].map((v) => ft.tensor(v, { device })),
      });
      assert.deepEqual(
        [seen, parts[0].item(), parts[1], parts[2].b.item()],
        [value, value + 10, null, 10],
      );
    }
  });

  it('never overwrite a result, with fresh arguments on each call', () => {
    const fn = (x) => [x.mul(2).exp(), x.sum()];
    const compiled = ft.compile(fn);
    const sample = sampler(device);
    const inputs = Array.from({ length: 8 }, () => sample([5, 8]));
    // Some results are freed, so that addresses both repeat and change.
    const results = inputs.map((x, i) => {
      if (i % 3 === 0) ft.scope(() => void compiled(x));
      return compiled(x);
    });
    results.forEach((pair, i) => pair.forEach((result, j) => assertSame(result, fn(inputs[i])[j])));
    assert.equal(compiled.stats.traces, 1);
  });

  it('follow arguments and results that move, come to rest and move again', () => {
    const compiled = ft.compile((x, y) => x.add(y));
    const held = [];
    let [x, y] = [0, 0].map(() => ft.zeros([300], { device }));
    // A graph copies what has moved, until that has rested for 16 runs, then 32, and so on.
    for (let run = 0; run < 250; run++) {
      if (run < 60 || run === 140) x = x.clone();
      if ([2, 30, 150].includes(run)) y = y.clone();
      x.fill_(run);
      y.fill_(1000 * run);
      const check = () => assert.deepEqual(compiled(x, y).toArray(), Array(300).fill(1001 * run));
      if ([3, 70].includes(run)) held.push([compiled(x, y), 1001 * run]);
      ft.scope(check);
    }
    for (const [result, value] of held) assert.deepEqual(result.toArray(), Array(300).fill(value));
  });

  it('take their own results as arguments', () => {
    const next = ft.compile((a, b) => [b.clone(), a.add(b)]);
    let pair = [0, 1].map((value) => ft.full([3], value, { device }));
    for (let i = 0; i < 10; i++) pair = next(...pair);
    assert.deepEqual(pair[0].toArray(), [55, 55, 55]);
  });

  it('share one graph between slices of a data set, at any alignment', () => {
    const data = sampler(device)([200], { dtype: 'bfloat16' });
    const fn = (x, y) => x.mul(y).add(x);
    const compiled = ft.compile(fn);
    for (const start of [0, 1, 8, 35, 0, 183]) {
      const args = [data.narrow(0, start, 16), data.narrow(0, start + 1, 16)];
      assertSame(compiled(...args), fn(...args));
    }
    assert.equal(compiled.stats.traces, 1);
  });

  it('change the arguments that the body changes, and nothing beside them', () => {
    const bump = ft.compile((x) => void x.add_(1));
    const rows = ft.zeros([4, 3], { device });
    for (const row of [0, 2, 2, 3, 2]) bump(rows.select(0, row));
    assert.deepEqual([rows.sum(1).toArray(), bump.stats.traces], [[3, 0, 9, 3], 1]);
  });

  it('see a change to a captured tensor through an argument that shows it', () => {
    const state = ft.zeros([3, 8], { device });
    const read = ft.compile((row) => (state.add_(1), row.sum()));
    assert.deepEqual(
      [0, 1, 2, 0].map((row) => read(state.select(0, row)).item()),
      [8, 16, 24, 32],
    );
  });

  it('return views of arguments and of each other as views', () => {
    const x = ft.zeros([2, 2], { device });
    const [row, made, column] = ft.compile((value) => {
      const sum = value.add(1);
      return [value.select(0, 1), sum, sum.select(1, 0)];
    })(x);
    row.fill_(5);
    column.fill_(7);
    assert.deepEqual(
      [valuesOf(x), valuesOf(made)],
      [
        [0, 0, 5, 5],
        [7, 1, 7, 1],
      ],
    );
  });

  it('give each call its own copy of a constant', () => {
    const compiled = ft.compile(() => ft.tensor([1, 2], { dtype: 'bfloat16', device }).add_(1));
    compiled().zero_();
    assert.deepEqual(compiled().toArray(), [2, 3]);
  });

  it('draw afresh on each replay, as eager does under the same seed', () => {
    const fn = (x) => {
      ft.rand([3], { device }); // Unused, yet it takes its turn.
      return ft.dropout(x, { p: 0.5 }).add(ft.randint(0, 2, [64], { device }).mul(10));
    };
    const [expected, actual] = [fn, ft.compile(fn)].map((run) => {
      ft.manualSeed(3);
      const draws = [0, 1, 2].map(() => valuesOf(run(ft.ones([64], { device }))).join());
      ft.manualSeed(3);
      return [...draws, valuesOf(run(ft.ones([64], { device }))).join(), ft.getRngState()];
    });
    assert.deepEqual(actual, expected);
    assert.deepEqual([new Set(actual.slice(0, 3)).size, actual[3]], [3, actual[0]]);
  });

  it('carry transfers between devices, with their gradients', () => {
    const weight = ft.tensor([1, 2], { device, requiresGrad: true });
    // The raw op transfers even where the two devices are one.
    const fn = (x) =>
      ft.ops.transfer(ft.ops.transfer(x.mul(2), device).mul(weight).mul(weight), 'cpu').sum();
    const compiled = ft.compile(fn, { fullgraph: true });
    for (const value of [1, 2, 3]) {
      const x = ft.full([2], value, { requiresGrad: true });
      const out = compiled(x);
      assert.deepEqual([out.device, out.item()], ['cpu', 10 * value]);
      assert.deepEqual(ft.grad(out, [x, weight]).map(valuesOf), [
        [2, 8],
        [4 * value, 8 * value],
      ]);
    }
    assert.equal(compiled.stats.traces, 1);
  });

  it('inline another compiled function, and allow scope and dispose inside', () => {
    const outside = ft.ones([2], { device });
    const inner = ft.compile((x) => ft.scope(() => x.add(outside).mul(2)));
    const outer = ft.compile((x) => {
      const first = inner(x);
      const second = inner(first);
      first.dispose();
      return second;
    });
    for (let i = 0; i < 2; i++) assert.deepEqual(outer(outside).toArray(), [10, 10]);
    assert.deepEqual([inner.stats.calls, outer.stats.traces], [0, 1]);
  });

  it('report an index out of range, and then work again', () => {
    const table = ft.arange(4, { device });
    const look = ft.compile((index) => table.at(index).add(1));
    const at = (index) => look(ft.tensor(index, { dtype: 'int32', device })).item();
    assert.equal(at(1), 2);
    assertFails(() => at(4), 'INDEX_OUT_OF_RANGE');
    assert.equal(at(3), 4);
  });

  it('compile a module, which keeps its parameters and its methods', () => {
    const { Sequential, Linear, Dropout } = ft.nn;
    const model = new Sequential(new Linear(8, 8), new Dropout(0.5), new Linear(8, 2));
    const compiled = ft.compile(model);
    assert.ok(compiled instanceof Sequential);
    assert.equal(compiled.to(device).eval(), compiled);
    assert.deepEqual([model.training, compiled.training], [false, false]);
    compiled.parameters().forEach((parameter, i) => assert.equal(parameter, model.parameters()[i]));
    assert.deepEqual(
      new Sequential(compiled)
        .train()
        .namedParameters()
        .map(([name]) => name),
      ['0.0.weight', '0.0.bias', '0.2.weight', '0.2.bias'],
    );

    const x = sampler(device)([4, 8]);
    const [expected, actual] = [model, compiled].map((module) => {
      ft.manualSeed(4);
      return ft.grad(module.forward(x).pow(2).sum(), module.parameters());
    });
    actual.forEach((grad, i) => assertClose(grad, valuesOf(expected[i]), { scale: 8 }));
    assert.deepEqual(compiled.stats, { calls: 1, traces: 1, compiles: 1 });
  });
});
