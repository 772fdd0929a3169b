// Turns an op that has just run into a node of its outputs' history.
import { FlashtraceError } from '../../backend/errors';
import type { NamedTensor } from '../dispatch/arguments';
import { isFloating } from '../dtype';
import { guarded, restored } from './higher-order';
import { inputOf, Node, type Input, type Saved } from './history';
import { mode } from '../mode';
import type { Arguments } from '../dispatch/registry';
import { keep } from '../scope';
import type { Signature } from '../dispatch/signature';
import { placeholderOf, Tensor } from '../tensor';

/** What the node of one kind of call holds. A place counts the inputs, and then the outputs. */
export interface HistoryPlan {
  /** The places of the inputs that have `requiresGrad`. */
  readonly tracked: readonly number[];
  readonly saves: readonly { readonly name: string; readonly place: number }[];
}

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
  if (tensor.epoch === undefined || tensor.epoch === tensor.storage.epoch) return;
  throw new FlashtraceError(
    'AUTOGRAD',
    `${where}: ${name} was changed in place through another view, which gradients cannot follow. Build it with cat, stack or where instead`,
  );
}

function needsOf(inputs: readonly { name: string }[]): Record<string, boolean> {
  const needs: Record<string, boolean> = {};
  for (const { name } of inputs) needs[name] = true;
  return needs;
}

export function planHistory(
  { op, outputs, several }: Signature,
  args: Arguments,
  inputs: readonly NamedTensor[],
): HistoryPlan | undefined {
  const tracked = [...inputs.keys()].filter((place) => inputs[place].tensor.requiresGrad);
  if (tracked.length === 0 || !outputs.some(({ type }) => isFloating(type.dtype))) return undefined;
  const needs = needsOf(tracked.map((place) => inputs[place]));
  const wanted = typeof op.saves === 'function' ? op.saves(needs) : (op.saves ?? []);
  const results = outputs.map((_, index) => ({ name: 'out', index: several ? index : undefined }));
  const saves = [...inputs, ...(args.out ? [] : results)].flatMap(({ name, index }, place) => {
    const full = index === undefined ? name : `${name}[${index}]`;
    return wanted.includes(name) || wanted.includes(full) ? { name: full, place } : [];
  });
  return { tracked, saves };
}

export function recordHistory(
  signature: Signature,
  inputs: readonly Tensor[],
  outputs: readonly Tensor[],
): void {
  const { op, history } = signature;
  for (let i = 0; i < inputs.length; i++)
    expectCurrentHistory(op.name, signature.inputs[i].name, inputs[i]);
  if (!history) return;
  const saved: Saved[] = [];
  for (const { name, place } of history.saves) {
    const source = place < inputs.length ? inputs[place] : outputs[place - inputs.length];
    const tensor = new Tensor(source, source.type, false);
    tensor.epoch = undefined;
    saved.push({ name, tensor, version: source.storage.version });
  }
  const tracked: Input[] = [];
  for (const place of history.tracked) tracked.push(inputOf(inputs[place]));
  const derivative = derivativeOf(signature, history, saved);
  const node = new Node(op.name, tracked, outputs.length, saved, derivative);
  if (op.custom) node.derivative = guarded(derivative);
  else node.signature = signature;
  for (let i = 0; i < outputs.length; i++)
    if (isFloating(outputs[i].dtype)) outputs[i].setOrigin(node.outputs[i]);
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
        tensors[place] = restored(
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
