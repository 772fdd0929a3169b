// What an optimizer keeps for one parameter. Its tensors stay where they are from step to step, so
// that a compiled step and a state dict always see the current values.
import { badArgument, FlashtraceError } from '../backend/errors';
import { describeSharding } from '../backend/world/mesh';
import { completed, type StoredGradient } from '../core/autograd/deferred-gradient';
import { expectShape, expectTensor, isPlainObject } from '../core/checks';
import { mode, untraced, withMode } from '../core/mode';
import type { OpRecorder } from '../core/recorders';
import { keep, temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { where as select } from '../ops/pointwise/binary';
import { splitAs } from '../ops/sharding/marks';

export type OptimizerState = Record<string, Tensor>;

/** A parameter that has a gradient, with its state and any `masterWeight`. */
export interface Update {
  readonly weight: Tensor;
  readonly grad: StoredGradient;
  readonly state: Readonly<OptimizerState>;
}

/** Keys that a state dict uses for other things. */
const RESERVED = ['grad', 'masterWeight'];

/** New handles on what `createState` gave, each with dense memory of its own. */
export function ownedState(where: string, made: unknown): OptimizerState {
  if (!isPlainObject(made))
    throw badArgument(where, 'the result', 'an object of tensors by name', made);
  return Object.fromEntries(
    Object.entries(made).map(([name, value]) => {
      if (RESERVED.includes(name))
        throw badArgument(where, 'each name', `other than ${RESERVED.join(' and ')}`, name);
      return [name, expectTensor(where, name, value).clone()];
    }),
  );
}

class NeedsGraph extends Error {}

const REFUSE_PENDING_INPUTS: OpRecorder = {
  record(_, inputs) {
    if (inputs.some(({ storage }) => storage.pendingOps)) throw new NeedsGraph();
  },
};

/**
 * Runs `make` eagerly, so that creating state does not give the first compiled step a graph of its own.
 * If `make` reads a tensor that the graph has yet to compute, it becomes part of the graph after all.
 */
export function outsideGraph<T>(make: () => T): T {
  const run = (): T => temporaries(make);
  if (!mode.tracer) return untraced(run);
  try {
    return withMode({ tracer: undefined, tape: REFUSE_PENDING_INPUTS, grad: false }, run);
  } catch (error) {
    if (error instanceof NeedsGraph) return withMode({ grad: false }, run);
    throw error;
  }
}

/** Gives `state` the keys, devices and shardings of `fresh`, keeping its own values. It consumes `fresh`. */
export function renewState(state: OptimizerState, fresh: OptimizerState): void {
  for (const name of Object.keys(state)) {
    if (name in fresh) continue;
    state[name].dispose();
    delete state[name];
  }
  for (const [name, made] of Object.entries(fresh)) {
    const old = state[name] as Tensor | undefined;
    if (!old || old.device === 'meta') {
      state[name] = keep(made);
      old?.dispose();
      continue;
    }
    const { device, sharding } = made;
    made.dispose();
    if (old.device === device && describeSharding(old.sharding) === describeSharding(sharding))
      continue;
    state[name] = keep(untraced(() => temporaries(() => splitAs(old.to(device), sharding))));
    old.dispose();
  }
}

/** Calls `update` with a float32 gradient, and the master weight where there is one. */
export function applyUpdate(
  where: string,
  { weight, grad, state: { masterWeight, ...state } }: Update,
  update: (weight: Tensor, grad: Tensor, state: OptimizerState) => void,
): void {
  const master = masterWeight as Tensor | undefined;
  // Where the parameter has been changed from outside, as by a load, its float32 copy is reset to it.
  master?.copy_(select(master.to(weight.dtype).eq(weight), master, weight));
  const changed = { ...state };
  update(master ?? weight, completed(grad, weight).to('float32'), changed);
  if (master) weight.copy_(master);

  const assigned = Object.keys(changed).filter((name) => changed[name] !== state[name]);
  const values = assigned.map((name) => {
    if (!Object.hasOwn(state, name)) {
      const message = `${where}: state.${name} is not among what createState gave. Make it there`;
      throw new FlashtraceError('INVALID_ARGUMENT', message);
    }
    const value = expectTensor(where, `state.${name}`, changed[name]);
    expectShape(where, `state.${name}`, value, state[name].shape, 'as createState made it');
    // It may be a view of another entry, which is about to change.
    return value.clone();
  });
  assigned.forEach((name, i) => state[name].copy_(values[i]));
}

/** Makes the change, then restores the old values where `skip` is true, since only the device knows `skip`. */
export function undoneIf(skip: Tensor, { weight, state }: Update, change: () => void): void {
  const targets = [weight, ...Object.values(state)];
  const before = targets.map((target) => target.clone());
  change();
  targets.forEach((target, i) => target.copy_(select(skip, before[i], target)));
}
