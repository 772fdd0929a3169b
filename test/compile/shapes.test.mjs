import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import collector from '../../dist/backend/collector.js';
import { onEachDevice } from '../support/devices.mjs';
import { smallStep } from '../support/small-step.mjs';
import { sampler } from '../support/tensors.mjs';
import { assertLikeEager, deterministically, warningsOf } from './support.mjs';

/** Other processes add to the wall time and other threads to the CPU time, so the less is the truer. */
function hostTime(fn) {
  const [wall, cpu] = [performance.now(), process.cpuUsage()];
  fn();
  const { user, system } = process.cpuUsage(cpu);
  return Math.min(performance.now() - wall, (user + system) / 1000);
}

onEachDevice('100 lengths of the small step', (device) => {
  it('take one compile, flat memory, and at most 20 ms of host time each', () => {
    const { step, batch } = smallStep(device, 'bfloat16');
    const compiled = ft.compile(step, { fullgraph: true });
    // A device's graphs share a block of scratch memory, of which short lengths' kernels need most.
    const holder = ft.compile(step);
    for (const length of [2, 4, 8, 16, 32, 64])
      ft.scope(() => [holder, holder].forEach((run) => run(...batch(length))));
    const [costs, allocated] = [[], []];
    const visit = (length) => {
      const args = batch(length);
      const [first, second] = [0, 1].map(() => hostTime(() => compiled(...args)));
      // On the CPU the kernels are host time too, and both calls run them.
      costs.push(device === 'cpu' ? first - second : first);
    };
    const collections = collector.fullCollections;
    const warnings = warningsOf(() => {
      for (let length = 101; length > 1; length--) {
        ft.scope(() => visit(length));
        allocated.push(ft.memoryStats(device).allocatedBytes);
      }
    });
    assert.deepEqual([compiled.stats, warnings], [{ calls: 200, traces: 100, compiles: 1 }, []]);
    assert.ok(Math.max(...allocated) <= allocated[0], `bytes: ${allocated}`);
    // A closure over tensors that only a new trace calls would force one for each length.
    assert.ok(collector.fullCollections - collections < 25, 'full collections');
    assert.equal(holder.stats.calls, 12);
    const median = costs.sort((a, b) => a - b)[50];
    assert.ok(median <= 20, `${median} ms`);
  });
});

onEachDevice('a new shape', (device) => {
  deterministically();

  /** Checks each shape against eager mode, and gives the count of compiles. */
  function compilesFor(fn, shapes) {
    let run;
    assertLikeEager((wrap) => {
      run = wrap(fn);
      return shapes.map((shape) => run(sampler(device)(shape)));
    });
    return run.stats.compiles;
  }

  const SHAPES = [
    [2, 4],
    [3, 4],
    [5, 10],
    [7, 34],
  ];

  it('compiles nothing where the body computes with sizes', () => {
    const fn = (x) => {
      const [rows, length] = x.shape;
      const positions = ft.arange(length, { device }).div(Math.sqrt(length));
      return x
        .add(positions)
        .narrow(1, length / 2, length / 2)
        .sum(0)
        .div(rows);
    };
    assert.equal(compilesFor(fn, SHAPES), 1);
  });

  it('compiles once for each way that a branch on a size goes', () => {
    assert.equal(
      compilesFor((x) => (x.shape[1] > 4 ? x.exp() : x.sin().neg()), SHAPES),
      2,
    );
    assert.equal(
      compilesFor((x) => x.mul(x.shape[1] > 4 ? 3 : 5), SHAPES),
      1,
    );
  });

  it('compiles nothing in a function with a break', () => {
    assert.equal(
      compilesFor((x) => x.div(x.abs().max().item()), SHAPES),
      2,
    );
  });
});
