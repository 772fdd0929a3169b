// Adam writes the 16-bit copy of each weight that a compiled step's next call reads.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertSame } from '../support/numbers.mjs';
import { deterministically, kernelsOf } from './support.mjs';

onEachDevice("the weights' 16-bit copies", (device) => {
  deterministically();

  function trainer({ layers = 2, dtype = 'bfloat16', after = () => {}, seed = 0 } = {}) {
    ft.manualSeed(seed);
    const linears = Array.from({ length: layers }, () => new ft.nn.Linear(8, 8, { device }));
    const model = new ft.nn.Sequential(...linears);
    const optimizer = new ft.optim.AdamW(model.parameters(), { lr: 0.05 });
    const scaler = new ft.optim.GradScaler({ initScale: 4 });
    const step = (x) => {
      optimizer.zeroGrad();
      const loss = ft.autocast(dtype, () => model.forward(x).to('float32').square().mean());
      if (dtype === 'float16') {
        scaler.scale(loss).backward();
        scaler.step(optimizer);
        scaler.update();
      } else {
        loss.backward();
        optimizer.step();
      }
      after(linears[0].weight);
      return loss;
    };
    return { model, weight: linears[0].weight, step };
  }

  const batch = (rows, value = 1) => ft.full([rows, 8], value, { device });

  /** `between(trainer, call)` runs before each call, and may give its batch. */
  function assertAgrees(options, between = () => {}) {
    const [eager, compiled] = [trainer(options), trainer(options)];
    const run = ft.compile(compiled.step);
    for (let call = 0; call < 8; call++) {
      const [x] = [eager, compiled].map((each) => between(each, call) ?? batch(4));
      assertSame(run(x), eager.step(x));
      assertSame(compiled.weight, eager.weight);
    }
  }

  function castsOf(options, settings) {
    const { step } = trainer(options);
    return kernelsOf(ft.compile(step, settings), batch(4)).filter((name) => name === 'cast').length;
  }

  it('take the place of a cast for each weight and bias, unless there is a memory budget', () => {
    assert.equal(castsOf({}, { memoryBudget: 2 ** 30 }) - castsOf(), 4);
    assertAgrees();
  });

  it('are cast again after anything else has changed a weight', () => {
    const changes = [
      ({ weight }) => ft.noGrad(() => weight.mul_(0.5)),
      ({ weight }) => weight.detach().select(0, 1).fill_(2),
      ({ model }) => model.loadStateDict(trainer({ seed: 5 }).model.stateDict()),
      ({ step }) => step(batch(2)),
      ({ step }) => ft.compile(step)(batch(2)),
      ({ model }) => model.to('bfloat16').to('float32'),
    ];
    for (const change of changes)
      assertAgrees({}, (own, call) => void (call % 3 === 2 && change(own)));
  });

  it('are cast again before the early launch of a long step', () => {
    const change = ({ weight }, call) => void (call === 6 && weight.detach().mul_(-1));
    assertAgrees({ layers: 40 }, change);
  });

  it('are not kept for a weight that the step also changes otherwise', () => {
    const after = (weight) => weight.detach().clamp_(-0.1, 0.1);
    assert.equal(castsOf({ after }, { memoryBudget: 2 ** 30 }) - castsOf({ after }), 3);
    assertAgrees({ after });
  });

  it('stay right over a skipped step', () => {
    assertAgrees({ dtype: 'float16' }, (_, call) => batch(4, call === 3 ? Infinity : 1));
  });

  it('serve batches of every shape, and models that take turns', () => {
    assertAgrees({}, (_, call) => batch(2 + (call % 3)));
    const [eager, compiled] = [0, 1].map(() => [1, 2].map((seed) => trainer({ seed })));
    const run = ft.compile((step, x) => step(x));
    for (const turn of [0, 1, 0, 0, 1, 1])
      assertSame(run(compiled[turn].step, batch(4)), eager[turn].step(batch(4)));
  });

  it('are not kept where the gradients would have had room for them', () => {
    const linears = Array.from({ length: 6 }, () => new ft.nn.Linear(1024, 1024, { device }));
    const model = new ft.nn.Sequential(...linears);
    const optimizer = new ft.optim.AdamW(model.parameters());
    const step = (x) => {
      optimizer.zeroGrad();
      ft.autocast('bfloat16', () => model.forward(x).sum()).backward();
      optimizer.step();
    };
    const [plain, budgeted] = [undefined, { memoryBudget: 2 ** 30 }].map((settings) =>
      kernelsOf(ft.compile(step, settings), ft.ones([2, 1024], { device })),
    );
    assert.deepEqual(plain, budgeted);
  });
});
