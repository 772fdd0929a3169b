// A function of tensors whose derivative is given, and not traced.
import { badArgument, FlashtraceError } from '../../backend/errors';
import type { DType } from '../../backend/view';
import { expect, expectTensor, KINDS } from '../checks';
import { listOf } from '../dispatch/arguments';
import { holdsFloats } from '../dtype';
import { gradientDtype } from '../float8';
import { expectSyncFunction, expectSyncResult, mode } from '../mode';
import { tensorsIn } from '../scope';
import { Tensor } from '../tensor';
import { guardedDerivative, withSavedHistory } from './higher-order';
import { inputOf, Node, type Derivative } from './history';
import { expectCurrentHistory, save } from './record';

type Gradient = Tensor | null | undefined;

/** Gives a gradient for each of `inputs` that is `needed`. */
type Backward = (
  grads: readonly (Tensor | null)[],
  inputs: readonly Tensor[],
  outputs: readonly Tensor[],
  needed: readonly boolean[],
) => readonly Gradient[];

/** Records `outputs`, which have no history, as a function of `inputs`. A user's `backward` gets the outputs too. */
export function recordFunction(
  name: string,
  inputs: readonly Tensor[],
  outputs: readonly Tensor[],
  backward: Backward,
  isUsers: boolean,
): void {
  const tracked = [...inputs.keys()].filter((place) => inputs[place].requiresGrad);
  if (!mode.grad || tracked.length === 0) return;
  for (const input of inputs) expectCurrentHistory(name, 'an argument', input);
  const saved = [
    ...inputs.map((input) => save('an argument', input)),
    ...(isUsers ? outputs.map((output) => save('its result', output)) : []),
  ];
  const derivative = derivativeOf(backward, inputs.length, tracked);
  const node = new Node(
    name,
    tracked.map((place) => inputOf(inputs[place])),
    outputs.length,
    saved,
    isUsers ? guardedDerivative(derivative) : derivative,
  );
  outputs.forEach((output, i) => holdsFloats(output.dtype) && output.setOrigin(node.outputs[i]));
}

// A function of its own, so that the closure cannot hold the real inputs and outputs.
function derivativeOf(backward: Backward, count: number, tracked: readonly number[]): Derivative {
  return (grads, needed, node) => {
    const tensors = node.saved.map(({ tensor }, place) =>
      mode.grad
        ? withSavedHistory(tensor, node, tracked.indexOf(place), place - count)
        : tensor.detach(),
    );
    const inputs = tensors.slice(0, count);
    const needs = inputs.map((_, place) => needed[tracked.indexOf(place)] ?? false);
    const results = backward(grads, inputs, tensors.slice(count), needs);
    return tracked.map((place) => results[place]);
  };
}

/** A pure `backward` depends on its arguments alone, so a compiled call that repeats another can skip it. */
const signatureOf = (backward: Backward | LinearBackward, inputs: readonly Tensor[]): unknown[] => [
  backward,
  ...inputs.flatMap(({ type, requiresGrad }) => [type, requiresGrad]),
];

/** `recordFunction`, for a pure `backward`. */
export function recordPureFunction(
  name: string,
  inputs: readonly Tensor[],
  out: Tensor,
  backward: Backward,
): void {
  recordFunction(name, inputs, [out], backward, false);
  if (out.origin) out.origin.node.signature = signatureOf(backward, inputs);
}

/** It must be pure. `dtype` is that of the gradient to give. */
type LinearBackward = (grad: Tensor, indices: Tensor, dtype: DType) => Tensor;

/** Records `out`, which has no history, as a linear function of `x`. It saves only `indices`. */
export function recordLinearMap(
  name: string,
  x: Tensor,
  indices: Tensor,
  out: Tensor,
  backward: LinearBackward,
): void {
  if (!mode.grad || !x.requiresGrad) return;
  expectCurrentHistory(name, 'an argument', x);
  const saved = [save('an argument', indices)];
  const node = new Node(name, [inputOf(x)], 1, saved, linearDerivative(backward));
  node.signature = signatureOf(backward, [x, indices]);
  out.setOrigin(node.outputs[0]);
}

const linearDerivative =
  (backward: LinearBackward): Derivative =>
  ([grad], _, { saved, inputs }) => [backward(grad as Tensor, saved[0].tensor, inputs[0].dtype)];

const WHERE = 'customGradient';

function expectFollowed(arg: unknown, place: number): void {
  const name = `argument ${place + 1}`;
  if (arg instanceof Tensor) {
    arg.expectUsable(WHERE, name);
    if (!arg.sharding) return;
    throw badArgument(WHERE, name, 'a tensor that is not sharded', arg, 'NOT_SUPPORTED');
  }
  if (!tensorsIn(arg).some(({ requiresGrad }) => requiresGrad)) return;
  const expected = 'free of tensors that have requiresGrad (pass each as an argument of its own)';
  throw badArgument(WHERE, name, expected, arg, 'AUTOGRAD');
}

/** A new handle, since a result may be a tensor that is in use elsewhere. */
function ownResult(result: Tensor): Tensor {
  result.expectUsable(WHERE, "forward's result");
  if (!mode.grad || !result.requiresGrad) return new Tensor(result);
  throw new FlashtraceError(
    'AUTOGRAD',
    `${WHERE}: forward used a tensor that has requiresGrad and is not an argument, whose gradient would be lost. Pass it as an argument, or detach() it`,
  );
}

/** What a user's `backward` gave, for the arguments that are tensors. */
function readGradients(given: unknown, args: readonly unknown[]): Gradient[] {
  const where = `${WHERE}'s backward`;
  const all = listOf(expectSyncResult(where, given));
  const count = args.findLastIndex((arg) => arg instanceof Tensor && holdsFloats(arg.dtype)) + 1;
  if (given === undefined || all.length < count || all.length > args.length) {
    const expected = `a gradient or null for each of the ${args.length} arguments`;
    throw badArgument(where, 'the result', expected, given);
  }
  return args.flatMap((arg, i) => {
    if (!(arg instanceof Tensor)) return [];
    if (all[i] === null || all[i] === undefined) return [null];
    const grad = expectTensor(where, `gradient ${i + 1}`, all[i]);
    if (grad.device === arg.device) return [grad];
    throw badArgument(where, `gradient ${i + 1}`, `on ${arg.device}`, grad, 'DEVICE_MISMATCH');
  });
}

/** `given` has no tensors, so that the history holds only those that it saves. */
function usersBackward(
  backward: (grad: never, args: never, result: never) => unknown,
  given: readonly unknown[],
  isList: boolean,
): Backward {
  return (grads, inputs, outputs) => {
    let next = 0;
    const args = given.map((arg) => (arg === Tensor ? inputs[next++] : arg));
    // Copies, since other gradients may share their memory.
    const own = outputs.map(
      (output, i) =>
        grads[i]?.clone() ?? output.newFull(output.shape, 0).to(gradientDtype(output.dtype)),
    );
    const [grad, result] = isList ? [own, outputs] : [own[0], outputs[0]];
    return readGradients(backward(grad as never, args as never, result as never), args);
  };
}

/**
 * Returns a function that computes `forward` and has the derivative `backward`.
 *
 * `backward(grad, args, result)` returns an array with a gradient or null for each argument, or
 * just the first argument's gradient. If `forward` returns an array, `grad` is one too.
 *
 * `forward` gets its tensors detached. Each tensor that needs a gradient must be an argument of its
 * own, and none may be sharded. The arguments and the result are saved, so they must not change in
 * place before the backward pass.
 */
export function customGradient<Args extends unknown[], Result extends Tensor | Tensor[]>(
  forward: (...args: Args) => Result,
  backward: (grad: Result, args: Args, result: Result) => Tensor | null | readonly Gradient[],
): (...args: Args) => Result {
  for (const fn of [forward, backward]) expectSyncFunction(WHERE, fn);
  return (...args) => {
    if (mode.mod)
      throw new FlashtraceError('TRACING', `a function from ${WHERE} cannot be called in a mod`);
    args.forEach(expectFollowed);
    const result = forward(
      ...(args.map((arg) => (arg instanceof Tensor ? arg.detach() : arg)) as Args),
    );
    const outputs = expect(WHERE, "forward's results", listOf(result), KINDS.tensors).map(
      ownResult,
    );
    const inputs = args.filter((arg) => arg instanceof Tensor);
    const given = args.map((arg) => (arg instanceof Tensor ? Tensor : arg));
    const isList = Array.isArray(result);
    recordFunction(WHERE, inputs, outputs, usersBackward(backward, given, isList), true);
    return (isList ? outputs : outputs[0]) as Result;
  };
}
