// Neither NCCL nor MPI says which rank a collective is waiting for. So each rank has a thread that keeps a
// connection to rank 0, and answers while the rank itself is blocked. It is asked only after a failure.
import { join } from 'node:path';
import { Worker } from 'node:worker_threads';

export interface MonitorAddress {
  /** For rank 0, the address to listen on, or none for all. */
  readonly host: string | undefined;
  /** Rank 0 is given 0, and chooses one. */
  readonly port: number;
  /** A secret that the job's ranks share. */
  readonly token: string;
}

/** What a rank shares with its thread. */
export interface MonitorData extends MonitorAddress {
  readonly rank: number;
  readonly size: number;
  readonly words: Int32Array;
  /** The diagnosis, in UTF-8. */
  readonly text: Uint8Array;
}

/** The places in `words`. The thread sets the last two. */
export const [COLLECTIVES_STARTED, PORT, TEXT_LENGTH] = [0, 1, 2];

const TEXT_BYTES = 2048;
const START_MILLISECONDS = 30_000;
const ANSWER_MILLISECONDS = 5000;

export class Monitor {
  private readonly words = new Int32Array(new SharedArrayBuffer(12));
  private readonly text = new Uint8Array(new SharedArrayBuffer(TEXT_BYTES));
  private readonly thread: Worker;

  constructor(rank: number, size: number, address: MonitorAddress) {
    const workerData: MonitorData = { ...address, rank, size, words: this.words, text: this.text };
    this.thread = new Worker(join(__dirname, 'monitor-thread.js'), { workerData, execArgv: [] });
    this.thread.unref();
  }

  /** Waits until the thread has connected to rank 0's, and gives the port; or -1, where it could not. */
  connectedPort(): number {
    Atomics.wait(this.words, PORT, 0, START_MILLISECONDS);
    return Atomics.load(this.words, PORT) || -1;
  }

  countCollective(): void {
    Atomics.add(this.words, COLLECTIVES_STARTED, 1);
  }

  /** A sentence about the rank that the others are waiting for. The first answer goes to every rank. */
  diagnose(): string {
    this.thread.postMessage('ask');
    if (Atomics.wait(this.words, TEXT_LENGTH, 0, ANSWER_MILLISECONDS) === 'timed-out')
      return 'Rank 0 does not answer';
    return Buffer.from(this.text.subarray(0, Atomics.load(this.words, TEXT_LENGTH))).toString();
  }
}
