import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertSame } from '../support/numbers.mjs';

const { Buffer, Embedding, Linear, Module, Parameter } = ft.nn;

class Tied extends Module {
  constructor(options) {
    super();
    this.embed = new Embedding(5, 4, options);
    this.head = new Linear(4, 5, options);
    this.head.weight = this.embed.weight;
    this.order = new Buffer(ft.arange(3, { device: options?.device }));
  }

  forward() {
    return this.head.forward(this.embed.forward(this.order));
  }
}

describe("a module's members", () => {
  it('are found through modules, arrays, maps and plain objects, by dotted path', () => {
    const scalar = () => new Parameter(ft.ones([]));
    const model = Object.assign(new Tied(), {
      list: [null, [scalar()]],
      map: new Map([['key', { inner: new Linear(1, 1, { bias: false }) }]]),
      plain: ft.ones([1]),
      scratch: new Buffer(ft.ones([1]), { persistent: false }),
    });
    model.head.parent = model;
    Object.defineProperty(model, 'hidden', { value: scalar() });
    assert.deepEqual(
      model.namedParameters().map(([name]) => name),
      ['embed.weight', 'head.bias', 'list.1.0', 'map.key.inner.weight'],
    );
    assert.deepEqual(
      model.namedBuffers().map(([name]) => name),
      ['order', 'scratch'],
    );
    assert.deepEqual(Object.keys(model.stateDict()), [
      'embed.weight',
      'head.weight',
      'head.bias',
      'order',
      'list.1.0',
      'map.key.inner.weight',
    ]);
    assert.deepEqual(
      model
        .eval()
        .modules()
        .map(({ training }) => training),
      [false, false, false, false],
    );
    assert.equal(model.train().map.get('key').inner.training, true);
  });
});

onEachDevice('a module', (device) => {
  it("sums a tied parameter's gradients", () => {
    const model = new Tied({ device });
    const untied = new Tied({ device });
    untied.head.weight = new Parameter(ft.empty([5, 4], { device }));
    untied.loadStateDict(model.stateDict());
    for (const module of [model, untied]) module.forward().pow(2).sum().backward();
    assertSame(model.embed.weight.grad, untied.embed.weight.grad.add(untied.head.weight.grad));
    model.zeroGrad();
    assert.equal(model.embed.weight.grad, null);
  });

  it('moves in place, with its gradients, and an earlier optimizer follows', () => {
    const model = new Tied();
    const { bias } = model.head;
    ft.nn.init.zeros_(bias);
    const optimizer = new ft.optim.SGD(model.parameters(), { lr: 1, momentum: 1 });
    model.forward().sum().backward();
    optimizer.step();
    assert.equal(model.to(device).to('bfloat16'), model);
    assert.equal(model.head.bias, bias);
    assert.equal(model.head.weight, model.embed.weight);
    assert.deepEqual(
      [bias, bias.grad, model.order].map((t) => `${t.dtype} ${t.device}`),
      ['bfloat16', 'bfloat16', 'int32'].map((dtype) => `${dtype} ${device}`),
    );
    optimizer.step();
    assert.deepEqual([bias.requiresGrad, bias.toArray()], [true, new Array(5).fill(-3 - 6)]);
  });

  it('loads a state in place, from any device and floating dtype', () => {
    const [source, model] = [new Tied({ dtype: 'bfloat16' }), new Tied({ device })];
    const shared = model.stateDict();
    assert.deepEqual(model.loadStateDict(source.stateDict()), {
      missingKeys: [],
      unexpectedKeys: [],
    });
    assertSame(shared['head.bias'], source.head.bias.to('float32'));
    assert.deepEqual([model.head.bias.device, shared['head.bias'].requiresGrad], [device, false]);
  });

  it('changes nothing when a state does not fit', () => {
    const model = new Tied({ device });
    const before = model.embed.weight.clone();
    const { order, ...state } = new Tied().stateDict();
    for (const [changes, code, pattern] of [
      [{}, 'INVALID_ARGUMENT', /missingKeys.*order/],
      [{ order, extra: order }, 'INVALID_ARGUMENT', /unexpectedKeys.*extra/],
      [{ order: ft.arange(4) }, 'SHAPE_MISMATCH', /order/],
      [{ order: ft.ones([3]) }, 'DTYPE_MISMATCH', /order/],
      [{ order: [0, 1, 2] }, 'INVALID_ARGUMENT', /order/],
      [{ order: order.to('meta') }, 'DEVICE_MISMATCH', /order/],
    ]) {
      assertFails(() => model.loadStateDict({ ...state, ...changes }), code, pattern);
      assertSame(model.embed.weight, before);
    }
    assert.deepEqual(model.loadStateDict({ ...state, extra: order }, { strict: false }), {
      missingKeys: ['order'],
      unexpectedKeys: ['extra'],
    });
    assertSame(model.embed.weight, state['embed.weight']);
  });

  it('is built on the meta device, and takes its memory by assign', () => {
    const [model, source] = [new Tied({ device: 'meta' }), new Tied({ device, dtype: 'float16' })];
    assert.deepEqual(model.forward().shape, [3, 5]);
    assert.deepEqual(new Linear(2 ** 20, 2 ** 20, { device: 'meta' }).weight.shape, [
      2 ** 20,
      2 ** 20,
    ]);
    const optimizer = new ft.optim.Adam(model.parameters(), { lr: 0.5 });
    assertFails(() => model.loadStateDict(source.stateDict()), 'INVALID_ARGUMENT', /assign/);
    ft.scope(() => void model.loadStateDict(source.stateDict(), { assign: true }));
    assertSame(model.forward(), source.forward());
    ft.nn.init.zeros_(source.head.bias);
    model.forward().sum().backward();
    optimizer.step();
    assert.deepEqual(model.head.bias.toArray(), new Array(5).fill(-0.5));
  });
});
