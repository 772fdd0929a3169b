// Loading the parts of a training checkpoint: all of them, or none.
import { FlashtraceError } from '../../backend/errors';
import type { Sharding } from '../../backend/world/mesh';
import { untraced } from '../../core/mode';
import { temporaries, tensorsIn } from '../../core/scope';
import { sameShape } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import { Module } from '../../nn/module';
import { compareState, type StateDict } from '../../nn/state';
import { INDEX_PREFIX } from '../../optim/names';
import { Optimizer, withoutGradients } from '../../optim/optimizer';
import { namesInFile, optimizersIn, type Indices, type Parts, type Stateful } from './parts';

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

/** A saved state, under the keys that the part has for its tensors now. */
function underOwnKeys(parts: Parts, part: Stateful, state: StateDict, indices?: Indices[string]) {
  return part instanceof Optimizer
    ? part.inOwnOrder(state, indices, namesInFile(parts, part.parameters))
    : state;
}

/** For each tensor of `states`, the sharding of the one that it is to be copied into. */
export function shardingsFor(
  path: string,
  parts: Parts,
  states: Readonly<Record<string, StateDict>>,
  indices: Indices,
): Map<Tensor, Sharding | undefined> {
  const shardings = new Map<Tensor, Sharding | undefined>();
  for (const [name, part] of parts.filter(([each]) => Object.hasOwn(states, each))) {
    const saved = fitting(path, name, () => underOwnKeys(parts, part, states[name], indices[name]));
    temporaries(() => {
      const own = new Map(Object.entries(part.stateDict()));
      // A part that wraps an optimizer may number its parameters in another order than the file.
      const isNumbered = [...own.keys()].some((key) => key.includes(INDEX_PREFIX));
      if (isNumbered && !(part instanceof Optimizer)) return;
      for (const [key, tensor] of Object.entries(saved)) {
        const target = own.get(key);
        if (target && sameShape(target.shape, tensor.shape)) shardings.set(tensor, target.sharding);
      }
    });
  }
  return shardings;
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
      const state = underOwnKeys(parts, part, states[name], indices[name]);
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
