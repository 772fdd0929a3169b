// Turns an op that has just run into a node of its outputs' history.
import { FlashtraceError } from '../../backend/errors';
import type { Signature } from '../dispatch/signature';
import { holdsFloats } from '../dtype';
import { mode } from '../mode';
import { keep } from '../scope';
import { placeholderOf, Tensor } from '../tensor';
import { guardedDerivative, withSavedHistory } from './higher-order';
import { inputOf, Node, type Input, type Saved } from './history';
import { needsOf, type HistoryPlan } from './history-plan';
import { hasCurrentHistory, linkView } from './views';

export function save(name: string, tensor: Tensor): Saved {
  return { name, tensor: keep(tensor.detach()), version: tensor.storage.version };
}

/** For an op whose later outputs serve only its own backward pass: the first one's gradient. */
export function firstGradient(where: string, [first, ...rest]: readonly (Tensor | null)[]): Tensor {
  if (first && !rest.some(Boolean)) return first;
  throw new FlashtraceError(
    'AUTOGRAD',
    `only the first output of ${where} has a gradient: detach() the others`,
  );
}

export function expectCurrentHistory(where: string, name: string, tensor: Tensor): void {
  tensor.updateHistory();
  if (hasCurrentHistory(tensor)) return;
  throw new FlashtraceError(
    'AUTOGRAD',
    `${where}: ${name} was changed in place through another view, which gradients cannot follow here. They need the views to be made with gradients on, from an unsharded tensor that has not been disposed of. Or build it with cat, stack or where`,
  );
}

export function recordHistory(
  signature: Signature,
  inputs: readonly Tensor[],
  outputs: readonly Tensor[],
): void {
  const { op, history } = signature;
  for (let i = 0; i < inputs.length; i++)
    expectCurrentHistory(op.name, signature.inputs[i].name, inputs[i]);
  if (signature.base >= 0) for (const output of outputs) linkView(output, inputs[signature.base]);
  if (!history) return;
  const saved: Saved[] = [];
  for (const { name, place } of history.saves) {
    const source = place < inputs.length ? inputs[place] : outputs[place - inputs.length];
    const tensor = new Tensor(source, source.type, false);
    tensor.historyVersion = undefined;
    saved.push({ name, tensor, version: source.storage.version });
  }
  const tracked: Input[] = [];
  for (const place of history.tracked) tracked.push(inputOf(inputs[place]));
  const derivative = derivativeOf(signature, history, saved);
  const node = new Node(op.name, tracked, outputs.length, saved, derivative);
  if (op.custom) node.derivative = guardedDerivative(derivative);
  else node.signature = signature;
  for (let i = 0; i < outputs.length; i++)
    if (holdsFloats(outputs[i].dtype)) outputs[i].setOrigin(node.outputs[i]);
}

// A function of its own, so that the closure cannot hold the op's real inputs and outputs.
function derivativeOf(
  signature: Signature,
  { tracked, saves }: HistoryPlan,
  saved: readonly Saved[],
): Node['derivative'] {
  return (grads, needed, node) => {
    const { op, inputs, outputs, several } = signature;
    if (!op.backward)
      throw new FlashtraceError('AUTOGRAD', `${op.name} has no derivative: detach() its inputs`);
    const tensors = inputs.map(({ tensor }) => tensor);
    for (const { type } of outputs) tensors.push(placeholderOf(type));
    saves.forEach(({ place }, i) => (tensors[place] = saved[i].tensor));
    if (mode.grad)
      for (const { place } of saves)
        tensors[place] = withSavedHistory(
          tensors[place],
          node,
          tracked.indexOf(place),
          place - inputs.length,
        );
    const context: Record<string, unknown> = signature.argumentsWith(tensors);
    context.out ??= signature.resultOf(tensors.slice(inputs.length));

    const slots = tracked.map((place) => inputs[place]);
    const needs = needsOf(slots.filter((_, i) => needed[i]));
    const byName = op.backward(several ? grads : grads[0], context, needs);
    return slots.map(({ name, index }) => {
      const grad =
        index === undefined ? byName[name] : (byName[name] as unknown[] | undefined)?.[index];
      return grad instanceof Tensor ? grad : null;
    });
  };
}
