// Ctrl-C, or a scheduler's SIGTERM, as a request to stop after the step in hand.
import { constants } from 'node:os';

const SIGNALS = ['SIGINT', 'SIGTERM'] as const;

/** Under `npm start`, one Ctrl-C comes twice: from the terminal, and passed on by npm. */
const ECHO_MILLISECONDS = 1000;

export class Interruption {
  /** Set once a signal has come: what a shell reports for it. */
  exitCode: number | undefined;
  private firstAt = 0;

  private readonly listener = (signal: NodeJS.Signals): void => {
    if (this.exitCode === undefined) {
      this.exitCode = 128 + constants.signals[signal];
      this.firstAt = performance.now();
    } else if (signal === 'SIGINT' && performance.now() - this.firstAt > ECHO_MILLISECONDS) {
      this[Symbol.dispose]();
      process.kill(process.pid, signal);
    }
  };

  constructor() {
    for (const signal of SIGNALS) process.on(signal, this.listener);
  }

  [Symbol.dispose](): void {
    for (const signal of SIGNALS) process.off(signal, this.listener);
  }
}
