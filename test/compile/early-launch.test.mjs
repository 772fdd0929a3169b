// A long graph's first kernels go out while its body still runs, and that never changes a result.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { Executable } from '../../dist/compile/run/executable.js';
import { onGpu } from '../support/devices.mjs';
import { assertSame } from '../support/numbers.mjs';

onGpu('the early launch of a graph', (device) => {
  const { run } = Executable.prototype;
  /** For each graph that has run, whether its head had gone ahead. */
  let early;
  beforeEach(() => {
    early = [];
    Executable.prototype.run = function (places, firstStep, endStep) {
      if (endStep === undefined) early.push(firstStep === 1);
      return run.call(this, places, firstStep, endStep);
    };
  });
  afterEach(() => void (Executable.prototype.run = run));

  /** 300 ops on small whole numbers, so that fusion rounds nothing. `at(layer, x)` may replace `x`. */
  function chain(x, weight, at = () => {}) {
    for (let layer = 0; layer < 100; layer++) {
      x = x.matmul(weight).add(1).remainder(7);
      x = at(layer, x) ?? x;
    }
    return x;
  }

  /** Calls `make()`'s function eagerly and compiled, each with its own state, and new inputs each time. */
  function compare(calls, make) {
    const [eager, compiled] = [make(), ft.compile(make())];
    ft.manualSeed(0);
    for (let call = 0; call < calls; call++) {
      const draw = () => ft.randint(0, 3, [2, 2], { device }).to('float32');
      const inputs = [draw(), draw()];
      const [expected, actual] = [eager, compiled].map((fn) =>
        fn(...inputs.map((x) => x.clone()), call),
      );
      assertSame(actual, expected, `call ${call}`);
    }
  }

  it('starts once the same graph has run twice', () => {
    compare(4, () => (x, weight) => chain(x, weight));
    assert.deepEqual(early, [false, false, true, true]);
  });

  it('gives way where the body goes elsewhere, and then waits longer', () => {
    compare(
      9,
      () => (x, weight, call) =>
        chain(x, weight, (layer, y) => (call === 3 && layer === 60 ? y.neg() : y)),
    );
    assert.deepEqual(early.map(Number), [0, 0, 1, 0, 0, 0, 0, 0, 1]);
  });

  it('gives way where the body keeps, or reads, one of its first results', () => {
    compare(4, () => (x, weight, call) => {
      let kept;
      const out = chain(x, weight, (layer, y) => void (layer === 2 && call === 3 && (kept = y)));
      return kept ?? out;
    });
    compare(4, () => (x, weight, call) => {
      let first;
      return chain(x, weight, (layer, y) => {
        first ??= y;
        return layer === 50 && call === 3 ? y.add(first.sum().item()) : y;
      });
    });
  });

  it('changes a tensor only once, and only if the body does', () => {
    compare(
      5,
      () => (x, weight, call) =>
        chain(x, weight, (layer, y) => {
          if (layer === 5) weight.add_(1);
          return layer === 70 && call === 3 ? y.add(weight) : y;
        }),
    );
  });
});
