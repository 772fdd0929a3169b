// An op's arguments: their checks, and the tensors among them.
import { canonical, type Device } from '../../backend/device';
import { badArgument } from '../../backend/errors';
import { FLOAT8 } from '../../backend/view';
import { expect, KINDS, type Check } from '../checks';
import { refuseFloat8 } from '../float8';
import { mode } from '../mode';
import { Tensor } from '../tensor';
import type { Arguments, Op } from './registry';

/** A tensor argument, or the `index`th of an array of them. */
export interface NamedTensor {
  readonly name: string;
  readonly index?: number;
  readonly tensor: Tensor;
}

/** An immutable argument with this method is compared by what that gives, and not by its identity. */
export const VALUE_KEY = Symbol('value key');

export function valueKeyOf(value: object): string | undefined {
  return (value as { [VALUE_KEY]?: () => string })[VALUE_KEY]?.();
}

const identities = new WeakMap<object, number>();
let identityCount = 0;

function identityOf(value: object): string {
  if (!identities.has(value)) identities.set(value, ++identityCount);
  return `#${identities.get(value)}`;
}

/** Readable, and equal for two values only if one can stand for the other. */
export function describeLeaf(leaf: unknown): string {
  if (typeof leaf === 'string') return JSON.stringify(leaf);
  if (typeof leaf === 'number') return Object.is(leaf, -0) ? '-0' : String(leaf);
  if (Object(leaf) !== leaf) return String(leaf);
  const object = leaf as object;
  return `${object.constructor?.name} ${valueKeyOf(object) ?? identityOf(object)}`;
}

function expectNoFloat8(where: string, name: string, value: unknown, kind: Check<unknown>): void {
  if (value instanceof Tensor || (kind === KINDS.dtype && value === FLOAT8))
    refuseFloat8(where, name, value);
  else if (kind === KINDS.tensors)
    (value as Tensor[]).forEach((item, index) => refuseFloat8(where, `${name}[${index}]`, item));
}

/** A copy, since graphs and histories keep it. */
export function checked(op: Op, given: Arguments): Arguments {
  const args: Record<string, unknown> = {};
  for (const { name, kind, optional } of op.parameters) {
    const value = given[name];
    if (optional && (value === undefined || value === null)) continue;
    expect(op.name, name, value, kind);
    args[name] = Array.isArray(value) ? [...(value as unknown[])] : value;
    if (kind === KINDS.tensors)
      (value as Tensor[]).forEach((item, index) => item.expectUsable(op.name, `${name}[${index}]`));
    // A mod's scalars are never float8, whatever the op could store.
    if (name !== op.aliases && (mode.mod || !op.takesFloat8?.includes(name)))
      expectNoFloat8(op.name, name, value, kind);
  }
  for (const name in given) {
    if (given[name] === undefined || name in op.schema) continue;
    throw badArgument(
      op.name,
      'each argument',
      `one of ${Object.keys(op.schema).join(', ')}`,
      name,
    );
  }
  return args;
}

export function tensorsOf(args: Arguments): NamedTensor[] {
  const found: NamedTensor[] = [];
  for (const name in args) {
    const value = args[name];
    if (value instanceof Tensor) found.push({ name, tensor: value });
    else if (Array.isArray(value) && value[0] instanceof Tensor) {
      (value as Tensor[]).forEach((tensor, index) => found.push({ name, index, tensor }));
    }
  }
  return found;
}

/** The arguments, with each of `tensorsOf` them replaced. */
export function mapTensors(
  args: Arguments,
  replace: (input: NamedTensor, place: number) => Tensor,
): Arguments {
  const replaced: Record<string, unknown> = Object.assign({}, args);
  tensorsOf(args).forEach((input, place) => {
    const { name, index } = input;
    const tensor = replace(input, place);
    if (index === undefined) replaced[name] = tensor;
    else if (index === 0) replaced[name] = [tensor];
    else (replaced[name] as Tensor[]).push(tensor);
  });
  return replaced;
}

export function commonDevice(op: Op, args: Arguments, inputs: readonly NamedTensor[]): Device {
  if (inputs.length === 0) return canonical(KINDS.device.test(args.device) ? args.device : 'cpu');
  const [first] = inputs;
  const { device } = first.tensor;
  for (const { name, tensor } of inputs) {
    if (tensor.device === device) continue;
    throw badArgument(
      op.name,
      name,
      `on ${device}, like ${first.name} (use to('${device}'))`,
      tensor,
      'DEVICE_MISMATCH',
    );
  }
  return device;
}

export function listOf<T>(value: T | readonly T[]): readonly T[] {
  return Array.isArray(value) ? (value as readonly T[]) : [value as T];
}
