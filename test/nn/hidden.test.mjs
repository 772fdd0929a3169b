import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { assertFails } from '../support/errors.mjs';

const { Dropout, Linear, Module, Parameter, Sequential } = ft.nn;
const { AdamW, GradScaler, SGD } = ft.optim;

const layer = () => new Linear(2, 2);
const input = () => ft.ones([1, 2]);

class Private extends Module {
  first = layer();
  #head;

  constructor(head = layer()) {
    super();
    this.#head = head;
  }

  get head() {
    return this.#head;
  }

  forward(x) {
    return this.#head.forward(this.first.forward(x));
  }
}

/** A module with one layer of its own, whose forward pass ends with `rest`. */
function endingWith(rest) {
  return new (class Net extends Module {
    first = layer();

    forward(x, ...args) {
      return rest(this.first.forward(x), ...args);
    }
  })();
}

/** Takes two steps, which must change the optimizer's first parameter. */
function train(optimizer, forward, wrap = (step) => step) {
  const step = wrap(() => {
    optimizer.zeroGrad();
    forward(input()).sum().backward();
    optimizer.step();
  });
  const before = optimizer.parameters[0].toArray();
  for (let i = 0; i < 2; i++) step();
  assert.notDeepEqual(optimizer.parameters[0].toArray(), before);
}

const sgd = (parameters) => new SGD(parameters, { lr: 0.1 });

describe('a layer that no field leads to', () => {
  const LINEAR = /the Linear \((weight|bias) \[2.*\]\) that/;
  const cases = {
    'in a private field': [() => new Private(), /Private uses at .*hidden\.test.*#head/],
    'in a private field of a block': [() => new Sequential(layer(), new Private()), LINEAR],
    'in a private stack': [() => new Private(new Sequential(layer())), /the Sequential \(0\./],
    'in a closure': [(head = layer()) => endingWith((x) => head.forward(x)), LINEAR],
    'under a checkpoint': [
      (head = layer()) => endingWith((x) => ft.checkpoint((h) => head.forward(h), x)),
      LINEAR,
    ],
    'that is a bare parameter': [
      (scale = new Parameter(ft.ones([2]))) => endingWith((x) => x.mul(scale)),
      /the Parameter \[2\] that Net uses/,
    ],
    'behind a forward that is a field': [
      () =>
        new (class extends Module {
          first = layer();
          #head = layer();
          forward = (x) => this.#head.forward(this.first.forward(x));
        })(),
      LINEAR,
    ],
  };
  for (const [title, [make, pattern]] of Object.entries(cases)) {
    it(`${title} stops the first step, compiled or not, and the state`, () => {
      for (const wrap of [undefined, ft.compile]) {
        const model = make();
        const optimizer = new AdamW(model.parameters());
        const before = model.parameters().map((p) => p.toArray());
        const attempt = () => train(optimizer, (x) => model.forward(x), wrap);
        assertFails(attempt, 'INVALID_ARGUMENT', pattern);
        assert.deepEqual(
          model.parameters().map((p) => p.toArray()),
          before,
        );
        assertFails(() => model.stateDict(), 'INVALID_ARGUMENT', pattern);
      }
    });
  }

  it('is noticed in any method, by a later optimizer and through a scaler', () => {
    const head = layer();
    class Net extends Module {
      first = layer();

      loss(x) {
        return head.forward(this.first.forward(x)).sum();
      }
    }
    const model = new Net();
    model.loss(input()).backward();
    const optimizer = sgd([{ params: model.parameters() }]);
    assertFails(() => new GradScaler().step(optimizer), 'INVALID_ARGUMENT', LINEAR);
    for (const parameter of head.parameters()) parameter.requiresGrad = false;
    train(optimizer, (x) => model.loss(x));
  });

  it('is noticed when another module runs its model', () => {
    const [model, runner] = [new Private(), endingWith((x, given) => given.forward(x))];
    const attempt = () => train(sgd(model.parameters()), (x) => runner.forward(x, model));
    assertFails(attempt, 'INVALID_ARGUMENT', LINEAR);
  });

  it('stops the state where only parameters() has been taught of it', () => {
    class Listed extends Private {
      parameters() {
        return [...super.parameters(), ...this.head.parameters()];
      }
    }
    class Saved extends Listed {
      stateDict() {
        return { ...super.stateDict(), ...this.head.stateDict() };
      }
    }
    const [listed, saved] = [new Listed(), new Saved()];
    for (const model of [listed, saved]) train(sgd(model.parameters()), (x) => model.forward(x));
    assertFails(() => listed.stateDict(), 'INVALID_ARGUMENT', /state would lack it/);
    assert.equal(Object.keys(saved.stateDict()).length, 4);
  });

  it('stops a forward pass in which eval() has not reached it', () => {
    const model = new Private(new Dropout());
    model.forward(input());
    model.eval();
    for (let i = 0; i < 2; i++)
      assertFails(() => model.forward(input()), 'INVALID_ARGUMENT', /the Dropout.*training mode/);
    model.head.eval();
    assert.deepEqual(model.forward(input()).toArray(), model.first.forward(input()).toArray());
  });
});

describe('a program that hides nothing that it means to train', () => {
  const trainsAndSaves = (model, forward = (x) => model.forward(x)) => {
    train(sgd(model.parameters()), forward);
    assert.deepEqual(Object.keys(model.stateDict()), ['first.weight', 'first.bias']);
  };

  it('may optimize a chosen part', () => {
    for (const model of [new Sequential(layer(), layer()), new Sequential(new Private())])
      train(sgd(model.modules().at(-1).parameters()), (x) => model.forward(x));
  });

  it('may keep a private teacher that is frozen, detached, under noGrad or in eval mode', () => {
    const [frozen, teacher] = [layer(), layer()];
    for (const parameter of frozen.parameters()) parameter.requiresGrad = false;
    trainsAndSaves(new Private(frozen));
    trainsAndSaves(new Private(layer().eval()));
    trainsAndSaves(endingWith((x) => x.sub(teacher.forward(x).detach())));
    trainsAndSaves(endingWith((x) => x.sub(ft.noGrad(() => teacher.forward(x)))));
  });

  it('may call another model beside its own, or lend one as an argument', () => {
    const [other, plain] = [layer(), endingWith((x) => x)];
    trainsAndSaves(plain, (x) => other.forward(plain.forward(x)));
    for (const [use, lent] of [
      [(x, given) => given.forward(x), layer()],
      [(x, { weight }) => x.matmul(weight), { weight: layer().weight }],
      [(x, given) => given(x), (x) => other.forward(x)],
    ]) {
      const model = endingWith(use);
      trainsAndSaves(model, (x) => model.forward(x, lent));
    }
  });

  it('may use a critic that has an optimizer of its own', () => {
    const critic = layer();
    const optimizer = sgd(critic.parameters());
    trainsAndSaves(endingWith((x) => critic.forward(x)));
    train(optimizer, (x) => critic.forward(x));
  });

  it('may give a block a private reference to a layer of the whole', () => {
    const shared = layer();
    const model = new Sequential(shared, new Private(shared));
    assert.equal(model.parameters().length, 4);
    trainsAndSaves(model[1]);
  });
});
