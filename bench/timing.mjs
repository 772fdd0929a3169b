import * as ft from 'flashtrace';
import { runtimeOf } from '../dist/backend/device.js';

/** 256 MiB: several times any GPU's L2. */
const FLUSH_ELEMENTS = 64 << 20;
const LEAST_FLUSH_MS = 0.04;

/** In flushes for each run. */
const HEAD_START = 4;

/** Of an even count, the higher of the middle two. */
export function median(values) {
  return values.toSorted((a, b) => a - b)[values.length >> 1];
}

/** Runs' times, by side and then by pass, as one. A side that refuses the call has null in every run. */
export function medianTimes(runs) {
  const [first] = runs;
  if (first === null) return null;
  if (typeof first === 'number') return median(runs);
  const entries = Object.keys(first).map((key) => [key, medianTimes(runs.map((run) => run[key]))]);
  return Object.fromEntries(entries);
}

/** The median milliseconds of `fn` between two device events, over about `budget` milliseconds of runs. */
export function medianMilliseconds(fn, device, budget = 80) {
  const { addon, ordinal } = runtimeOf(device);
  let flushes = 1;
  const time = (runs) =>
    ft.scope(() => {
      const flush = ft.empty([FLUSH_ELEMENTS], { device });
      const queueing = [];
      // A head start for the host, so that no run waits for its launches.
      for (let i = 0; i < HEAD_START * runs; i++) flush.zero_();
      for (let run = 0; run < runs; run++) {
        for (let i = 0; i < flushes; i++) flush.zero_();
        const start = performance.now();
        addon.mark(ordinal);
        ft.scope(() => void fn());
        addon.mark(ordinal);
        queueing.push(performance.now() - start);
      }
      // A slow host needs more of one.
      if (device !== 'cpu')
        flushes = Math.max(Math.ceil(median(queueing) / LEAST_FLUSH_MS) - HEAD_START, 1);
      const marks = addon.takeMarks(ordinal);
      const spans = Array.from({ length: runs }, (_, run) => marks[2 * run + 1] - marks[2 * run]);
      return median(spans);
    });
  return time(Math.min(Math.max(Math.round(budget / time(3)), 5), 100));
}

/**
 * The mean milliseconds of `fn` over the last third of about `loadMs` of runs with nothing between
 * them. By then the card's clock has fallen to what its power limit allows.
 */
export function sustainedMilliseconds(fn, device, loadMs) {
  const { addon, ordinal } = runtimeOf(device);
  const runs = Math.ceil(loadMs / 3 / medianMilliseconds(fn, device));
  for (const count of [2 * runs, runs]) {
    for (let run = 0; run < count; run++) ft.scope(() => void fn());
    addon.mark(ordinal);
  }
  const [start, end] = addon.takeMarks(ordinal);
  return (end - start) / runs;
}
