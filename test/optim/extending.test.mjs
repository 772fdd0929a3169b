import assert from 'node:assert/strict';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { fixture, unpack } from '../support/fixtures.mjs';
import { assertClose, assertSame, relativeError, valuesOf } from '../support/numbers.mjs';
import { samplesIn } from '../support/samples.mjs';
import { sampler } from '../support/tensors.mjs';

const { Adafactor, AdamW, GradScaler, Muon, Optimizer, SGD } = ft.optim;
const [LION] = /^class Lion .*?^}/ms.exec(samplesIn('custom-optimizers.md')[0]);
const Lion = new Function('ft', `return ${LION}`)(ft);

/** Its state starts from the weight's values, and its entries change places. */
class Swapping extends Optimizer {
  createState(weight) {
    return { older: weight, newer: weight };
  }

  update(weight, grad, state, { lr }) {
    weight.sub_(grad.add(state.older).mul(lr));
    [state.newer, state.older] = [weight, state.newer];
  }
}

const WRAPS = [(fn) => fn, (fn) => ft.compile(fn, { fullgraph: true })];

function stepOf(optimizer, scaler = new GradScaler({ enabled: false })) {
  return (grad) => {
    optimizer.zeroGrad();
    const terms = optimizer.parameters.map((weight) => weight.mul(grad).sum());
    scaler.scale(ft.stack(terms).sum()).backward();
    scaler.step(optimizer);
    scaler.update();
  };
}

onEachDevice("four steps of PyTorch's Muon and Adafactor", (device) => {
  for (const { name, options, start, grads, end } of fixture('matrix-optimizers').cases) {
    it(`${name} ${JSON.stringify(options)} on [${start.shape}]`, () => {
      for (const wrap of WRAPS) {
        const weight = unpack(start, { device, requiresGrad: true });
        const step = wrap(stepOf(new ft.optim[name]([weight], options)));
        for (const grad of unpack(grads, { device }).unbind()) step(grad.clone());
        if (name === 'Adafactor') assertClose(weight, end.values, { ulps: 10, scale: 1 });
        // Both round each of Muon's fifteen products to bfloat16.
        const moved = (x) => x.detach().sub(unpack(start, { device }));
        assert.ok(relativeError(moved(weight), moved(unpack(end, { device }))) < 2 ** -4);
      }
    });
  }
});

describe("an optimizer's options", () => {
  const weights = () => [ft.ones([2], { requiresGrad: true })];

  it('replace its defaults, unless they are undefined', () => {
    const { defaults } = new Lion(weights(), { lr: undefined, betas: [0.5, 0.6] });
    assert.deepEqual([defaults.lr, defaults.betas, defaults.weightDecay], [1e-4, [0.5, 0.6], 0]);
  });

  it('are refused with an unknown name, or of another type than the default', () => {
    const make = (options) => () => new Lion(weights(), options);
    assertFails(make({ learningRate: 0.5 }), 'INVALID_ARGUMENT', /^Lion: .*learningRate/);
    assertFails(make({ weightDecay: '1' }), 'INVALID_ARGUMENT', /^Lion: weightDecay must be/);
  });
});

onEachDevice('an optimizer written on the base class', (device) => {
  const weightOf = (dtype) => sampler(device)([3, 4], { dtype, requiresGrad: true });
  const grads = [2, 3, 4, 5].map((seed) => () => sampler(device, seed)([3, 4]));
  const trained = (make, batches, { wrap = WRAPS[0], scaler, dtype } = {}) => {
    const optimizer = make([weightOf(dtype)]);
    const step = wrap(stepOf(optimizer, scaler));
    for (const batch of batches) step(batch());
    return { optimizer, step, weight: optimizer.parameters[0] };
  };

  for (const Class of [Lion, Swapping, Muon, Adafactor]) {
    const make = (weights) => new Class(weights, { lr: 0.1 });

    it(`${Class.name} skips a step that overflows, in one graph`, () => {
      const overflow = () => ft.full([3, 4], Infinity, { device });
      for (const wrap of WRAPS) {
        const [plain, skipping] = [grads, grads.toSpliced(1, 0, overflow)].map((batches) =>
          trained(make, batches, { wrap, scaler: new GradScaler({ initScale: 4 }) }),
        );
        assertSame(skipping.weight, plain.weight);
        for (const [key, value] of Object.entries(plain.optimizer.stateDict()))
          assertSame(skipping.optimizer.stateDict()[key], value, key);
        if (Class !== Swapping) assert.equal(skipping.step.stats?.traces ?? 1, 1);
      }
    });

    it(`${Class.name} resumes in a fresh optimizer, with master weights`, async () => {
      const dtype = 'bfloat16';
      const [whole, half] = [grads, grads.slice(0, 2)].map((all) => trained(make, all, { dtype }));
      const folder = mkdtempSync(join(tmpdir(), 'flashtrace-'));
      const path = join(folder, 'run.safetensors');
      const fresh = make(
        [ft.keep(half.weight.detach().clone())].map((x) => new ft.nn.Parameter(x)),
      );
      try {
        await ft.saveCheckpoint(path, { optimizer: half.optimizer });
        await ft.loadCheckpoint(path, { optimizer: fresh });
      } finally {
        rmSync(folder, { recursive: true });
      }
      for (const grad of grads.slice(2)) stepOf(fresh)(grad());
      assertSame(
        fresh.stateDict()['0.masterWeight'],
        whole.optimizer.stateDict()['0.masterWeight'],
      );
      assertSame(fresh.parameters[0], whole.weight);
    });
  }

  it('takes assignments to its state together', () => {
    for (const wrap of WRAPS) {
      const weight = ft.tensor(8, { device, requiresGrad: true });
      const step = wrap(stepOf(new Swapping([weight], { lr: 0.5 })));
      const values = [0, 1, 2].map(() => (step(ft.zeros([], { device })), weight.item()));
      assert.deepEqual(values, [4, 0, -2]);
    }
  });

  it('gives each group its own settings, which may change between steps', () => {
    for (const [Class, own] of [
      [Lion, { betas: [0.1, 0.5], weightDecay: 0.3 }],
      [AdamW, { betas: [0.1, 0.5], eps: 0.1 }],
      [SGD, { momentum: 0.5, nesterov: true }],
      [Muon, { momentum: 0.2, nsSteps: 1 }],
    ]) {
      for (const wrap of WRAPS) {
        const groups = [{ ...own }, {}, {}].map((each) => ({ params: [weightOf()], ...each }));
        const optimizer = new Class(groups, { lr: 0.1 });
        optimizer.stateDict();
        Object.assign(optimizer.paramGroups[2], own);
        const step = wrap(stepOf(optimizer));
        for (const grad of grads) step(grad());
        [own, {}, own].forEach((options, i) => {
          const alone = trained((all) => new Class(all, { lr: 0.1, ...options }), grads, { wrap });
          assertClose(optimizer.parameters[i], valuesOf(alone.weight), { scale: 1 });
        });
      }
    }
  });

  it("calls the update of Adam's subclass", () => {
    class Clamped extends AdamW {
      update(weight, grad, state, settings) {
        super.update(weight, grad.clamp(-1, 1), state, settings);
      }
    }
    const clamped = grads.map((grad) => () => grad().clamp(-1, 1));
    assertSame(
      trained((weights) => new Clamped(weights), grads).weight,
      trained((weights) => new AdamW(weights), clamped).weight,
    );
  });
});

describe('a mistake in an optimizer', () => {
  const weights = () => [ft.ones([2], { requiresGrad: true })];
  const stepWith = (methods) => () => {
    class Own extends Swapping {}
    Object.assign(Own.prototype, methods);
    stepOf(new Own(weights(), {}))(1);
  };

  it('is an error that names it', () => {
    for (const [attempt, pattern] of [
      [() => new (class Own extends Optimizer {})(weights(), {}), /Own needs a method update/],
      [() => new Lion([{ params: weights(), beta: 1 }]), /one of params, lr, betas.*'beta'/],
      [() => new Lion([{ params: weights(), weightDecay: '1' }]), /weightDecay must be a finite/],
      [() => (new AdamW(weights()).paramGroups[0].betas = [1, 1]), /betas must be two numbers/],
      [() => (new SGD(weights()).momentum = 0.5), /momentum must be set on each of paramGroups/],
      [() => new Swapping(weights(), { params: 1 }), /each setting's name/],
      [stepWith({ createState: () => ({ count: 0 }) }), /createState: count must be a tensor/],
      [stepWith({ createState: (grad) => ({ grad }) }), /other than grad/],
      [stepWith({ update: (w, g, state) => (state.late ??= g) }), /state.late is not among/],
    ])
      assertFails(attempt, 'INVALID_ARGUMENT', pattern);
    assertFails(() => new Muon(weights()), 'SHAPE_MISMATCH', /parameters\[0\] must be a matrix/);
  });
});
