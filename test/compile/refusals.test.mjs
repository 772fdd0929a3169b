import * as ft from 'flashtrace';
import { assertFails } from '../support/errors.mjs';
import { thisLine } from './support.mjs';

describe('what compile refuses', () => {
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

  it('breaks the graph for what cannot wait its turn in one', () => {
    const layer = new ft.nn.Linear(1, 1);
    const state = layer.stateDict();
    for (const [body, pattern] of [
      [() => layer.to('bfloat16'), /Moving a module/],
      [() => layer.loadStateDict(state), /loadStateDict/],
      [() => (ft.rand([1]), ft.manualSeed(1)), /random state/],
      [() => ft.setDeterministic(true), /setDeterministic/],
    ])
      assertFails(ft.compile(body, { fullgraph: true }), 'GRAPH_BREAK', pattern);
  });

  it('refuses asynchronous functions', () => {
    assertFails(() => ft.compile(async () => 1), 'INVALID_ARGUMENT', /synchronous/);
    assertFails(
      ft.compile(() => Promise.resolve()),
      'INVALID_ARGUMENT',
      /synchronous/,
    );
  });
});
