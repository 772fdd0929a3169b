// Turns an op that has just run into a node of its outputs' history.
import { FlashtraceError } from '../backend/errors';
import { Storage } from '../backend/storage';
import { localShape, viewOf } from '../backend/view';
import { isFloating } from './dtype';
import { Node, type Input, type Saved } from './history';
import type { Arguments, Op } from './registry';
import { keep } from './scope';
import { Tensor } from './tensor';

/** A tensor argument, or the `index`th of an array of them. */
export interface NamedTensor {
  readonly name: string;
  readonly index?: number;
  readonly tensor: Tensor;
}

export function inputOf(tensor: Tensor): Input {
  return { source: tensor.source(), shape: localShape(tensor), dtype: tensor.dtype };
}

export function save(name: string, tensor: Tensor): Saved {
  return { name, tensor: keep(tensor.detach()), version: tensor.storage.version };
}

/** Stands in for a tensor that was not saved: it has the shape, dtype and device, and no memory. */
function husk(tensor: Tensor): Tensor {
  const empty = new Tensor({ ...viewOf(tensor), storage: new Storage(tensor.device, 0) });
  empty.dispose();
  return empty;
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
  return Object.fromEntries(inputs.map(({ name }) => [name, true]));
}

export function recordHistory(
  op: Op,
  args: Arguments,
  inputs: readonly NamedTensor[],
  result: Tensor | Tensor[],
): void {
  for (const { name, tensor } of inputs) expectCurrentHistory(op.name, name, tensor);
  const tracked = inputs.filter(({ tensor }) => tensor.requiresGrad);
  const several = Array.isArray(result);
  const outputs = several ? result : [result];
  if (tracked.length === 0 || !outputs.some(({ dtype }) => isFloating(dtype))) return;

  const saves = typeof op.saves === 'function' ? op.saves(needsOf(tracked)) : (op.saves ?? []);
  const saved: Saved[] = [];
  const hold = (name: string, value: unknown, wanted = saves.includes(name)): unknown => {
    if (Array.isArray(value))
      return value.map((item, i) => hold(`${name}[${i}]`, item, wanted || undefined));
    if (!(value instanceof Tensor)) return value;
    return wanted ? saved[saved.push(save(name, value)) - 1].tensor : husk(value);
  };
  const context: Record<string, unknown> = {};
  for (const name in args) context[name] = hold(name, args[name]);
  context.out ??= hold('out', result);

  const slots = tracked.map(({ name, index }) => ({ name, index }));
  const node = new Node(
    op.name,
    tracked.map(({ tensor }) => inputOf(tensor)),
    outputs.length,
    saved,
    derivativeOf(op, context, slots, several),
  );
  outputs.forEach((output, index) => {
    if (isFloating(output.dtype)) output.setOrigin(node.outputs[index]);
  });
}

// A function of its own, so that the closure cannot hold the op's real inputs and outputs.
function derivativeOf(
  op: Op,
  context: Arguments,
  slots: readonly Omit<NamedTensor, 'tensor'>[],
  several: boolean,
): Node['derivative'] {
  return (grads, needed) => {
    if (!op.backward)
      throw new FlashtraceError('AUTOGRAD', `${op.name} has no derivative: detach() its inputs`);
    const needs = needsOf(slots.filter((_, i) => needed[i]));
    const byName = op.backward(several ? grads : grads[0], context, needs);
    return slots.map(({ name, index }) => {
      const grad =
        index === undefined ? byName[name] : (byName[name] as unknown[] | undefined)?.[index];
      return grad instanceof Tensor ? grad : null;
    });
  };
}
