// Each loop has a process to itself, so that no other test's garbage is in its counts.
import assert from 'node:assert/strict';
import { onEachDevice, onGpu } from '../support/devices.mjs';
import { inChild } from '../support/process.mjs';

const MIB = 2 ** 20;
const QUICK = { env: { FLASHTRACE_DEBUG_MEMORY: '', FLASHTRACE_THREADS: '1' } };

/** Runs in a child process: trains with no `await`, and measures a fifth of the way in and at the end. */
function trainFor(ft, device, style, steps) {
  require('node:v8').setFlagsFromString('--expose-gc');
  const collect = require('node:vm').runInNewContext('gc');
  // Live objects, which make each full collection slow and rare.
  globalThis.ballast = Array.from({ length: 1e6 }, (_, i) => ({ i, list: [i] }));
  const weight = ft.randn([64], { device, requiresGrad: true });
  const optimizer = new ft.optim.AdamW([weight]);
  const body = () => {
    optimizer.zeroGrad();
    const loss = weight.mul(weight).sum();
    loss.backward();
    optimizer.step();
    return [loss, ft.empty([2 ** 15], { device })];
  };
  const step = {
    eager: body,
    compiled: ft.compile(body),
    scoped: () => ft.scope(() => void body()),
  }[style];
  return [steps / 5, steps - steps / 5].map((count) => {
    for (let i = 0; i < count; i++) step();
    const { peakBytes, reservedBytes } = ft.memoryStats(device);
    const { rss, heapTotal } = process.memoryUsage();
    collect();
    const held = ft.memoryStats(device).allocatedBytes;
    return {
      peakBytes,
      reservedBytes,
      held,
      native: rss - heapTotal,
      heap: process.memoryUsage().heapUsed,
    };
  });
}

/** Runs in a child process: counts the full collections that the heap asks for. */
function holdAndDrop(ft, device, mebibytes, steps) {
  require('node:v8').setFlagsFromString('--expose-gc');
  const collect = require('node:vm').runInNewContext('gc');
  const { canonical, runtimeOf } = require('./dist/backend/device.js');
  let full = 0;
  runtimeOf(canonical(device)).addon.setCollector((isFull) => {
    full += isFull;
    return isFull ? collect() : collect({ type: 'minor' });
  });
  const step = () => Array.from({ length: mebibytes / 16 }, () => ft.empty([2 ** 22], { device }));
  for (let i = 0; i < steps; i++) step();
  return { full, peakBytes: ft.memoryStats(device).peakBytes };
}

onEachDevice('a long run', (device) => {
  let scoped;
  before(() => ([, scoped] = inChild(trainFor, [device, 'scoped', 100], QUICK)));

  for (const style of ['eager', 'compiled']) {
    it(`of 10,000 ${style} steps that each drop 128 KiB holds flat memory`, () => {
      const [early, late] = inChild(trainFor, [device, style, 10_000], QUICK);
      const figures = JSON.stringify({ early, late, scoped });
      assert.ok(early.heap > 100e6, figures);
      assert.ok(late.peakBytes <= 2 * scoped.peakBytes + 256 * MIB, figures);
      const growth = { peakBytes: 4, reservedBytes: 32, held: 2, native: 32, heap: 2 };
      for (const [name, mebibytes] of Object.entries(growth))
        assert.ok(late[name] <= early[name] + mebibytes * MIB, `${name} grew: ${figures}`);
    });
  }

  for (const mebibytes of [320, 640]) {
    it(`of steps that each hold ${mebibytes} MiB to their end seldom forces a full collection`, () => {
      const { full, peakBytes } = inChild(holdAndDrop, [device, mebibytes, 100], QUICK);
      assert.ok(full > 0 && full <= 10, `100 steps forced ${full}`);
      assert.ok(peakBytes <= (2 * mebibytes + 256) * MIB, `the peak was ${peakBytes / MIB} MiB`);
    });
  }

  for (const compiles of [false, true]) {
    it(`goes on unharmed after ${compiles ? 'a compiled' : 'an eager'} step runs out of memory`, () => {
      const [unbroken, broken] = inChild(
        (ft, device, compiles) =>
          [
            [4, 4, 4],
            [4, 2 ** 36, 4, 2 ** 36, 4],
          ].map((batches) => {
            ft.manualSeed(1);
            const layer = new ft.nn.Linear(16, 16, { device });
            const optimizer = new ft.optim.AdamW(layer.parameters());
            const body = (x) => {
              optimizer.zeroGrad();
              layer.forward(x).tanh().mean().backward();
              optimizer.step();
            };
            const [step, row] = [compiles ? ft.compile(body) : body, ft.randn([1, 16], { device })];
            const codes = batches.flatMap((batch) => {
              try {
                return step(row.expand([batch, 16])) ?? [];
              } catch (error) {
                return error.code;
              }
            });
            return { codes, weights: layer.weight.toArray() };
          }),
        [device, compiles],
      );
      assert.deepEqual(broken, {
        codes: ['OUT_OF_MEMORY', 'OUT_OF_MEMORY'],
        weights: unbroken.weights,
      });
    });
  }
});

onGpu('a compiled call', (device) => {
  it('returns without waiting for the device', () => {
    const { returned, finished } = inChild(
      (ft, device) => {
        const x = ft.randn([1, 2 ** 16, 16, 128], { device, dtype: 'float16' });
        const attend = ft.compile(() => ft.attention(x, x, x));
        const rounds = Array.from({ length: 8 }, () => {
          const start = performance.now();
          attend().dispose();
          const returned = performance.now() - start;
          ft.synchronize();
          return { returned, finished: performance.now() - start };
        });
        return rounds.sort((a, b) => a.returned - b.returned)[0];
      },
      [device],
      QUICK,
    );
    assert.ok(returned < finished / 10, `it returned after ${returned} of ${finished} ms`);
  });
});
