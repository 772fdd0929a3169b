// The stack of modes, whose top says how ops run and who sees them. Each JavaScript thread has its own.
import { chooseInvariantKernels } from '../backend/device';
import { badArgument } from '../backend/errors';
import { FLOAT8 } from '../backend/view';

/** recorders.ts adds the fields that see ops. */
export interface Mode {
  readonly grad: boolean;
  readonly autocast: 'float16' | 'bfloat16' | undefined;
  /** Whether autocast, if it is on, puts large matrix products in float8. */
  readonly float8: boolean;
  readonly deterministic: boolean;
  readonly batchInvariant: boolean;
  /** Raised when any other setting that an op reads changes, such as the attention path. */
  readonly revision: number;
}

/** The top of the stack. */
export let mode: Mode = {
  grad: true,
  autocast: undefined,
  float8: false,
  deterministic: false,
  batchInvariant: false,
  revision: 0,
  mod: undefined,
  tape: undefined,
  tracer: undefined,
  timer: undefined,
};

let below: Mode[] = [];

/** @internal Calls `fn` in a mode that has these changes. */
export function withMode<T>(changes: Partial<Mode>, fn: () => T): T {
  below.push(mode);
  mode = Object.assign({ ...mode }, changes);
  try {
    return fn();
  } finally {
    mode = below.pop() as Mode;
  }
}

/** @internal For a setting that outlasts the calls in progress. */
export function setInEveryMode(changes: Partial<Mode>): void {
  [mode, ...below] = [mode, ...below].map((each) => ({ ...each, ...changes }));
}

/** Runs the ops of `fn` at once and records none of them, so that they are no part of any graph. */
export function untraced<T>(fn: () => T): T {
  return withMode({ tracer: undefined, tape: undefined, grad: false }, fn);
}

/** A graph break: within a compiled function, runs the ops that have been recorded so far. */
export function breakGraph(what: string): void {
  mode.tracer?.hostRead(what);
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

/** Runs `fn`, which must be synchronous, without recording gradients. */
export function noGrad<T>(fn: () => T): T {
  return withMode({ grad: false }, () => callSync('noGrad', fn));
}

/** Runs `fn`, which must be synchronous, with gradients recorded even inside `noGrad`. */
export function enableGrad<T>(fn: () => T): T {
  return withMode({ grad: true }, () => callSync('enableGrad', fn));
}

/**
 * Runs `fn` in mixed precision, on any device. Matrix products and attention use `dtype`, while
 * softmax, norms, sums, `exp`, `log`, powers and losses use float32. `'float32'` turns autocast
 * off. `fn` must be synchronous.
 *
 * `'float8_e4m3'` is `'bfloat16'` with these differences:
 *
 * - `linear`, and `matmul` by a matrix, round their operands to float8 where the rows and both
 *   counts of features are each 256 or more. So do the two products of their backward pass.
 * - Every 128 terms of a sum share a scale, which is a power of two. In the weight, and in the input
 *   to the weight's gradient, a square of 128 × 128 does. An infinity makes its block NaN.
 * - It is faster only on Hopper, where it needs cuBLASLt 12.9. Other devices multiply the same
 *   rounded numbers in a wider dtype.
 * - Those products refuse `createGraph`, `jvp` and `setBatchInvariant(true)`.
 */
export function autocast<T>(
  dtype: 'float16' | 'bfloat16' | 'float8_e4m3' | 'float32',
  fn: () => T,
): T {
  if (!['float16', 'bfloat16', FLOAT8, 'float32'].includes(dtype)) {
    throw badArgument(
      'autocast',
      'dtype',
      `'float16', 'bfloat16', '${FLOAT8}' or 'float32'`,
      dtype,
    );
  }
  const float8 = dtype === FLOAT8;
  const autocast = float8 ? 'bfloat16' : dtype === 'float32' ? undefined : dtype;
  return withMode({ autocast, float8 }, () => callSync('autocast', fn));
}

/** @internal */
export const autocastName = (): string =>
  mode.autocast && mode.float8 ? FLOAT8 : (mode.autocast ?? 'off');

/**
 * Makes every op give identical bits on each run, on one device and build, and makes compiled
 * functions match eager mode exactly. This slows attention's backward pass, and turns fusion off.
 */
export function setDeterministic(enabled: boolean): void {
  if (typeof enabled !== 'boolean')
    throw badArgument('setDeterministic', 'enabled', 'a boolean', enabled);
  if (enabled === mode.deterministic) return;
  breakGraph('setDeterministic');
  setInEveryMode({ deterministic: enabled });
}

/**
 * Makes each token's result in a forward pass the same, bit for bit, whatever else is in the batch,
 * however a sequence is cut into chunks or pages, and in eager and compiled code. An `Engine` then
 * gives exactly the log-probabilities that training computes. The CPU does so by default too,
 * except where sequences are packed or padded on the left by `segmentIds`.
 *
 * On a GPU, a matrix product then takes one kernel for any count of rows, attention never splits a
 * row's keys, and fusion is off. It needs an NVIDIA GPU since Ampere. Attention with a bias, a mod,
 * float8 or a head dim above 256 is refused. Gradients are not invariant.
 */
export function setBatchInvariant(enabled: boolean): void {
  if (typeof enabled !== 'boolean')
    throw badArgument('setBatchInvariant', 'enabled', 'a boolean', enabled);
  if (enabled === mode.batchInvariant) return;
  breakGraph('setBatchInvariant');
  setInEveryMode({ batchInvariant: enabled });
  chooseInvariantKernels(enabled);
}

/** @internal Those two settings as one number, which is 0 where neither restricts the kernels. */
export const exactness = (): number => (mode.deterministic ? 1 : 0) + (mode.batchInvariant ? 2 : 0);
