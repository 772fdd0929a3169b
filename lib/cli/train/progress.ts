// What `flashtrace train` shows while it runs.
import { setImmediate as nextTurn } from 'node:timers/promises';
import * as ft from '../..';
import { formatCount, formatSeconds, mean } from '../format';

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
