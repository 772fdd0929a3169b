import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { smallStep } from '../support/small-step.mjs';
import { assertLikeEager, deterministically } from './support.mjs';

onEachDevice('verify', (device) => {
  deterministically();

  it('compiles once, and changes no result', () => {
    assertLikeEager((wrap) => {
      const { model, step, batch } = smallStep(device, 'float32');
      const noisy = (x, y) => step(ft.dropout(x, { p: 0.5 }), y.add(ft.tensor(1, { device })));
      const run = wrap(noisy, { verify: true });
      const losses = [0, 1, 2].map(() => run(...batch()));
      if (run.stats) assert.deepEqual(run.stats, { calls: 3, traces: 1, compiles: 1 });
      return [losses, model.parameters()];
    });
  });

  it('finds a tensor that is first kept after any number of calls', () => {
    let [calls, kept] = [0];
    const body = (x) => {
      const doubled = x.mul(2);
      if (++calls === 300) kept = doubled;
      return doubled.sum();
    };
    const run = ft.compile(body, { verify: true });
    for (let i = 1; i <= 300; i++) run(ft.full([2], i, { device }));
    assert.deepEqual(kept.toArray(), [600, 600]);
  });
});
