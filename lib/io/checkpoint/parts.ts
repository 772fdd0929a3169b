// The parts of a training checkpoint, and taking their states.
import type { Device } from '../../backend/device';
import { badArgument } from '../../backend/errors';
import { isPlainObject } from '../../core/checks';
import type { Tensor } from '../../core/tensor';
import { expectAllSaved } from '../../nn/hidden';
import { membersOf } from '../../nn/members';
import { Module } from '../../nn/module';
import { Parameter } from '../../nn/parameter';
import { type StateDict } from '../../nn/state';
import { indexByName, type Names } from '../../optim/names';
import { Optimizer } from '../../optim/optimizer';

/** Such as a module, an optimizer or a `GradScaler`. */
export interface Stateful {
  stateDict(): StateDict;
  /** The tensors are disposed of afterwards, so it must copy or detach what it keeps. */
  loadStateDict(state: StateDict): unknown;
}

export function isStateful(value: unknown): value is Stateful {
  const { stateDict, loadStateDict } = (value ?? {}) as Record<string, unknown>;
  return typeof stateDict === 'function' && typeof loadStateDict === 'function';
}

export type Parts<Part = Stateful> = readonly (readonly [name: string, part: Part])[];

/** For each optimizer, the index of each of its parameters, by that tensor's name in the file. */
export type Indices = Record<string, Record<string, number>>;

export const modulesIn = (parts: Parts<unknown>): Parts<Module> =>
  parts.filter((named): named is [string, Module] => named[1] instanceof Module);

export const optimizersIn = (parts: Parts<unknown>): Parts<Optimizer> =>
  parts.filter((named): named is [string, Optimizer] => named[1] instanceof Optimizer);

export function namesInFile(parts: Parts<unknown>, parameters: readonly Tensor[]): Names[] {
  const names = new Map<unknown, string[]>(parameters.map((parameter) => [parameter, []]));
  for (const [part, module] of modulesIn(parts))
    for (const { name, member } of membersOf(module)) names.get(member)?.push(`${part}.${name}`);
  return [...names.values()];
}

export function indicesOf(parts: Parts<unknown>): Indices {
  return Object.fromEntries(
    optimizersIn(parts).map(([name, optimizer]) => [
      name,
      Object.fromEntries(indexByName(namesInFile(parts, optimizer.parameters))),
    ]),
  );
}

/** Where the parts' parameters are. */
export function devicesOf(parts: Parts<unknown>): Device[] {
  const members = modulesIn(parts).flatMap(([, module]) => membersOf(module));
  const weights = members
    .map(({ member }) => member)
    .filter((member) => member instanceof Parameter);
  return [...new Set(weights.map(({ device }) => device))].filter((device) => device !== 'meta');
}

/** Every part's tensors, as `PART.KEY`. Call it in a scope. */
export function stateOf(where: string, parts: Parts<Stateful | StateDict>): StateDict {
  const entries = parts.flatMap(([name, part]) =>
    Object.entries({
      ...(isStateful(part) ? part.stateDict() : part),
      ...(part instanceof Optimizer && part.pendingGradients()),
    }).map(([key, tensor]) => [`${name}.${key}`, tensor] as const),
  );
  const saved = new Set(entries.map(([, tensor]) => (tensor as Tensor | undefined)?.storage));
  const trained = new Set(optimizersIn(parts).flatMap(([, { parameters }]) => parameters));
  for (const [, module] of modulesIn(parts)) {
    if (module.stateDict !== Module.prototype.stateDict) continue;
    expectAllSaved(where, module, (weight) => saved.has(weight.storage) || !trained.has(weight));
  }
  return Object.fromEntries(entries);
}

/** A part's name ends at the first dot of a tensor's. */
export const isPartName = (name: unknown): name is string =>
  typeof name === 'string' && /^[^.]+$/.test(name);

export function partsOf<T>(
  where: string,
  parts: Record<string, T>,
  expected: string,
  test: (part: unknown) => boolean,
): [string, T][] {
  if (!isPlainObject(parts))
    throw badArgument(where, 'parts', 'an object such as { model, optimizer }', parts);
  for (const [name, part] of Object.entries(parts)) {
    if (!isPartName(name)) throw badArgument(where, "each part's name", 'one with no dot', name);
    if (!test(part)) throw badArgument(where, `parts.${name}`, expected, part);
  }
  return Object.entries(parts);
}
