// Collects what happens during one profile.
import { runtimeOf, startedRuntimes, type Device, type Runtime } from '../backend/device';
import { formatShape } from '../backend/errors';
import type { Timer, Work } from '../core/recorders';
import { DeviceClock } from './clock';

/** In milliseconds from the start of the profile. */
export interface Span {
  readonly start: number;
  readonly end: number;
}

export interface OpEvent {
  readonly name: string;
  readonly device: Device;
  /** Such as `float32[2, 3]`. */
  readonly inputs: readonly string[];
  readonly onHost: Span;
  readonly onDevice: Span;
}

export interface RangeEvent {
  readonly name: string;
  readonly onHost: Span;
  readonly ops: readonly OpEvent[];
}

/** Each list is in the order in which its events began. */
export interface Timeline {
  readonly ops: readonly OpEvent[];
  readonly ranges: readonly RangeEvent[];
  readonly wallMs: number;
}

interface PendingOp extends Omit<OpEvent, 'onDevice'> {
  readonly clock: DeviceClock;
  readonly marks: readonly [number, number];
}

export class Session implements Timer {
  private readonly clocks = new Map<Runtime, DeviceClock>(
    Array.from(startedRuntimes(), (runtime) => [runtime, new DeviceClock(runtime)]),
  );
  private readonly start = performance.now();
  private readonly ops: PendingOp[] = [];
  private readonly ranges: { name: string; onHost: Span; first: number; last: number }[] = [];
  private insideOp = false;

  time({ name, device, inputs }: Work, run: () => void): void {
    // The ops that a TypeScript kernel calls are part of its own time.
    if (this.insideOp) return run();
    const described = inputs.map(({ dtype, shape }) => dtype + formatShape(shape));
    const clock = this.clockOf(runtimeOf(device));
    const before = clock.mark();
    const start = this.now();
    this.insideOp = true;
    try {
      run();
    } finally {
      this.insideOp = false;
    }
    const end = this.now();
    const marks = [before, clock.mark()] as const;
    this.ops.push({ name, device, inputs: described, onHost: { start, end }, clock, marks });
  }

  range<T>(name: string, run: () => T): T {
    const onHost = { start: this.now(), end: NaN };
    const range = { name, onHost, first: this.ops.length, last: NaN };
    this.ranges.push(range);
    try {
      return run();
    } finally {
      onHost.end = this.now();
      range.last = this.ops.length;
    }
  }

  /** Waits for the devices. */
  finish(): Timeline {
    const times = new Map(Array.from(this.clocks.values(), (clock) => [clock, clock.read()]));
    const wallMs = this.now();
    const ops = this.ops.map(({ clock, marks, ...op }): OpEvent => {
      const [start, end] = marks.map((mark) => (times.get(clock) as number[])[mark] - this.start);
      return { ...op, onDevice: { start, end } };
    });
    const ranges = this.ranges.map(({ name, onHost, first, last }) => ({
      name,
      onHost,
      ops: ops.slice(first, last),
    }));
    return { ops, ranges, wallMs };
  }

  private now(): number {
    return performance.now() - this.start;
  }

  private clockOf(runtime: Runtime): DeviceClock {
    const clock = this.clocks.get(runtime) ?? new DeviceClock(runtime);
    this.clocks.set(runtime, clock);
    return clock;
  }
}
