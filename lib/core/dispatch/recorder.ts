// What the dispatcher and the compiler tell a profile in progress. lib/profiler has the implementation.
import type { Device } from '../../backend/device';
import type { View } from '../../backend/view';

/** Work that is queued on one device as a whole: an op, or a fused kernel of a compiled function. */
export interface Work {
  readonly name: string;
  readonly device: Device;
  readonly inputs: readonly Pick<View, 'shape' | 'dtype'>[];
}

export interface Recorder {
  /** Calls `run`, which queues the work, and times it on the host and on the device. */
  time(work: Work, run: () => void): void;
}

export const recording: { recorder: Recorder | undefined } = { recorder: undefined };
