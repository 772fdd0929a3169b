import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';

const { AdamW, SGD, LambdaLR, cosineSchedule, linearSchedule } = ft.optim;

const leaves = (device) =>
  [0, 1, 2].map((i) => ft.tensor([1 + i, -2], { device, requiresGrad: true }));
const ratesOf = (optimizer) => optimizer.paramGroups.map(({ lr }) => lr);

function stepOf(weights, ...optimizers) {
  return () => {
    for (const optimizer of optimizers) optimizer.zeroGrad();
    ft.cat(weights).pow(2).sum().backward();
    for (const optimizer of optimizers) optimizer.step();
  };
}

onEachDevice('parameter groups', (device) => {
  before(() => ft.setDeterministic(true));
  after(() => ft.setDeterministic(false));

  for (const Optimizer of [AdamW, SGD]) {
    it(`make one ${Optimizer.name} equal to several, and new rates need no new trace`, () => {
      const [shared, own] = [{ lr: 0.1, weightDecay: 0.2 }, [{}, { lr: 0.03 }, { weightDecay: 0 }]];
      const [expected, actual] = [leaves(device), leaves(device)];
      const several = own.map(
        (options, i) => new Optimizer([expected[i]], { ...shared, ...options }),
      );
      const one = new Optimizer(
        own.map((options, i) => ({ params: [actual[i]], ...options })),
        shared,
      );
      const step = ft.compile(stepOf(actual, one), { fullgraph: true });
      for (const lr of [0.05, 0.02, 0.01]) {
        step();
        stepOf(expected, ...several)();
        one.lr = several[0].lr = several[2].lr = lr;
        one.paramGroups[1].lr = several[1].lr /= 2;
      }
      assert.deepEqual(ft.cat(actual).toArray(), ft.cat(expected).toArray());
      assert.equal(step.stats.traces, 1);
    });
  }

  it('resume with a schedule to the same bits, whichever is made first', () => {
    const grouped = (weights) =>
      new AdamW([{ params: weights.slice(1) }, { params: [weights[0]], lr: 0.3 }], { lr: 0.1 });
    const schedule = cosineSchedule(9, { warmupSteps: 2 });
    const run = (weights, optimizer, scheduler) => {
      for (let i = 0; i < 4; i++) [stepOf(weights, optimizer)(), scheduler.step()];
      return ft.cat(weights).toArray();
    };
    const weights = leaves(device);
    const optimizer = grouped(weights);
    const scheduler = new LambdaLR(optimizer, schedule);
    run(weights, optimizer, scheduler);

    const copies = weights.map((weight) => new ft.nn.Parameter(weight.detach().clone()));
    const restored = grouped(copies);
    restored.loadStateDict(optimizer.stateDict());
    assert.deepEqual(ratesOf(restored), ratesOf(optimizer).map(Math.fround));
    const rescheduled = new LambdaLR(restored, schedule);
    rescheduled.loadStateDict(scheduler.stateDict());
    assert.deepEqual(run(copies, restored, rescheduled), run(weights, optimizer, scheduler));
  });
});

describe('parameter groups', () => {
  it('are one for a plain list, whose state dict has only lr', () => {
    const optimizer = new SGD(leaves());
    optimizer.paramGroups[0].lr = 0.5;
    assert.deepEqual([optimizer.lr, Object.keys(optimizer.stateDict())], [0.5, ['lr']]);
  });

  it('refuse what would be ambiguous', () => {
    const params = leaves();
    assertFails(
      () => new SGD([{ params }, { params }]),
      'INVALID_ARGUMENT',
      /\[1\]\.params must be in no earlier group/,
    );
    assertFails(() => new SGD([{ params, eps: 1 }]), 'INVALID_ARGUMENT', /group 0.*'eps'/);
    assertFails(() => new SGD([{ lr: 1 }]), 'INVALID_ARGUMENT', /params must be an array/);
    assertFails(() => new SGD([{ params: [] }]), 'INVALID_ARGUMENT', /at least one/);
    assertFails(
      () => (new SGD([{ params, lr: 1 }]).lr = 2),
      'INVALID_ARGUMENT',
      /set on paramGroups/,
    );
  });
});

describe('schedules', () => {
  const factors = (schedule) =>
    Array.from({ length: 8 }, (_, step) => Number(schedule(step).toFixed(4)));

  it('warm up, fall, and stay', () => {
    assert.deepEqual(
      factors(linearSchedule(6, { warmupSteps: 2 })),
      [0, 0.5, 1, 0.75, 0.5, 0.25, 0, 0],
    );
    assert.deepEqual(
      factors(cosineSchedule(3, { finalFactor: 0.2 })),
      [1, 0.8, 0.4, 0.2, 0.2, 0.2, 0.2, 0.2],
    );
  });

  it("scale each group's own rate", () => {
    const [a, b] = leaves();
    const optimizer = new SGD([{ params: [a] }, { params: [b], lr: 4 }], { lr: 1 });
    const scheduler = new LambdaLR(optimizer, (step) => step / 2);
    assert.deepEqual(ratesOf(optimizer), [0, 0]);
    scheduler.step();
    assert.deepEqual(ratesOf(optimizer), [0.5, 2]);
    ft.compile(() => scheduler.step(), { fullgraph: true })();
    assert.deepEqual(ratesOf(optimizer), [1, 4]);
  });

  it('refuse bad arguments', () => {
    assertFails(() => cosineSchedule(5, { warmupSteps: 6 }), 'INVALID_ARGUMENT', /warmupSteps/);
    assertFails(
      () => new LambdaLR(new SGD(leaves()), () => NaN),
      'INVALID_ARGUMENT',
      /schedule\(0\)/,
    );
    assertFails(() => new LambdaLR({}, () => 1), 'INVALID_ARGUMENT', /an optimizer/);
  });
});
