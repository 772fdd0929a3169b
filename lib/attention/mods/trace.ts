// Calls a user's mod once, on scalars, and refuses what JavaScript would let pass in silence.
import type { Device } from '../../backend/device';
import { badArgument, describe, FlashtraceError } from '../../backend/errors';
import { callChecked, ConditionError } from '../../conditions';
import { check } from '../../core/checks';
import { mode } from '../../core/mode';
import { captureSite, userLine, type Site } from '../../core/site';
import { Tensor } from '../../core/tensor';
import { stepsBehind } from '../../ir/expr';
import { LIMITS, type Expression, type InputName, type Results } from './expression';
import { Scalars, siteOf, type Call } from './scalars';

/**
 * Returns a new score. `score` is a float32 scalar, after the scale, softcap, bias and ALiBi. The
 * other arguments, and what a mod may use, are as for a {@link MaskMod}.
 *
 * Masks apply afterwards, so it may give NaN for a hidden score. It can hide a score itself by
 * returning `-Infinity`. A load that depends on both positions must be in range only where the
 * score is visible. Other loads must be in range throughout each sequence.
 *
 * A floating tensor that it captures gets a gradient, summed in float32. That is slowest for a load
 * that depends on both positions, which costs an atomic addition for each score. With
 * `deterministic` the sum is exact, and takes 80 bytes of scratch memory for each element of the
 * tensor.
 */
export type ScoreMod = (score: Tensor, b: Tensor, h: Tensor, qIdx: Tensor, kvIdx: Tensor) => Tensor;
/**
 * Returns a bool scalar that is true where the query sees the key. The arguments are int32 scalars:
 * the sequence, the query head, and the positions counted from the sequence's start.
 *
 * A mod is called once for each call of `attention` to record its ops, and again if it fails, to
 * find the line. The rules below hold for a {@link ScoreMod} too.
 *
 * - It may use every pointwise op, `where`, `full([], value)` and `to(dtype)`. All floats are
 *   float32 inside it. `floorDiv` and `remainder` round down.
 * - It reads captured tensors with `at`, giving an index for each dim. A negative index counts from
 *   the end. A tensor of one element can be used as it is, and views may be taken.
 * - With one index fewer, `at` gives a row of up to 128 elements. Rows take pointwise ops, with each
 *   other, scalars and captured vectors, and then `sum` or `mean`. That is unrolled, so a GPU takes
 *   seconds to compile rows of 16, and may take minutes for rows of 128.
 * - It can capture 8 tensors of up to 5 dims, and hold 96 numbers and 1,024 steps, counting those of
 *   its derivative.
 * - Its indices must be in range at every position before `kvLengths`. Otherwise the error is
 *   `INDEX_OUT_OF_RANGE`, which a GPU reports at the next read. An int32 overflow or division by
 *   zero is `INVALID_ARGUMENT`.
 * - JavaScript's operators on tensors, reading a value, a JavaScript boolean as an operand, and a
 *   comparison or load whose result is unused are errors that name their line.
 *
 * A GPU compiles a kernel for each distinct expression. Numbers, tensors and sizes are arguments of
 * that kernel, so a new closure compiles nothing. It does compile again for another dtype, for a
 * head dim on the other side of 64 or 128, and when dropout, segments or `deterministic` is
 * switched.
 */
export type MaskMod = (b: Tensor, h: Tensor, qIdx: Tensor, kvIdx: Tensor) => Tensor;

const isFunction = (value: unknown): boolean => typeof value === 'function';
export const SCORE_MOD = check<ScoreMod>('a function (score, b, h, qIdx, kvIdx)', isFunction);
export const MASK_MOD = check<MaskMod>('a function (b, h, qIdx, kvIdx)', isFunction);

export interface Traced {
  readonly expression: Expression;
  /** The captured tensors, in the places that its loads name. */
  readonly tensors: readonly Tensor[];
}

export type Inputs = (name: InputName) => Tensor;

export function positionsOf(input: Inputs): [Tensor, Tensor, Tensor, Tensor] {
  return [input('sequence'), input('head'), input('query'), input('key')];
}

const OPERATORS =
  "JavaScript's &&, ||, !, ?: and === do not work on tensors: use and, or, not, ft.where and eq";

type Kind = 'scoreMod' | 'maskMod';

/** Errors that already name their mod, which may have been called by another. */
const located = new WeakSet<Error>();

function locate(error: FlashtraceError, kind: Kind, site: Site = error): Error {
  if (located.has(error)) return error;
  const place = error instanceof ConditionError ? '' : `at ${userLine(site)}: `;
  const placed = new FlashtraceError(error.code, `${kind} ${place}${error.message}`);
  // The first one's frames lead into the mod.
  placed.stack = error.stack?.replace(error.message, () => placed.message);
  located.add(placed);
  return placed;
}

function expectResult(kind: Kind, result: unknown, scalars: Scalars): Tensor {
  const expected = kind === 'maskMod' ? 'a bool scalar' : 'a scalar that is not a bool';
  if (result instanceof Tensor && (result.dtype === 'bool') === (kind === 'maskMod')) {
    result.expectUsable(kind, 'the result');
    if (result.numel() === 1) return scalars.own(result, kind);
  }
  const hint = typeof result === 'boolean' ? `. ${OPERATORS}` : '';
  throw new FlashtraceError(
    'INVALID_ARGUMENT',
    `the result must be ${expected} tensor, but got ${describe(result)}${hint}`,
  );
}

const RELATIONS = ['eq', 'ne', 'lt', 'le', 'gt', 'ge', 'sub'];

/** A mod written as `(q, k) => …` gets `b` and `h`, and gives itself away by relating the two. */
function expectNoMistakenPositions(
  kind: Kind,
  scalars: Scalars,
  calls: readonly Call[],
  args: readonly Tensor[],
): void {
  const [b, h] = args.slice(-4, -2).map((input) => scalars.stepOf(input));
  const relation = calls.find(({ op, step }) => {
    if (!RELATIONS.includes(op.name)) return false;
    const { steps } = scalars.list;
    const sides = steps[step].operands.map((operand) => stepsBehind(steps, [operand]));
    const hasOnly = (one: number, other: number): boolean =>
      sides.some((side) => side.has(one) && !side.has(other));
    return hasOnly(b, h) && hasOnly(h, b);
  });
  if (!relation) return;
  const parameters = `(${kind === 'scoreMod' ? 'score, ' : ''}b, h, qIdx, kvIdx)`;
  const message = `${relation.op.name} relates the batch index to the head, and the mod has no parameters for the positions. Declare all of ${parameters}`;
  throw locate(new FlashtraceError('INVALID_ARGUMENT', message), kind, siteOf(relation));
}

/** Calls a user's mod within a trace, with every check on it. */
export function callMod<Args extends Tensor[]>(
  kind: Kind,
  mod: (...args: Args) => Tensor,
  args: Args,
): Tensor {
  const scalars = mode.mod;
  if (!(scalars instanceof Scalars)) return mod(...args);
  const first = scalars.calls.length;
  let given: unknown, result: Tensor;
  try {
    given = callChecked(mod, args);
  } catch (error) {
    throw error instanceof FlashtraceError ? locate(error, kind) : error;
  }
  const calls = scalars.calls.slice(first);
  try {
    result = expectResult(kind, given, scalars);
  } catch (error) {
    // A mod that has returned is on no stack. Its last op is the nearest thing.
    const last = calls.at(-1);
    throw locate(error as FlashtraceError, kind, last ? siteOf(last) : captureSite());
  }
  if (mod.length === args.length - 2) expectNoMistakenPositions(kind, scalars, calls, args);
  const used = stepsBehind(scalars.list.steps, [scalars.stepOf(result)]);
  const unused = calls.findLast(
    ({ op, out, step }) => (out.dtype === 'bool' || op.name === 'gather') && !used.has(step),
  );
  if (!unused) return result;
  const name = unused.op.name === 'gather' ? 'at' : unused.op.name;
  const message = `the result of ${name} is never used. ${OPERATORS}`;
  throw locate(new FlashtraceError('TRACING', message), kind, siteOf(unused));
}

function finish(kind: Kind, { list, tensors }: Scalars, results: Results): Traced {
  const expression = list.expressionOf(results);
  const { numbers, steps } = expression;
  for (const [what, { length }] of [
    ['tensors', tensors],
    ['numbers', numbers],
    ['steps', steps],
  ] as const) {
    const most = LIMITS[what];
    if (length > most)
      throw badArgument(kind, `the count of its ${what}`, `at most ${most}`, length);
  }
  return { expression, tensors };
}

/** Walking the stack at each op costs more than all the rest, so only a mod that fails pays, in a second trace. */
function traceWith<T>(device: Device, body: (scalars: Scalars, input: Inputs) => T): T {
  const attempt = (scalars: Scalars): T =>
    scalars.run(() => body(scalars, (name) => scalars.input(name)));
  try {
    return attempt(new Scalars(device, false));
  } catch (error) {
    if (!(error instanceof FlashtraceError)) throw error;
    // Enough frames to reach the mod's line from within any op.
    const limit = Error.stackTraceLimit;
    Error.stackTraceLimit = Math.max(limit, 30);
    try {
      attempt(new Scalars(device, true));
    } finally {
      Error.stackTraceLimit = limit;
    }
    throw error;
  }
}

/** Call this and `traceScore` within `temporaries`. */
export function traceMask(mod: MaskMod, device: Device): Traced {
  return traceWith(device, (scalars, input) => {
    const value = scalars.stepOf(callMod('maskMod', mod, positionsOf(input)));
    return finish('maskMod', scalars, { value });
  });
}

/** With the derivatives too, unless under `noGrad`. */
export function traceScore(body: (score: Tensor, input: Inputs) => Tensor, device: Device): Traced {
  return traceWith(device, (scalars, input) => {
    const score = input('score');
    const result = body(score, input);
    const value = scalars.list.converted(scalars.stepOf(result), false);
    const derivatives = mode.grad ? scalars.differentiate(result, score) : {};
    return finish('scoreMod', scalars, { value, ...derivatives });
  });
}

/** Refuses captured tensors that kernels on `device` could not read. */
export function expectReadable(
  kind: Kind,
  { tensors }: Traced,
  device: Device,
  hasScores: boolean,
): void {
  for (const tensor of tensors) {
    const name = 'each tensor that it captures';
    if (tensor.device !== device)
      throw badArgument(
        kind,
        name,
        `on ${device} (use to('${device}'))`,
        tensor,
        'DEVICE_MISMATCH',
      );
    if (hasScores && tensor.numel() === 0)
      throw badArgument(kind, name, 'one with an element to read', tensor, 'INDEX_OUT_OF_RANGE');
  }
}
