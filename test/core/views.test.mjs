import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { seeded } from '../../selftest/random.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';

/** Views of a [4, 4] tensor that can be written to. */
const WRITABLE = [
  (x) => x,
  (x) => x.narrow(1, 1, 2),
  (x) => x.narrow(0, 2, 0),
  (x) => x.select(1, 3),
  (x) => x.at(2),
  (x) => x.at(1, 2),
  (x) => x.slice(0, 1, null, 2).slice(1, 0, null, 3),
  (x) => x.split([1, 3])[1],
  (x) => x.unbind(1)[2],
  (x) => x.transpose(0, 1).narrow(0, 1, 2).unsqueeze(1),
  (x) => x.diagonal(1),
  (x) => x.unfold(1, 2, 2).select(1, 1),
  (x) => x.to(x.dtype),
];
const READABLE = [...WRITABLE, (x) => x.narrow(0, 1, 1).expand([2, 3, 4])];

/** Each in place, and out of place. */
const CHANGES = [
  [(x, w) => x.copy_(w), (x, w) => w.expand(x.shape)],
  [(x, w) => x.mul_(w), (x, w) => x.mul(w)],
  [(x, w) => x.add_(w), (x, w) => x.add(w)],
  [(x) => x.mul_(-2), (x) => x.mul(-2)],
  [(x) => x.fill_(3), (x) => x.newFull(x.shape, 3)],
  [(x) => x.clamp_(-2.5, 2.5), (x) => x.clamp(-2.5, 2.5)],
];

const BASES = [
  (x) => x.mul(1),
  (x) => x.mul(1).transpose(0, 1),
  (x) => ft.zerosLike(x),
  (x) => x.mul(1).detach(),
  (x) => ft.cat([x, x], 1).narrow(1, 3, 4).detach(),
  (x) => ft.scope(() => ft.cat([x, x], 1).narrow(1, 2, 4)),
];

onEachDevice('gradients through a change to a view', (device) => {
  const leaf = (values) => ft.tensor(values, { device, requiresGrad: true });
  const grid = () => ft.arange(16, { device }).view([4, 4]);

  function program(seed, isInPlace) {
    const { int, pick } = seeded(seed);
    const makeBase = pick(BASES);
    const steps = Array.from({ length: int(1, 4) }, () => [pick(WRITABLE), pick(CHANGES)]);
    const reads = [pick(READABLE), pick(READABLE), steps[0][0]];
    return (x, w) => {
      let base = makeBase(x);
      const earlyViews = reads.map((read) => read(base));
      for (const [part, [change, changed]] of steps) {
        if (isInPlace) change(part(base), w);
        else {
          const values = changed(part(base), w).flatten();
          base = base.flatten().scatter(0, part(grid()).flatten(), values).view([4, 4]);
        }
      }
      const results = [base, ...(isInPlace ? earlyViews : reads.map((read) => read(base)))];
      const start = x.square().sum().add(w.square());
      return results.reduce(
        (sum, result, i) =>
          sum.add(
            result
              .square()
              .sum()
              .mul(i + 1),
          ),
        start,
      );
    };
  }

  // Every number is a small multiple of 1/4, so no sum depends on its order.
  const inputs = () => [leaf(grid().remainder(5).sub(2).toArray()), leaf(2)];
  function derivatives(fn, isSecondOrder) {
    const leaves = inputs();
    const loss = fn(...leaves);
    const first = ft.grad(loss, leaves, { createGraph: isSecondOrder });
    const second = isSecondOrder ? ft.grad(first[0].sum().add(first[1]), leaves) : [];
    return [loss, ...first, ...second].map((tensor) => tensor.add(0).toArray());
  }

  it('are those of the same program written out of place, to second order', () => {
    for (let seed = 1; seed <= 150; seed++)
      ft.scope(() =>
        assert.deepEqual(
          derivatives(program(seed, true), true),
          derivatives(program(seed, false), true),
          `seed ${seed}`,
        ),
      );
  });

  it('are the same when compiled or checkpointed', () => {
    for (let seed = 1; seed <= 15; seed++) {
      const fn = program(seed, true);
      const compiled = ft.compile(fn, { fullgraph: true });
      for (const other of [compiled, compiled, (...args) => ft.checkpoint(fn, ...args)])
        ft.scope(() => assert.deepEqual(derivatives(other), derivatives(fn), `seed ${seed}`));
    }
  });

  it("give PyTorch's values for a buffer that is filled row by row", () => {
    const w = leaf([2, 3]);
    const states = ft.zeros([3, 2], { device });
    const last = states.at(2);
    states.at(0).copy_(w);
    for (const row of [1, 2])
      states.at(row).copy_(
        states
          .at(row - 1)
          .clone()
          .mul(w),
      );
    states.mul_(2);
    assert.equal(last.requiresGrad, true);
    const [ofW, ofStates] = ft.grad(last.sum(), [w, states]);
    assert.deepEqual(ofW.toArray(), [24, 54]);
    assert.deepEqual(ofStates.flatten().toArray(), [0, 0, 0, 0, 1, 1]);
  });

  it('reach a view that outlives its base', () => {
    const w = leaf([2, 3]);
    const part = ft.scope(() => w.mul(2).narrow(0, 1, 1).mul_(5));
    assert.deepEqual(ft.grad(part.sum(), w)[0].toArray(), [0, 10]);
  });

  it('are refused where they cannot follow, also for a tensor that had none before', () => {
    const w = leaf([2, 3]);
    const fresh = [() => ft.ones([4], { device }), () => ft.ones([4], { device }).detach()];
    for (const make of fresh) {
      const [left, right] = ft.scope(() => make().split(2));
      left.copy_(w);
      for (const use of [() => right.sum(), () => right.mul_(2), () => make().at(0).add_(right)])
        assertFails(use, 'AUTOGRAD', /another view/);

      const base = make();
      const windows = base.unfold(0, 3, 1);
      base.narrow(0, 0, 2).copy_(w);
      assertFails(() => windows.sum(), 'AUTOGRAD', /another view/);
    }
    const base = w.mul(2);
    ft.noGrad(() => base.narrow(0, 0, 2)).mul_(w);
    assertFails(() => base.sum(), 'AUTOGRAD', /another view/);
  });
});
