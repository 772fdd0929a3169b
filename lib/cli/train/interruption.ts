// Ctrl-C, or a scheduler's SIGTERM, as a request to stop after the step in hand. Signals reach the
// main thread, and the two threads share this state.
import { constants } from 'node:os';

const SIGNALS = ['SIGINT', 'SIGTERM'] as const;

/** Under `npm start`, one Ctrl-C comes twice: from the terminal, and passed on by npm. */
const ECHO_MILLISECONDS = 1000;

const [DEFERRING, EXIT_CODE] = [0, 1];

export class Interruption {
  constructor(readonly shared = new Int32Array(new SharedArrayBuffer(8))) {}

  /** What a shell reports for the signal that has come, or 0. */
  get exitCode(): number {
    return Atomics.load(this.shared, EXIT_CODE);
  }

  /** While `work` runs, a signal only sets `exitCode`. Otherwise it ends the process. */
  async deferDuring<T>(work: () => Promise<T>): Promise<T> {
    Atomics.store(this.shared, DEFERRING, 1);
    try {
      return await work();
    } finally {
      Atomics.store(this.shared, DEFERRING, 0);
    }
  }

  listen(): void {
    let firstAt = Infinity;
    const listener = (signal: NodeJS.Signals): void => {
      if (!this.exitCode && Atomics.load(this.shared, DEFERRING)) {
        Atomics.store(this.shared, EXIT_CODE, 128 + constants.signals[signal]);
        firstAt = performance.now();
        console.error('\nSaving after this step. Press Ctrl-C again to quit without.');
      } else if (
        !this.exitCode ||
        (signal === 'SIGINT' && performance.now() - firstAt > ECHO_MILLISECONDS)
      ) {
        process.off(signal, listener).kill(process.pid, signal);
      }
    };
    for (const signal of SIGNALS) process.on(signal, listener);
  }
}
