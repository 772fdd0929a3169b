// The parts of a training checkpoint: taking their states, and restoring all of them or none.
import type { Device } from '../../backend/device';
import { FlashtraceError } from '../../backend/errors';
import { untraced } from '../../core/mode';
import { temporaries, tensorsIn } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { expectAllSaved } from '../../nn/hidden';
import { membersOf } from '../../nn/members';
import { Module } from '../../nn/module';
import { Parameter } from '../../nn/parameter';
import { compareState, type StateDict } from '../../nn/state';
import { INDEX_PREFIX, indexByName, type Names } from '../../optim/names';
import { Optimizer, withoutGradients } from '../../optim/optimizer';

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

function namesInFile(parts: Parts<unknown>, { parameters }: Optimizer): Names[] {
  const names = new Map<unknown, string[]>(parameters.map((parameter) => [parameter, []]));
  for (const [part, module] of modulesIn(parts))
    for (const { name, member } of membersOf(module)) names.get(member)?.push(`${part}.${name}`);
  return [...names.values()];
}

export function indicesOf(parts: Parts<unknown>): Indices {
  return Object.fromEntries(
    optimizersIn(parts).map(([name, optimizer]) => [
      name,
      Object.fromEntries(indexByName(namesInFile(parts, optimizer))),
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

function fitting(path: string, name: string, fit: () => StateDict): StateDict {
  try {
    return fit();
  } catch (cause) {
    if (!(cause instanceof FlashtraceError)) throw cause;
    throw new FlashtraceError(
      cause.code,
      `loadCheckpoint: ${path} does not fit parts.${name}: ${cause.message}`,
      { cause },
    );
  }
}

function expectFit(part: Stateful, state: StateDict): void {
  temporaries(() => {
    const own = Object.entries(part.stateDict());
    const isIndex = ([key]: [string, Tensor]): boolean => key.includes(INDEX_PREFIX);
    if (part instanceof Optimizer)
      compareState(withoutGradients(state), new Map(own.filter((entry) => !isIndex(entry))), true);
    // A part that wraps an optimizer leaves it to that one to match its parameters.
    else if (!own.some(isIndex)) compareState(state, new Map(own), true);
  });
}

/** A copy in host memory, and what loads it again, with each tensor on the device that it had. */
function snapshot(part: Stateful): { copies: Tensor[]; undo: () => void } {
  const toHost = (tensor: Tensor): Tensor =>
    tensor.device === 'cpu' || tensor.device === 'meta' ? tensor.clone() : tensor.to('cpu');
  const held = temporaries(() =>
    Object.entries(part.stateDict()).map(([key, tensor]) => ({
      key,
      device: tensor.device,
      copy: untraced(() => toHost(tensor)),
    })),
  );
  const copiesInPlace = isAtomic(part);
  const undo = (): void => {
    const state = held.map(({ key, device, copy }) => [
      key,
      copiesInPlace ? copy : copy.to(device),
    ]);
    part.loadStateDict(Object.fromEntries(state) as StateDict);
  };
  return { copies: held.map(({ copy }) => copy), undo };
}

/** These check all of a state before they change anything. */
function isAtomic(part: Stateful): boolean {
  return [Module, Optimizer].some(
    ({ prototype }) => part.loadStateDict === prototype.loadStateDict,
  );
}

/** Loads each state in turn. Where one throws, the parts so far get their own states back. */
function loadAll(parts: Parts, states: readonly StateDict[]): void {
  // A state dict rounds these to float32.
  const rates = optimizersIn(parts)
    .flatMap(([, { paramGroups }]) => paramGroups)
    .map((group) => ({ group, lr: group.lr }));
  const snapshots: ReturnType<typeof snapshot>[] = [];
  let loaded = -1;
  try {
    // All are taken first, since loading one part may change another.
    for (const [i, [, part]] of parts.entries())
      if (i < parts.length - 1 || !isAtomic(part)) snapshots.push(snapshot(part));
    for (const [, part] of parts) part.loadStateDict(states[++loaded]);
  } catch (cause) {
    const stuck = snapshots.slice(0, loaded + 1).flatMap(({ undo }, i) => {
      try {
        return (undo(), []);
      } catch {
        // The part that failed may well refuse every state.
        return i < loaded ? `parts.${parts[i][0]}` : [];
      }
    });
    for (const { group, lr } of rates) group.lr = lr;
    if (stuck.length === 0) throw cause;
    throw new FlashtraceError(
      'INVALID_ARGUMENT',
      `loadCheckpoint: parts.${parts[loaded][0]} failed, and ${stuck.join(', ')} then refused its own earlier state, so it has the file's`,
      { cause },
    );
  } finally {
    for (const copy of tensorsIn(snapshots)) copy.dispose();
  }
}

/** Loads every part or, where one throws, leaves them all as they were. */
export function restore(
  path: string,
  parts: Parts,
  states: Readonly<Record<string, StateDict>>,
  indices: Indices,
): void {
  const fitted = parts.map(([name, part]) =>
    fitting(path, name, () => {
      const state =
        part instanceof Optimizer
          ? part.inOwnOrder(states[name], indices[name], namesInFile(parts, part))
          : states[name];
      expectFit(part, state);
      return state;
    }),
  );
  loadAll(
    parts,
    fitted.map((state, i) => (parts[i][1] instanceof Optimizer ? withoutGradients(state) : state)),
  );
  // Gradients from before would be added to the next step's.
  for (const [, optimizer] of optimizersIn(parts)) optimizer.zeroGrad();
  parts.forEach(([, part], i) => part instanceof Optimizer && part.loadGradients(fitted[i]));
}
