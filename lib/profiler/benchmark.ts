import {
  canonical,
  runtimeOf,
  startedRuntimes,
  type Device,
  type Runtime,
} from '../backend/device';
import { KINDS, readOptions } from '../core/checks';
import { callSync } from '../core/mode';
import { temporaries } from '../core/scope';
import { synchronize } from '../ops/devices';
import { DeviceClock, measuringAlone } from './clock';

export interface BenchmarkOptions {
  /** Calls that are not timed. 3 by default. */
  warmup?: number;
  /** Timed calls, for each of the two figures. By default those that fit in 100 ms, from 5 to 1000. */
  runs?: number;
  /** Whose time to take. By default the first GPU in use, else the CPU. */
  device?: Device;
}

/** In milliseconds. Half of the runs lie between `p25` and `p75`. */
export interface Timing {
  median: number;
  min: number;
  p25: number;
  p75: number;
  max: number;
}

export interface BenchmarkResult {
  runs: number;
  /**
   * Throughput: the time between two events on the device, with the calls queued one behind
   * another. If the host is the slower of the two, this is the host's time.
   */
  deviceMs: Timing;
  /** Latency: the time from a call on an idle device until the device has finished. */
  wallMs: Timing;
}

const BUDGET_MS = 100;
const MIN_RUNS = 5;
const MAX_RUNS = 1000;

function timingOf(times: readonly number[]): Timing {
  const sorted = times.toSorted((a, b) => a - b);
  const quantile = (share: number): number => {
    const place = share * (sorted.length - 1);
    const [below, above] = [sorted[Math.floor(place)], sorted[Math.ceil(place)]];
    return below + (above - below) * (place % 1);
  };
  const [min, p25, median, p75, max] = [0, 0.25, 0.5, 0.75, 1].map(quantile);
  return { median, min, p25, p75, max };
}

function wallTimes(call: () => void, runs: number | undefined): number[] {
  const times: number[] = [];
  const deadline = performance.now() + BUDGET_MS;
  const wanted = (): number => runs ?? (performance.now() < deadline ? MAX_RUNS : MIN_RUNS);
  while (times.length < wanted()) {
    const start = performance.now();
    call();
    synchronize();
    times.push(performance.now() - start);
  }
  return times;
}

function deviceTimes(call: () => void, runs: number, runtime: Runtime): number[] {
  const clock = new DeviceClock(runtime);
  let times: number[];
  try {
    for (let run = 0; run < runs; run++) {
      call();
      clock.mark();
    }
  } finally {
    times = clock.read();
  }
  return times.slice(1).map((time, run) => time - times[run]);
}

/** A GPU's events also time work that is all on the host, so one that `fn` leaves idle does no harm. */
function defaultRuntime(): Runtime {
  const cpu = runtimeOf('cpu');
  return [...startedRuntimes()].find((runtime) => runtime !== cpu) ?? cpu;
}

/**
 * Times many calls of `fn`, and frees the tensors that each call makes, including its result.
 * Caches are not flushed between calls.
 */
export function benchmark(fn: () => unknown, options?: BenchmarkOptions): BenchmarkResult {
  const {
    warmup = 3,
    runs,
    device,
  } = readOptions('benchmark', options, {
    warmup: KINDS.size,
    runs: KINDS.count,
    device: KINDS.device,
  });
  const chosen = device && runtimeOf(canonical(device));
  const call = (): void => temporaries(() => void callSync('benchmark', fn));
  return measuringAlone('benchmark', () => {
    for (let run = 0; run < warmup; run++) call();
    synchronize();
    const wall = wallTimes(call, runs);
    const onDevice = deviceTimes(call, wall.length, chosen ?? defaultRuntime());
    return { runs: wall.length, deviceMs: timingOf(onDevice), wallMs: timingOf(wall) };
  });
}
