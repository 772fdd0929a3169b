import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { smallStep } from '../support/small-step.mjs';
import { assertLikeEager, deterministically, thisLine } from './support.mjs';

onEachDevice('verify', (device) => {
  deterministically();

  /** `body(x, state)` must pass until `state` goes from `before` to `after`, and again once it is back. */
  function assertStale(body, before, after, ...patterns) {
    let state = before;
    const compiled = ft.compile((x) => body(x, state), { verify: true });
    const call = () => compiled(ft.ones([2], { device }));
    call();
    call();
    state = after;
    for (const pattern of patterns)
      assertFails(call, 'TRACING', typeof pattern === 'function' ? pattern() : pattern);
    state = before;
    call();
  }

  it('traces on each call, compiles once, and changes no result', () => {
    assertLikeEager((wrap) => {
      const { model, step, batch } = smallStep(device, 'float32');
      const noisy = (x, y) => step(ft.dropout(x, { p: 0.5 }), y.add(ft.tensor(1, { device })));
      const run = wrap(noisy, { verify: true });
      const losses = [0, 1, 2].map(() => run(...batch()));
      if (run.stats) assert.deepEqual(run.stats, { calls: 3, traces: 3, compiles: 1 });
      return [losses, model.parameters()];
    });
  });

  it('names a stale number, with its op and line', () => {
    let line;
    const body = (x, by) => ((line = thisLine()), x.exp().mul(by));
    assertStale(body, 2, 3, /in mul at .*, y was 2, and is now 3\./, () => line);
  });

  it("names a score mod's stale number, and passes a new closure that does the same", () => {
    const attend = (x, gain) => {
      const q = x.view([1, 1, 1, 2]).to('cpu');
      return ft.attention(q, q, q, { scoreMod: (score) => score.mul(gain) });
    };
    assertStale(attend, 2, 3, /in attentionForward at .*, scoreMod was/);
  });

  it('names a stale branch, also one that only adds ops at the end', () => {
    assertStale((x, up) => (up ? x.exp() : x.log()), true, false, /reaches log at .* not exp at/);
    const extra = (x, more) => void (x.add_(1), more && x.mul_(2));
    assertStale(extra, false, true, /reaches mul_ at .* not the end of the body/);
    assertStale(extra, true, false, /reaches the end of the body, and not mul_ at/);
  });

  it('names a variable that was bound to another tensor', () => {
    const [first, second] = [0, 1].map(() => ft.ones([2], { device }));
    assertStale((x, y) => x.add(y), first, second, /in add at .*, y was captured tensor #\d+/);
  });

  it('names stale host data, however long, and a stale view', () => {
    const data = (last) => Float32Array.from({ length: 500 }, (_, i) => (i === 499 ? last : 0));
    assertStale((_, values) => ft.tensor(values, { device }), data(1), data(2), /was host data/);
    assertStale((x, i) => x.select(0, i).neg(), 0, 1, /offset 0\), and is now .* offset 1\)/);
  });

  it('names a stale result, and a gradient that is no longer reset', () => {
    assertStale((x, step) => ({ x, step }), 1, 2, /result\.step was 1, and is now 2/);
    const weight = ft.ones([1], { device, requiresGrad: true });
    assertStale((_, resets) => void (resets && (weight.grad = null)), false, true, /grad 0/);
  });

  it('runs nothing of a stale call', () => {
    const total = ft.zeros([1], { device });
    let amount = 1;
    const add = ft.compile(() => void total.add_(amount), { verify: true });
    add();
    amount = 5;
    assertFails(add, 'TRACING', /JavaScript state/);
    assert.equal(total.item(), 1);
  });

  it('has nothing to object to in a function with a break', () => {
    let by = 0;
    const compiled = ft.compile((x) => x.mul(++by).item(), { verify: true });
    assert.deepEqual(
      [0, 1, 2].map(() => compiled(ft.ones([1], { device }))),
      [1, 2, 3],
    );
  });
});
