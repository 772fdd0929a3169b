import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { assertFails } from '../support/errors.mjs';

const { Linear, Module, Parameter, Sequential } = ft.nn;
const { SGD } = ft.optim;

const layer = () => new Linear(1, 1, { bias: false });
const moduleWith = (fields) => Object.assign(new (class extends Module {})(), fields);
const namesIn = (module) => Object.keys(module.stateDict());

class Helper {
  constructor(fields) {
    Object.assign(this, fields);
  }
}

describe("the search for a module's members", () => {
  it('goes through sets, helpers, symbols and keys, after the direct paths', () => {
    const model = moduleWith({
      set: new Set([layer(), new Helper({ list: [layer()] })]),
      helper: new Helper({ inner: new Helper({ scale: new Parameter(ft.ones([])) }) }),
      deep: new Helper({ block: moduleWith({ more: new Set([layer()]) }) }),
      byObject: new Map([{}, {}].map((key) => [key, layer()])),
      weighted: new Map([[layer(), 0.5]]),
      [Symbol('tag')]: layer(),
      last: layer(),
    });
    const names = [
      ...['byObject.0.weight', 'byObject.1.weight', 'last.weight'],
      ...['set.0.weight', 'set.1.list.0.weight', 'helper.inner.scale', 'weighted.keys.0.weight'],
      ...['tag.weight', 'deep.block.more.0.weight'],
    ];
    assert.deepEqual(namesIn(model), names);
    assert.deepEqual(
      model.namedParameters().map(([name]) => name),
      names,
    );
    model.eval().to('bfloat16');
    const [first] = model.set;
    assert.deepEqual([first.training, first.weight.dtype], [false, 'bfloat16']);
  });

  it('gives no second name to what a helper only refers to', () => {
    const model = moduleWith({ average: null, head: layer() });
    model.average = new Helper({ shadows: model.parameters(), model });
    model.decayed = new Set(model.parameters());
    model.own = new Helper({ owner: model, extra: layer() });
    assert.deepEqual(namesIn(model), ['head.weight', 'own.extra.weight']);
  });

  it("takes nothing from an optimizer, a module's owner or its parent", () => {
    const [generator, critic, child] = [0, 1, 2].map(() => moduleWith({ head: layer() }));
    generator.optimizer = new SGD([...generator.parameters(), ...critic.parameters()]);
    generator.group = generator.optimizer.paramGroups[0];
    generator.trainer = new Helper({ generator, critic, optimizer: generator.optimizer });
    generator.pair = critic.pair = new Helper({ generator, critic });
    child.context = new Helper({ model: new Sequential(child, layer()) });
    for (const module of [generator, critic, child])
      assert.deepEqual(namesIn(module), ['head.weight']);
  });

  it('reads a large data set once, however deep, and calls no getter of a helper', () => {
    let [reads, chain] = [0, null];
    for (let i = 0; i < 50_000; i++) chain = new Helper({ next: chain });
    const rows = Array.from({ length: 5000 }, () => ({
      get text() {
        return (reads += 1);
      },
    }));
    const data = new Helper({ rows, chain });
    Object.defineProperty(data, 'next', { enumerable: true, get: assert.fail });
    const model = moduleWith({ data, head: layer() });
    for (let i = 0; i < 3; i++) assert.equal(model.parameters().length, 1);
    assert.equal(reads, rows.length);
    data.encoder = layer();
    assert.deepEqual(namesIn(model), ['head.weight', 'data.encoder.weight']);
  });

  it('refuses a state in which two tensors would have one name', () => {
    const model = moduleWith({ 'a.b': layer(), a: { b: layer() } });
    assertFails(() => model.stateDict(), 'INVALID_ARGUMENT', /have the name 'a\.b\.weight'/);
  });
});
