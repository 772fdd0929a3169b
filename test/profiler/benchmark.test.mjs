import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';

function spin(milliseconds) {
  for (const end = performance.now() + milliseconds; performance.now() < end;);
}

onEachDevice('benchmark', (device) => {
  it('finds a large product slower than a small one, on both clocks', () => {
    const [small, large] = [2, device === 'cpu' ? 512 : 4096].map((size) => {
      const x = ft.ones([size, size], { device });
      return ft.benchmark(() => x.matmul(x), { runs: 9, device });
    });
    for (const clock of ['deviceMs', 'wallMs']) {
      const { min, p25, median, p75, max } = large[clock];
      assert.ok(min <= p25 && p25 <= median && median <= p75 && p75 <= max);
      assert.ok(median > 4 * small[clock].min, clock);
    }
  });

  it('frees what each call makes and returns', () => {
    const before = ft.memoryStats(device).allocatedBytes;
    ft.resetPeakMemoryStats(device);
    ft.benchmark(() => ft.ones([1024], { device }).exp(), { runs: 20 });
    const { allocatedBytes, peakBytes } = ft.memoryStats(device);
    assert.ok(allocatedBytes <= before && peakBytes <= before + 2 * 4096);
  });
});

describe('benchmark', () => {
  it('leaves the warm-up out of its figures', () => {
    let calls = 0;
    const result = ft.benchmark(() => spin(calls++ < 2 ? 100 : 1), { warmup: 2, runs: 3 });
    assert.deepEqual([calls, result.runs], [8, 3]);
    assert.ok(result.wallMs.min >= 1 && result.wallMs.median < 100);
  });

  it('fits the number of runs to the time that one takes', () => {
    assert.equal(ft.benchmark(() => spin(25), { warmup: 0 }).runs, 5);
    assert.ok(ft.benchmark(() => {}).runs > 5);
  });

  it('refuses bad arguments', () => {
    assertFails(() => ft.benchmark(3), 'INVALID_ARGUMENT', /fn must be a synchronous function/);
    assertFails(() => ft.benchmark(() => {}, { runs: 0 }), 'INVALID_ARGUMENT', /runs must be/);
    assertFails(() => ft.benchmark(() => {}, { device: 'meta' }), 'DEVICE_MISMATCH');
    assertFails(
      () => ft.profile(() => ft.benchmark(() => {})),
      'INVALID_ARGUMENT',
      /inside profile/,
    );
  });
});
