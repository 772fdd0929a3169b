// A compiled step leaves its gradients in 16 bits and unscaled, and no program may be able to tell.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertSame } from '../support/numbers.mjs';
import { kernelsOf } from './support.mjs';

const { Adam, AdamW, SGD, Adafactor, clipGradNorm } = ft.optim;
const WIDTH = 512;

class Halving extends Adam {
  update(weight, grad, state, settings) {
    super.update(weight, grad.mul(0.5), state, settings);
  }
}

onEachDevice('gradients that a compiled step defers', (device) => {
  // So that compiled products and sums have eager mode's bits.
  before(() => ft.setDeterministic(true));
  after(() => ft.setDeterministic(false));

  function modelOf({ dtype = 'float32', Optimizer = AdamW } = {}) {
    ft.manualSeed(1);
    const weights = [[WIDTH, WIDTH], [WIDTH, WIDTH], [WIDTH]].map((shape) =>
      ft.randn(shape, { device, dtype, requiresGrad: true }),
    );
    const [first, second, bias] = weights;
    const x = ft.randn([4, WIDTH], { device, dtype });
    const optimizer = new Optimizer([{ params: [first, bias] }, { params: [second], lr: 0.01 }], {
      lr: 0.001,
    });
    const forward = () => ft.linear(x, first, bias).mul(0.05).matmul(second).square().mean();
    return {
      weights,
      optimizer,
      zero: () => optimizer.zeroGrad(),
      backward: () => ft.autocast('bfloat16', forward).backward(),
      clip: () => clipGradNorm(weights, 0.3),
      clipApart: () => weights.map((weight, i) => clipGradNorm([weight], 0.1 * (i + 1))),
      step: () => optimizer.step(),
      read: () => weights.map(({ grad }) => grad.clone()),
      see: () => void weights.map(({ grad }) => grad),
      change: () => void first.grad.mul_(3),
      pause: () => void x.sum().item(),
    };
  }

  const partsOf = (model, names) => () => names.split(' ').flatMap((name) => model[name]() ?? []);

  /** The parts in brackets are one compiled function. */
  function assertAsEager(program, options) {
    const [eager, compiled] = [modelOf(options), modelOf(options)];
    const pieces = program.match(/\[.*?]|\w+/g).map((text) => {
      const names = text.replace(/[[\]]/g, '');
      const own = partsOf(compiled, names);
      return [names === text ? own : ft.compile(own), partsOf(eager, names)];
    });
    const assertAllSame = (actual, expected) =>
      expected.forEach((each, i) => assertSame(actual[i], each));
    for (let call = 0; call < 3; call++)
      for (const [actual, expected] of pieces) assertAllSame(actual(), expected());
    assertAllSame(compiled.weights, eager.weights);
    assertAllSame(compiled.read(), eager.read());
  }

  for (const program of [
    '[zero backward clip step]',
    '[zero backward step]',
    '[zero backward clip step] read',
    '[zero backward clip read step]',
    '[zero backward read clip step read]',
    '[zero backward change clip step]',
    '[zero backward clip change step]',
    '[zero backward clip clipApart step]',
    '[zero backward clipApart step step]',
    '[zero backward pause clip pause step]',
    '[zero backward clip] step',
    '[zero backward clip] clip [step]',
    '[zero backward] [backward clip step]',
    '[backward clip step]',
    'zero backward [clip step]',
  ])
    it(`are eager mode's in ${program}`, () => assertAsEager(program));

  it("are eager mode's for 16-bit weights, and for other optimizers", () => {
    const others = [SGD, Adafactor, Halving].map((Optimizer) => ({ Optimizer }));
    for (const options of [{ dtype: 'bfloat16' }, { dtype: 'float16' }, ...others])
      assertAsEager('[zero backward clip step]', options);
  });

  it('are neither cast nor scaled by a kernel, unless the program has seen them', () => {
    const countsFor = (names) => {
      const kernels = kernelsOf(partsOf(modelOf(), names));
      return ['cast', 'scaleAll'].map((name) => kernels.filter((each) => each === name).length);
    };
    const [casts, scalings] = countsFor('zero backward clip step');
    assert.equal(scalings, 0);
    assert.deepEqual(countsFor('zero backward see clip step'), [casts + 2, 1]);
  });

  it('take half the memory until they are read, and leave none behind', () => {
    const model = modelOf();
    const run = ft.compile(partsOf(model, 'zero backward clip step'));
    const allocatedAfter = (fn) => (
      ft.scope(() => void fn()),
      ft.memoryStats(device).allocatedBytes
    );
    for (let call = 0; call < 3; call++) allocatedAfter(run);
    const deferred = allocatedAfter(run);
    assert.ok(allocatedAfter(run) <= deferred);
    assert.ok(allocatedAfter(model.read) > deferred + 3 * WIDTH * WIDTH);
  });

  it('are saved in a checkpoint only until a step has used them', () => {
    const model = modelOf();
    const pending = () => Object.values(model.optimizer.pendingGradients());
    ft.compile(partsOf(model, 'zero backward clip'))();
    assert.deepEqual(
      pending().map(({ dtype }) => dtype),
      Array(3).fill('float32'),
    );
    ft.compile(partsOf(model, 'zero backward clip step'))();
    for (const [act, count] of [
      [() => {}, 0],
      [model.read, 0],
      [model.change, 1],
    ])
      assert.equal((act(), pending().length), count);
  });

  it('are written in full by a graph that is captured', () => {
    const [eager, captured] = [modelOf(), modelOf()];
    const names = 'zero backward clip step';
    const run = ft.compile(() => ft.enableGrad(partsOf(captured, names)));
    const capture = ft.capture(run);
    for (let call = 0; call < 3; call++) {
      partsOf(eager, names)();
      eager.read().forEach((grad, i) => assertSame(captured.weights[i].grad, grad));
      assert.ok(capture.replay());
    }
  });
});
