import { writeFileSync } from 'node:fs';
import { FlashtraceError } from '../backend/errors';
import { expect, KINDS } from '../core/checks';
import { callSync, mode, withMode } from '../core/mode';
import { chromeTraceOf } from './chrome-trace';
import { measuringAlone } from './clock';
import { rowsOf, type ProfileOptions, type ProfileRow } from './rows';
import { Session, type Timeline } from './session';
import { formatTable } from './table';

export class Profile<T = unknown> {
  readonly #timeline: Timeline;
  /** What the profiled function returned. */
  readonly result: T;
  /** From the call until the devices had finished. */
  readonly wallMs: number;

  /** @internal */
  constructor(timeline: Timeline, result: T) {
    this.#timeline = timeline;
    this.result = result;
    this.wallMs = timeline.wallMs;
  }

  /** Sums by op, and then by `recordFunction` range. */
  rows(options?: ProfileOptions): ProfileRow[] {
    return rowsOf('rows', this.#timeline, options);
  }

  /** The rows as text. */
  table(options?: ProfileOptions): string {
    return formatTable(rowsOf('table', this.#timeline, options), this.#timeline);
  }

  /** Writes JSON that Perfetto opens, with a track for the host and one for each device. */
  exportChromeTrace(path: string): void {
    expect('exportChromeTrace', 'path', path, KINDS.string);
    const text = JSON.stringify(chromeTraceOf(this.#timeline));
    try {
      writeFileSync(path, text);
    } catch (cause) {
      const message = `exportChromeTrace: cannot write ${path}: ${(cause as Error).message}`;
      throw new FlashtraceError('BAD_FILE', message, { cause });
    }
  }
}

/**
 * Calls `fn` once, waits for the devices, and returns the times of each op that launched a kernel
 * and of each compiled kernel. `fn` must be synchronous. Call it once beforehand, or the profile
 * will include loading libraries and tracing.
 *
 * The timing events slow the host and keep kernels apart, so measure a whole step with `benchmark`.
 * The two cannot run inside each other. Inside a compiled function, each is a graph break and runs
 * its function eagerly.
 */
export function profile<T>(fn: () => T): Profile<T> {
  return measuringAlone('profile', () => {
    const session = new Session();
    let result: T;
    let timeline: Timeline;
    try {
      result = withMode({ timer: session }, () => callSync('profile', fn));
    } finally {
      timeline = session.finish();
    }
    return new Profile(timeline, result);
  });
}

/**
 * Returns `fn()`, and in a profile names a range whose device time is that of the ops inside it.
 * Ranges can nest, and outside a profile they record nothing. Inside a compiled function a range
 * covers only the host's time, so put it around the call to time the kernels.
 */
export function recordFunction<T>(name: string, fn: () => T): T {
  expect('recordFunction', 'name', name, KINDS.string);
  const { timer } = mode;
  if (!(timer instanceof Session)) return callSync('recordFunction', fn);
  return timer.range(name, () => callSync('recordFunction', fn));
}
