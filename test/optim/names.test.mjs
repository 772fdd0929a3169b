import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { assertFails } from '../support/errors.mjs';
import { scratchFolder } from '../support/folder.mjs';

const { Module, Parameter } = ft.nn;
const SIZES = { a: 1, b: 1, c: 3 };

const moduleWith = (fields) => Object.assign(new (class extends Module {})(), fields);
const modelOf = (names) =>
  moduleWith(
    Object.fromEntries([...names].map((name) => [name, new Parameter(ft.zeros([SIZES[name]]))])),
  );
const sgd = (parameters) => new ft.optim.SGD(parameters, { lr: 1, momentum: 1 });

/** Steps with a gradient of `values[i]` for each of `parameters`, and gives how far each has moved. */
function step(optimizer, parameters, values = parameters.map(() => 0)) {
  const before = parameters.map((p) => p.dataSync()[0]);
  parameters.forEach((p, i) => (p.grad = ft.full(p.shape, values[i])));
  optimizer.step();
  return parameters.map((p, i) => before[i] - p.dataSync()[0]);
}

describe("an optimizer's state", () => {
  const at = scratchFolder();
  const abc = ({ a, b, c }) => [a, b, c];
  const trained = (choose = (model) => model.parameters()) => {
    const model = modelOf('abc');
    const optimizer = sgd(choose(model));
    step(optimizer, abc(model), [1, 2, 3]);
    return { model, optimizer };
  };

  for (const order of ['abc', 'acb', 'bac', 'bca', 'cab', 'cba']) {
    it(`follows the names when the fields become ${order}`, async () => {
      const saved = trained();
      const wrapped = (inner) => ({
        stateDict: () => inner.stateDict(),
        loadStateDict: (state) => inner.loadStateDict(state),
      });
      await ft.saveCheckpoint(at('file'), saved);
      for (const load of [
        ({ optimizer }) => optimizer.loadStateDict(saved.optimizer.stateDict()),
        (parts) => ft.loadCheckpoint(at('file'), parts),
        ({ optimizer }) => ft.loadCheckpoint(at('file'), { optimizer }),
        ({ optimizer }) => ft.loadCheckpoint(at('file'), { optimizer: wrapped(optimizer) }),
      ]) {
        const model = modelOf(order);
        const optimizer = sgd(model.parameters());
        await load({ model, optimizer });
        assert.deepEqual(step(optimizer, abc(model)), [1, 2, 3]);
      }
    });
  }

  it("takes a checkpoint's names for parameters that were listed by hand", async () => {
    await ft.saveCheckpoint(at('file'), trained(abc));
    const model = modelOf('abc');
    const optimizer = sgd(abc(model).reverse());
    await ft.loadCheckpoint(at('file'), { model, optimizer });
    assert.deepEqual(step(optimizer, abc(model)), [1, 2, 3]);
  });

  it('tells two models with the same names apart by their parts', async () => {
    const [saved, parts] = [0, 1].map(() => ({ x: modelOf('a'), y: modelOf('a') }));
    saved.optimizer = sgd([...saved.x.parameters(), ...saved.y.parameters()]);
    parts.optimizer = sgd([...parts.y.parameters(), ...parts.x.parameters()]);
    step(saved.optimizer, [saved.x.a, saved.y.a], [1, 2]);
    await ft.saveCheckpoint(at('file'), saved);
    await ft.loadCheckpoint(at('file'), parts);
    assert.deepEqual(step(parts.optimizer, [parts.x.a, parts.y.a]), [1, 2]);
  });

  it('knows a tied parameter by any of its names, and a model inside another', () => {
    const state = trained().optimizer.stateDict();
    const [plain, inner] = [modelOf('abc'), modelOf('abc')];
    const tied = moduleWith({ alias: plain.c, ...plain });
    for (const [outer, model] of [
      [tied, plain],
      [moduleWith({ inner }), inner],
    ]) {
      const optimizer = sgd(outer.parameters());
      optimizer.loadStateDict(state);
      assert.deepEqual(step(optimizer, abc(model)), [1, 2, 3]);
    }
  });

  it('is refused by other parameters, or by other groups', () => {
    const only = (name) => sgd(modelOf(name).parameters());
    const load = (to, from) => () => to.loadStateDict(from.stateDict());
    assertFails(load(only('a'), only('b')), 'INVALID_ARGUMENT', /parameter 'a', and has 'b'/);
    const [ab, ba] = ['ab', 'ba'].map((order) =>
      sgd(
        modelOf(order)
          .parameters()
          .map((p) => ({ params: [p] })),
      ),
    );
    assertFails(load(ab, ba), 'INVALID_ARGUMENT', /'a' is in group 0/);
  });
});
