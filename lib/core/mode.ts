// The settings under which ops run. Each JavaScript thread has its own.
import { badArgument, FlashtraceError } from '../backend/errors';
import type { Device } from '../backend/device';
import type { Storage } from '../backend/storage';
import type { Arguments, Op } from './registry';
import type { Tensor } from './tensor';

/** What the core tells a trace in progress. lib/compile has the implementation. */
export interface Tracer {
  /** True after a graph break: the tensors are real, the body runs on each call, and only its ops wait. */
  readonly lazy?: boolean;
  allocate(device: Device, bytes: number): Storage;
  /** Whether a fake storage may be used in this trace. */
  accepts(storage: Storage): boolean;
  /** Whether an op of this trace allocated it. */
  made(storage: Storage): boolean;
  /** Notes a tensor that the trace has made. */
  adopt(tensor: Tensor): void;
  /** Notes that a tensor is used, and says whether it comes from outside the trace. */
  observe(tensor: Tensor): boolean;
  /** The one tensor that a trace knows an outsider as: an argument's stand-in, even where it is captured. */
  leafFor(tensor: Tensor): Tensor;
  /** Whether it stands for a tensor that was computed, with a history, outside the trace. */
  hidesHistory(tensor: Tensor): boolean;
  record(op: Op, args: Arguments, out: Tensor | readonly Tensor[], device: Device): void;
  gradOf(tensor: Tensor): Tensor | null;
  setGrad(tensor: Tensor, grad: Tensor | null): void;
  /** The graph holds only while `read` gives what it gives now. `name` says what that is. */
  guard(read: () => unknown, name?: string): void;
  /** Called before the host looks at a tensor's values. It throws, or runs the ops so far. */
  hostRead(what: string): void;
  /** Notes that a tensor from outside was to be disposed of, and has been left as it is. */
  spare?(tensor: Tensor): void;
  /** Notes the host data that a storage was filled with. */
  constant?(storage: Storage, values: ArrayBufferView & ArrayLike<number>): void;
}

/** Takes every op while a score or mask mod is traced. lib/attention/mods has the implementation. */
export interface ModTracer {
  apply(op: Op, args: Arguments): Tensor | Tensor[];
  hostRead(what: string): never;
}

export interface Mode {
  grad: boolean;
  autocast: 'float16' | 'bfloat16' | undefined;
  deterministic: boolean;
  tracer: Tracer | undefined;
  mod: ModTracer | undefined;
}

export const mode: Mode = {
  grad: true,
  autocast: undefined,
  deterministic: false,
  tracer: undefined,
  mod: undefined,
};

export function withMode<T>(changes: Partial<Mode>, fn: () => T): T {
  const { grad, autocast, tracer } = mode;
  Object.assign(mode, changes);
  try {
    return fn();
  } finally {
    mode.grad = grad;
    mode.autocast = autocast;
    // A graph break replaces the tracer, also from within noGrad or autocast.
    if ('tracer' in changes) mode.tracer = tracer;
  }
}

/** Runs `fn` for real, even during a trace: for state that must outlive it. */
export function untraced<T>(fn: () => T): T {
  return withMode({ tracer: undefined, grad: false }, fn);
}

export function refuseInTrace(
  what: string,
  remedy = 'Do it outside, before or after the call',
): void {
  if (!mode.tracer) return;
  if (mode.tracer.lazy) return mode.tracer.hostRead(what);
  throw new FlashtraceError(
    'TRACING',
    `${what} inside a compiled function would happen once, and not on each call. ${remedy}`,
  );
}

/** Calls a user's function, which must finish before it returns: a mode cannot follow an `await`. */
export function callSync<T>(where: string, fn: () => T): T {
  expectSyncFunction(where, fn);
  return expectSyncResult(where, fn());
}

export function expectSyncResult<T>(where: string, result: T): T {
  if (!(result instanceof Promise)) return result;
  result.catch(() => undefined); // The error below is the one to report.
  throw badArgument(where, 'fn', 'a synchronous function', 'one that returned a promise');
}

export function expectSyncFunction(where: string, fn: unknown): void {
  if (typeof fn !== 'function' || fn.constructor.name === 'AsyncFunction') {
    throw badArgument(where, 'fn', 'a synchronous function', fn);
  }
}

/** Runs `fn` without recording gradients. */
export function noGrad<T>(fn: () => T): T {
  return withMode({ grad: false }, () => callSync('noGrad', fn));
}

/**
 * Runs `fn` with matrix products and attention in `dtype`, and softmax, norms, sums and losses in
 * float32. `'float32'` turns autocast off.
 */
export function autocast<T>(dtype: 'float16' | 'bfloat16' | 'float32', fn: () => T): T {
  if (!['float16', 'bfloat16', 'float32'].includes(dtype)) {
    throw badArgument('autocast', 'dtype', "'float16', 'bfloat16' or 'float32'", dtype);
  }
  return withMode({ autocast: dtype === 'float32' ? undefined : dtype }, () =>
    callSync('autocast', fn),
  );
}

/**
 * Makes every op repeat its bits on one device and build, and `compile` keep them. That slows
 * attention's backward pass, and turns fusion off.
 */
export function setDeterministic(enabled: boolean): void {
  if (typeof enabled !== 'boolean')
    throw badArgument('setDeterministic', 'enabled', 'a boolean', enabled);
  refuseInTrace('setDeterministic');
  mode.deterministic = enabled;
}
