import type { Device } from '../backend/device';
import { badArgument, describe, FlashtraceError } from '../backend/errors';
import { describeSharding } from '../backend/world/mesh';
import {
  narrowedGradient,
  stampOf,
  storedGradient,
  type Stamp,
} from '../core/autograd/deferred-gradient';
import { expect, expectFloating, isPlainObject, KINDS } from '../core/checks';
import { breakGraph, untraced, withMode } from '../core/mode';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import type { TensorType } from '../core/tensor-type';
import { expectAllTrained, noteOptimizer } from '../nn/hidden';
import { registerKind } from '../nn/members';
import { compareState, type StateDict } from '../nn/state';
import { zerosLike } from '../ops/creation';
import { tensor } from '../ops/host/data';
import { readGroups, type ParametersOrGroups, type ParamGroup } from './groups';
import {
  distinctNames,
  indexEntries,
  matchByName,
  readIndexEntries,
  renumbered,
  type Names,
} from './names';
import { readDefaults, type CommonSettings, type Kinds, type StepSettings } from './settings';
import {
  applyUpdate,
  outsideGraph,
  ownedState,
  renewState,
  undoneIf,
  type OptimizerState,
  type Update,
} from './state';

/** A parameter's state, and what the parameter and its group were like when that was last made. */
interface CachedState {
  readonly state: OptimizerState;
  readonly type: TensorType;
  readonly sharding: string;
  readonly revision: number;
}

/** The first group's rate keeps the name that an optimizer with no groups gives it. */
const rateName = (group: number): string => (group === 0 ? 'lr' : `paramGroups.${group}.lr`);

const isGradient = (key: string): boolean => /^\d+\.grad$/.test(key);

export function withoutGradients(state: StateDict): StateDict {
  return Object.fromEntries(Object.entries(state).filter(([key]) => !isGradient(key)));
}

export function groupedBy<T, Key>(items: readonly T[], keyOf: (item: T) => Key): Map<Key, T[]> {
  const groups = new Map<Key, T[]>();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.get(key)?.push(item)) groups.set(key, [item]);
  }
  return groups;
}

export const byDevice = <T>(items: readonly T[], tensorOf: (item: T) => Tensor): Map<Device, T[]> =>
  groupedBy(items, (item) => tensorOf(item).device);

/**
 * The base class of optimizers. To write one, give this constructor the default of each setting
 * and your caller's options, and implement `update` and, if you need state, `createState`. The
 * learning rate and all state live in device memory, so a compiled step reads them as it runs.
 *
 * A parameter group may have its own value for each setting, and `lr` and `masterWeights` are
 * always among the settings. One whose default is a number or a boolean must keep that type.
 */
export abstract class Optimizer<Settings extends object = object> {
  /** @internal What the settings of a built-in optimizer may be. */
  static readonly kinds: Kinds = {};

  readonly parameters: readonly Tensor[];
  readonly paramGroups: readonly (ParamGroup & Settings & CommonSettings)[];
  /** The settings of a group that was given none. */
  readonly defaults: Readonly<Settings & CommonSettings>;
  readonly #states = new Map<Tensor, CachedState>();
  readonly #names: readonly Names[];
  /** Which gradient of each parameter the last step used. */
  readonly #used = new Map<Tensor, Stamp>();
  #skip: Tensor | undefined;

  /**
   * `defaults` names every setting that a group may have, beside `lr` (0.001) and `masterWeights`.
   * `options` are your caller's values for them, among which any other name is an error.
   */
  constructor(
    parameters: ParametersOrGroups<Settings & CommonSettings>,
    defaults: Settings & Partial<CommonSettings>,
    options?: Partial<Settings & CommonSettings>,
  ) {
    const where = this.#name;
    const read = readDefaults(where, defaults ?? {}, new.target.kinds, options);
    if (typeof this.update !== 'function') {
      const message = `${where} needs a method update(weight, grad, state, settings)`;
      throw new FlashtraceError('INVALID_ARGUMENT', message);
    }
    this.defaults = read.defaults as typeof this.defaults;
    const groups = readGroups(where, parameters, read.defaults, read.kinds);
    this.paramGroups = Object.freeze(groups) as typeof this.paramGroups;
    this.parameters = Object.freeze(this.paramGroups.flatMap(({ params }) => params));
    if (this.parameters.length === 0)
      throw badArgument(where, 'parameters', 'at least one tensor', parameters);
    this.parameters.forEach((parameter, i) => {
      expectFloating(where, `parameters[${i}]`, parameter);
      if (parameter.origin || !parameter.isContiguous())
        throw badArgument(
          where,
          `parameters[${i}]`,
          'a contiguous leaf, such as a Parameter',
          parameter,
        );
    });
    this.#names = distinctNames(this.parameters);
    for (const holder of [this, ...this.paramGroups]) registerKind(holder, 'optimizer');
    noteOptimizer(this.parameters);
  }

  /**
   * The learning rate of the groups that were made without their own. Setting it is an error if
   * there are none. A change takes effect at the next step, compiled or not.
   */
  get lr(): number {
    return (this.paramGroups.find(({ hasOwnLr }) => !hasOwnLr) ?? this.paramGroups[0]).lr;
  }

  /** Takes effect at the next step, compiled or not. */
  set lr(lr: number) {
    const groups = this.paramGroups.filter(({ hasOwnLr }) => !hasOwnLr);
    if (groups.length === 0)
      throw badArgument(this.#name, 'lr', 'set on paramGroups, since each has its own', lr);
    for (const group of groups) group.lr = lr;
  }

  zeroGrad(): void {
    for (const parameter of this.parameters) parameter.grad = null;
  }

  /** Updates each parameter that has a gradient. */
  step(): void {
    expectAllTrained(this.parameters);
    withMode({ grad: false, autocast: undefined }, () => {
      this.parameters.forEach((weight, i) => {
        if (weight.disposed) weight.expectUsable('step', `parameters[${i}]`);
      });
      // All state is made first, so that running out of memory for it leaves no group a step ahead.
      const updatesOf = (group: ParamGroup): Update[] =>
        group.params.flatMap((weight) => {
          const grad = narrowedGradient(weight);
          return grad ? { weight, grad, state: this.#stateOf(weight, group) } : [];
        });
      this.paramGroups.map(updatesOf).forEach((updates, i) => {
        const group = this.paramGroups[i];
        for (const [device, local] of byDevice(updates, ({ weight }) => weight)) {
          const settings = group.settingsOn(device) as StepSettings<Settings>;
          temporaries(() => this.updateAll(local, settings, this.#skip?.to(device)));
        }
        for (const { weight, grad } of updates) this.#used.set(weight, stampOf(grad));
      });
    });
  }

  /** @internal `step`, which a subclass may have overridden, changing nothing where a bool scalar is true. */
  stepUnless(skip: Tensor): void {
    this.#skip = skip;
    try {
      this.step();
    } finally {
      this.#skip = undefined;
    }
  }

  /**
   * The rates, each parameter's state under an index, as `0.step`, and the index of each parameter's
   * name, as `parameterIndex.head.weight`. It shares the optimizer's memory.
   */
  stateDict(): StateDict {
    const state: StateDict = Object.fromEntries(
      this.paramGroups.map(({ lr }, i) => [rateName(i), tensor(lr)]),
    );
    for (const [name, value] of this.#flatState()) state[name] = value.detach();
    return { ...state, ...Object.fromEntries(indexEntries(this.#names)) };
  }

  /**
   * Restores the learning rates and each parameter's state, in place. State is matched by the
   * parameter's name in its model, or by position for a tensor that belongs to no module.
   */
  loadStateDict(given: StateDict): void {
    breakGraph('loadStateDict');
    const state = this.inOwnOrder(given);
    const targets = this.#flatState();
    compareState(
      withoutGradients(state),
      new Map<string, Pick<Tensor, 'shape' | 'device'>>([
        ...this.paramGroups.map((_, i) => [rateName(i), { shape: [], device: 'cpu' }] as const),
        ...targets,
      ]),
      true,
    );
    this.paramGroups
      .map((_, i) =>
        expect('loadStateDict', rateName(i), state[rateName(i)].item(), KINDS.nonNegative),
      )
      .forEach((lr, i) => (this.paramGroups[i].lr = lr));
    untraced(() => targets.forEach((target, name) => target.copy_(state[name])));
    this.loadGradients(state);
  }

  /**
   * @internal A saved state under this optimizer's indices, with its gradients checked. A checkpoint
   * knows more of the parameters' names: those that were `saved`, and those that they have `now`.
   */
  inOwnOrder(
    given: StateDict,
    saved: Readonly<Record<string, number>> = {},
    now: readonly Names[] = [],
  ): StateDict {
    if (!isPlainObject(given))
      throw badArgument('loadStateDict', 'state', 'an object of tensors by name', given);
    const inFile = Object.entries(saved).map(([name, i]) => [`parts.${name}`, i] as const);
    const names = this.#names.map((own, i) => [
      ...(now.at(i) ?? []).map((name) => `parts.${name}`),
      ...own,
    ]);
    const order = matchByName(new Map([...inFile, ...readIndexEntries(given)]), names);
    this.#expectSameGroups(order, names);
    const state = renumbered(given, order);
    const gradients = Object.fromEntries(Object.entries(state).filter(([key]) => isGradient(key)));
    const weights = this.parameters.map((weight, i) => [`${i}.grad`, weight] as const);
    compareState(gradients, new Map(weights.filter(([key]) => key in gradients)), true);
    return state;
  }

  /** @internal The gradients that no step has used yet, as during accumulation, under keys such as `0.grad`. */
  pendingGradients(): StateDict {
    return Object.fromEntries(
      this.parameters.flatMap((weight, i) => {
        const stored = storedGradient(weight);
        const isPending = stored && stampOf(stored).join() !== this.#used.get(weight)?.join();
        const grad = isPending && weight.peekGrad();
        return grad ? [[`${i}.grad`, grad.detach()]] : [];
      }),
    );
  }

  /** @internal */
  loadGradients(state: StateDict): void {
    this.parameters.forEach((weight, i) => {
      const grad = state[`${i}.grad`] as Tensor | undefined;
      if (grad) untraced(() => weight.replaceGrad(zerosLike(weight).copy_(grad)));
    });
  }

  /**
   * Returns a parameter's initial state, as tensors on the parameter's device. `zerosLike(weight)`
   * is sharded as the parameter is, and other tensors are whole on each rank.
   *
   * It is called at the parameter's first step, or earlier for a state dict. It is called again
   * when the parameter is moved or sharded, or a setting is turned on or off. Entries that already
   * existed then keep their values.
   */
  protected createState(_weight: Tensor, _settings: Readonly<Settings>): OptimizerState {
    return {};
  }

  /**
   * Changes `weight` in place. For a 16-bit parameter, `weight` is its float32 master weight,
   * unless `masterWeights` is false. `grad` is float32, and must not be changed. The entries of
   * `state` may be changed in place or assigned, but none may be added. Temporary tensors are freed
   * afterwards.
   */
  protected abstract update(
    weight: Tensor,
    grad: Tensor,
    state: OptimizerState,
    settings: StepSettings<Settings>,
  ): void;

  /** @internal Updates one group's parameters on one device, and changes nothing where `skip` is true. */
  protected updateAll(
    updates: readonly Update[],
    settings: StepSettings<Settings>,
    skip: Tensor | undefined,
  ): void {
    const where = `${this.#name}'s update`;
    for (const update of updates) {
      const apply = (): void =>
        applyUpdate(where, update, (weight, grad, state) =>
          this.update(weight, grad, state, settings),
        );
      temporaries(() => (skip ? undoneIf(skip, update, apply) : apply()));
    }
  }

  get #name(): string {
    return this.constructor.name || 'Optimizer';
  }

  /** Rates, and a scheduler's state, go by the groups' order. */
  #expectSameGroups(order: readonly number[], names: readonly Names[]): void {
    const groupOf = this.paramGroups.flatMap(({ params }, group) => params.map(() => group));
    const moved = order.findIndex((saved, i) => groupOf[saved] !== groupOf[i]);
    if (moved < 0) return;
    throw new FlashtraceError(
      'INVALID_ARGUMENT',
      `loadStateDict: the parameter ${describe(names[moved].at(-1) ?? moved)} is in group ${groupOf[moved]}, and was saved from another. Give the optimizer the same groups, in the same order`,
    );
  }

  #flatState(): Map<string, Tensor> {
    const states = this.paramGroups.flatMap((group) =>
      group.params.map((weight) =>
        weight.requiresGrad || this.#states.has(weight) ? this.#stateOf(weight, group) : {},
      ),
    );
    return new Map(
      states.flatMap((state, i) =>
        Object.entries(state).map(([name, value]) => [`${i}.${name}`, value] as const),
      ),
    );
  }

  /** Made at first use, and moved or split when its parameter has been. */
  #stateOf(weight: Tensor, group: ParamGroup): OptimizerState {
    const cached = this.#states.get(weight);
    const { type } = weight;
    const [sharding, revision] = [describeSharding(weight.sharding), group.stateRevision];
    if (cached?.type === type && cached.sharding === sharding && cached.revision === revision)
      return cached.state;
    const settings = group.currentSettings();
    const fresh = outsideGraph(() => {
      const made = this.createState(weight, settings as Settings);
      const state = ownedState(`${this.#name}'s createState`, made);
      // Zeros will do, since each step resets the master weight wherever it differs from the parameter.
      if (settings.masterWeights && weight.dtype !== 'float32')
        state.masterWeight = zerosLike(weight, { dtype: 'float32' });
      return state;
    });
    const state = cached?.state ?? {};
    renewState(state, fresh);
    this.#states.set(weight, { state, type, sharding, revision });
    return state;
  }
}
