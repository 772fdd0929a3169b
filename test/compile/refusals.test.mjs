import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { assertFails } from '../support/errors.mjs';
import { thisLine } from './support.mjs';

describe('what compile refuses', () => {
  it('names the line that made a tensor which escaped', () => {
    const escaped = [];
    ft.compile((x) => {
      escaped.push(x.mul(2), thisLine());
    })(ft.ones([1]));
    const [tensor, line] = escaped;
    for (const use of [
      () => tensor.item(),
      () => tensor.add(1),
      () => ft.compile((x) => x)(tensor),
      ft.compile(() => tensor.neg()),
    ])
      assertFails(use, 'TRACING', line);
  });

  for (const name of ['item', 'toArray', 'dataSync', 'data']) {
    it(`names the line of ${name}()`, () => {
      let line;
      const read = ft.compile((x) => ((line = thisLine()), x.sum()[name]()), { fullgraph: true });
      assertFails(() => read(ft.ones([1])), 'GRAPH_BREAK', new RegExp(`^${name}\\(\\) at `));
      assertFails(() => read(ft.ones([1])), 'GRAPH_BREAK', line);
    });
  }

  it('keeps to fullgraph where the function is inlined into one that may break', () => {
    const inner = ft.compile((x) => x.item(), { fullgraph: true });
    for (const body of [inner, (x) => x.item() + inner(x)])
      assertFails(() => ft.compile(body)(ft.ones([1])), 'GRAPH_BREAK', /fullgraph/);
    assertFails(ft.compile(ft.synchronize, { fullgraph: true }), 'GRAPH_BREAK', /^synchronize/);
  });

  it('refuses changes of state that would happen once', () => {
    const layer = new ft.nn.Linear(1, 1);
    const optimizer = new ft.optim.SGD(layer.parameters());
    const state = layer.stateDict();
    for (const [body, pattern] of [
      [() => (optimizer.lr = 1), /Setting lr/],
      [() => layer.eval(), /train\(\) and eval\(\)/],
      [() => layer.to('bfloat16'), /Moving a module/],
      [() => layer.loadStateDict(state), /loadStateDict/],
      [() => (layer.weight.requiresGrad = false), /requiresGrad/],
      [() => new ft.nn.Linear(1, 1), /Making a Parameter/],
      [() => new ft.optim.Adam(layer.parameters()), /Making an optimizer/],
      [() => ft.manualSeed(1), /random state/],
      [() => ft.setDeterministic(true), /setDeterministic/],
    ])
      assertFails(ft.compile(body), 'TRACING', pattern);
  });

  it('refuses asynchronous functions, cycles, and data that is not in tensors', () => {
    assertFails(() => ft.compile(async () => 1), 'INVALID_ARGUMENT', /synchronous/);
    assertFails(
      ft.compile(() => Promise.resolve()),
      'INVALID_ARGUMENT',
      /synchronous/,
    );
    const cycle = [];
    cycle.push(cycle);
    const identity = ft.compile((value) => value);
    assertFails(() => identity(cycle), 'INVALID_ARGUMENT', /cycle/);
    for (const data of [new Float32Array(1), new Map()])
      assertFails(() => identity(data), 'INVALID_ARGUMENT', /tensor\(\)/);
  });

  it('leaves nothing changed by a body that throws', () => {
    const weight = ft.ones([1], { requiresGrad: true });
    const mistake = new Error('a mistake');
    let fails = true;
    const step = ft.compile(() => {
      weight.mul(2).backward();
      ft.noGrad(() => weight.add_(1));
      if (fails) throw mistake;
    });
    assert.throws(step, mistake);
    assert.deepEqual([weight.item(), weight.grad, weight.neg().requiresGrad], [1, null, true]);
    fails = false;
    step();
    assert.deepEqual([weight.item(), weight.grad.item()], [2, 2]);
  });
});
