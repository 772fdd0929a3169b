// What `flashtrace train` shows while it runs, and its loss curve.
import { setImmediate as nextTurn } from 'node:timers/promises';
import * as ft from '../..';

export function formatCount(count: number): string {
  return Math.round(count).toLocaleString('en-US');
}

export function formatSeconds(seconds: number): string {
  const whole = Math.round(seconds);
  return whole < 60 ? `${whole} s` : `${Math.floor(whole / 60)} min ${whole % 60} s`;
}

function mean(values: readonly number[]): number {
  return values.reduce((sum, value) => sum + value, 0) / values.length;
}

/** How many steps may be queued on the device before the host waits for the oldest. */
const STEPS_AHEAD = 4;

export class Progress implements ft.Stateful {
  losses: number[];
  private readonly reads: Promise<ft.HostArray>[] = [];
  private start = performance.now();
  private shownAt = this.start;
  private shownSteps: number;

  /** `first` steps were taken before this run, and their losses come by `loadStateDict`. */
  constructor(
    private readonly first: number,
    private readonly steps: number,
    private readonly tokensPerStep: number,
  ) {
    this.losses = new Array<number>(first).fill(NaN);
    this.shownSteps = first;
  }

  stateDict(): ft.nn.StateDict {
    return { losses: ft.tensor(Float32Array.from(this.losses)) };
  }

  loadStateDict({ losses }: ft.nn.StateDict): void {
    this.losses = Array.from(losses.dataSync());
    this.start = performance.now();
  }

  get seconds(): number {
    return (performance.now() - this.start) / 1000;
  }

  /** Takes a step's loss, and reads it without stalling the device. */
  async record(loss: ft.Tensor): Promise<void> {
    const read = loss.data();
    read.catch(() => undefined); // It is reported when its turn comes.
    this.reads.push(read);
    loss.dispose();
    await this.catchUp(STEPS_AHEAD);
    await nextTurn();
  }

  /** Waits until at most `ahead` losses are unread. */
  async catchUp(ahead = 0): Promise<void> {
    while (this.reads.length > ahead)
      this.take((await (this.reads.shift() as Promise<ft.HostArray>))[0]);
  }

  private take(loss: number): void {
    const done = this.losses.push(loss);
    if (!Number.isFinite(loss)) {
      throw new ft.FlashtraceError(
        'INVALID_ARGUMENT',
        `the loss became ${loss} at step ${done}. Try a smaller --lr`,
      );
    }
    // A terminal rewrites one line. A log gets a line for each twentieth of the run.
    const { isTTY } = process.stdout;
    const now = performance.now();
    const due = isTTY ? now - this.shownAt > 250 : done % Math.ceil(this.steps / 20) === 0;
    if (!due && done < this.steps) return;
    const line = [
      `step ${String(done).padStart(String(this.steps).length)}/${this.steps}`,
      `loss ${mean(this.losses.slice(this.shownSteps)).toFixed(3)}`,
      `${formatCount(((done - this.first) * this.tokensPerStep) / this.seconds)} tokens/s`,
      `${formatSeconds((this.seconds / (done - this.first)) * (this.steps - done))} left`,
    ].join('   ');
    process.stdout.write(isTTY ? `\r\x1b[K${line}${done === this.steps ? '\n' : ''}` : `${line}\n`);
    [this.shownAt, this.shownSteps] = [now, done];
  }
}

export function lossCurve(losses: readonly number[], width = 60, height = 10): string {
  const columns = Math.min(width, losses.length);
  const edge = (column: number): number => Math.round((column * losses.length) / columns);
  const points = Array.from({ length: columns }, (_, column) =>
    mean(losses.slice(edge(column), edge(column + 1))),
  );
  const [low, high] = [Math.min(...points), Math.max(...points)];
  const rowOf = (point: number): number =>
    Math.round(((high - point) / (high - low || 1)) * (height - 1));
  const rows = Array.from({ length: height }, (_, row) => {
    const label = (high - ((high - low) * row) / (height - 1)).toFixed(2).padStart(6);
    return `${label} ┤${points.map((point) => (rowOf(point) === row ? '•' : ' ')).join('')}`.trimEnd();
  });
  const end = `step ${losses.length}`;
  return [...rows, `       └${'─'.repeat(columns)}`, `        ${end.padStart(columns)}`].join('\n');
}
