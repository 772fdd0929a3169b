// What later layers implement in order to see each op, and their fields in the mode.
import type { Device } from '../backend/device';
import type { PendingOps } from '../backend/storage';
import type { View } from '../backend/view';
import type { BackwardPass } from './autograd/backward';
import type { Arguments, Op } from './dispatch/registry';
import type { Signature } from './dispatch/signature';
import type { Tensor } from './tensor';

/** Is told of each op that has a kernel, once its outputs exist and before that kernel runs. */
export interface OpRecorder {
  record(signature: Signature, inputs: readonly Tensor[], outputs: readonly Tensor[]): void;
}

/** One call of a compiled function, as the histories that it recorded remember it. */
export interface CompiledCall {
  /** Runs the part of a backward pass that goes through this call, as one graph. */
  differentiate(pass: BackwardPass): void;
}

/**
 * Records the kernels of a compiled function's body, and runs them later. Tensors, histories and
 * gradients are those of eager mode. lib/compile has the implementation.
 */
export interface Tracer extends OpRecorder, PendingOps, CompiledCall {
  readonly call: CompiledCall | undefined;
  /** Tensors that equal ops may share, by a key of the caller's. They are freed before each graph runs. */
  readonly shared: Map<string, Tensor>;
  /** Notes a new handle that needs no kernel. */
  viewed(): void;
  /** The settings that the body has read, by name, to say why it needed a new recording. */
  readonly settings: Map<string, unknown>;
  /** Called before `leaf` lets go of a gradient that users' code has never held. */
  dropsGradient(leaf: Tensor, grad: Tensor): void;
  /** False where the graph may run again without the body, and so must write its gradients in full. */
  readonly defersGradients: boolean;
  /** If the waiting ops cast all of `wide` from 16 bits, and nothing holds those, a handle on them. */
  beforeWidening(wide: Tensor): Tensor | undefined;
}

/** Takes every op while a score or mask mod is traced. lib/attention/mods has the implementation. */
export interface ModTracer {
  apply(op: Op, args: Arguments): Tensor | Tensor[];
  hostRead(what: string): never;
}

/** Work that is queued on one device as a whole: an op, or a fused kernel of a compiled function. */
export interface Work {
  readonly name: string;
  readonly device: Device;
  readonly inputs: readonly Pick<View, 'shape' | 'dtype'>[];
}

/** A profile in progress. lib/profiler has the implementation. */
export interface Timer {
  /** Calls `run`, which queues the work, and times it on the host and on the device. */
  time(work: Work, run: () => void): void;
}

declare module './mode' {
  /** An op meets these in this order. */
  interface Mode {
    readonly mod: ModTracer | undefined;
    /** The innermost `checkpoint` in progress. */
    readonly tape: OpRecorder | undefined;
    readonly tracer: Tracer | undefined;
    readonly timer: Timer | undefined;
  }
}
