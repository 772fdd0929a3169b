// Times on a device, from marks in its queue of work.
import type { Runtime } from '../backend/device';
import { FlashtraceError } from '../backend/errors';
import { breakGraph, withMode } from '../core/mode';

export class DeviceClock {
  private marks = 0;
  /** When the first mark was passed, on the host's clock. */
  private readonly origin: number;

  constructor(private readonly runtime: Runtime) {
    // This also waits for the device, which then passes the first mark at once.
    runtime.addon.takeMarks(runtime.ordinal);
    this.mark();
    this.origin = performance.now();
  }

  /** Gives the mark's index in what `read` returns. */
  mark(): number {
    this.runtime.addon.mark(this.runtime.ordinal);
    return this.marks++;
  }

  /** Waits for the device, and gives each mark's time on the host's clock. Call it once. */
  read(): number[] {
    return this.runtime.addon.takeMarks(this.runtime.ordinal).map((time) => this.origin + time);
  }
}

let measuring: string | undefined;

/** A device has one list of marks, so one measurement runs at a time. No compiled function around it defers its ops. */
export function measuringAlone<T>(where: string, measure: () => T): T {
  breakGraph(where);
  if (measuring) {
    throw new FlashtraceError(
      'INVALID_ARGUMENT',
      `${where} cannot run inside ${measuring}. To name a part of a profile, use recordFunction`,
    );
  }
  measuring = where;
  try {
    return withMode({ tracer: undefined }, measure);
  } finally {
    measuring = undefined;
  }
}
