import type { Device } from '../backend/device';
import { badArgument, describe, FlashtraceError } from '../backend/errors';
import type { DType, Shape } from '../backend/view';
import { describeSharding } from '../backend/world/mesh';
import { expect, expectFloating, isPlainObject, KINDS } from '../core/checks';
import { breakGraph, untraced, withMode } from '../core/mode';
import { keep, temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import type { TensorType } from '../core/tensor-type';
import { expectAllTrained, noteOptimizer } from '../nn/hidden';
import { enrol } from '../nn/members';
import { compareState, type StateDict } from '../nn/state';
import { zeros, zerosLike } from '../ops/creation';
import { tensor } from '../ops/host';
import { splitAs } from '../ops/sharding/marks';
import { readGroups, type ParamGroup, type ParametersOrGroups } from './groups';
import {
  distinctNames,
  indexEntries,
  matchByName,
  readIndexEntries,
  renumbered,
  type Names,
} from './names';

export interface OptimizerOptions {
  lr?: number;
  weightDecay?: number;
  /** Whether 16-bit parameters get float32 copies, which small updates are not lost in. True by default. */
  masterWeights?: boolean;
}

export const OPTIMIZER_OPTIONS = {
  lr: KINDS.nonNegative,
  weightDecay: KINDS.nonNegative,
  masterWeights: KINDS.boolean,
};

/** A parameter that has a gradient, with its state by name. */
export interface Update {
  readonly weight: Tensor;
  readonly grad: Tensor;
  readonly state: Readonly<Record<string, Tensor>>;
}

/** What the parameters of one group, on one device, share in a step. */
export interface StepSettings {
  readonly lr: Tensor;
  /** Where the group has its own. */
  readonly weightDecay?: number;
  /** A bool scalar. Where it is true nothing changes. */
  readonly skip?: Tensor;
}

/** The first group's rate keeps the name that an optimizer with no groups gives it. */
const rateName = (group: number): string => (group === 0 ? 'lr' : `paramGroups.${group}.lr`);

const isGradient = (key: string): boolean => /^\d+\.grad$/.test(key);

export function withoutGradients(state: StateDict): StateDict {
  return Object.fromEntries(Object.entries(state).filter(([key]) => !isGradient(key)));
}

export function byDevice<T>(items: readonly T[], tensorOf: (item: T) => Tensor): Map<Device, T[]> {
  const groups = new Map<Device, T[]>();
  for (const item of items) {
    const { device } = tensorOf(item);
    if (!groups.get(device)?.push(item)) groups.set(device, [item]);
  }
  return groups;
}

/** The learning rate and all state live in device memory, so a compiled step reads them as it runs. */
export abstract class Optimizer {
  readonly parameters: readonly Tensor[];
  readonly paramGroups: readonly ParamGroup[];
  readonly #masterWeights: boolean;
  readonly #states = new Map<Tensor, Record<string, Tensor>>();
  /** What each whole parameter was like when its state was last placed. */
  readonly #placedFor = new Map<Tensor, TensorType | undefined>();
  readonly #names: readonly Names[];
  /** Which gradient of each parameter the last step used. */
  readonly #used = new Map<Tensor, { serial: number; version: number }>();
  #skip: Tensor | undefined;

  /** @internal */
  protected constructor(
    parameters: ParametersOrGroups,
    { lr = 1e-3, masterWeights = true }: OptimizerOptions,
  ) {
    const where = new.target.name;
    this.paramGroups = Object.freeze(readGroups(where, parameters, lr));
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
    this.#masterWeights = masterWeights;
    this.#names = distinctNames(this.parameters);
    for (const holder of [this, ...this.paramGroups]) enrol(holder, 'optimizer');
    noteOptimizer(this.parameters);
  }

  /** The rate of the groups that were made without their own. */
  get lr(): number {
    return (this.paramGroups.find(({ hasOwnLr }) => !hasOwnLr) ?? this.paramGroups[0]).lr;
  }

  /** Takes effect at the next step, compiled or not. */
  set lr(lr: number) {
    const groups = this.paramGroups.filter(({ hasOwnLr }) => !hasOwnLr);
    if (groups.length === 0)
      throw badArgument(
        this.constructor.name,
        'lr',
        'set on paramGroups, since each has its own',
        lr,
      );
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
      const updatesOf = ({ params }: ParamGroup): Update[] =>
        params
          .filter((weight) => weight.peekGrad())
          .map((weight) => ({
            weight,
            grad: weight.peekGrad() as Tensor,
            state: this.#stateOf(weight),
          }));
      this.paramGroups.map(updatesOf).forEach((updates, i) => {
        const group = this.paramGroups[i];
        for (const [device, local] of byDevice(updates, ({ weight }) => weight)) {
          temporaries(() =>
            this.update(local, {
              lr: group.rateOn(device),
              weightDecay: group.weightDecay,
              skip: this.#skip?.to(device),
            }),
          );
        }
        for (const { weight, grad } of updates)
          this.#used.set(weight, { serial: grad.storage.serial, version: grad.storage.version });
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

  /** Gives each parameter the state that has its name. It copies in place, so compiled steps go on. */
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

  /** @internal Those that no step has used yet, as amid an accumulation, under keys such as `0.grad`. */
  pendingGradients(): StateDict {
    return Object.fromEntries(
      this.parameters.flatMap((weight, i) => {
        const [grad, used] = [weight.peekGrad(), this.#used.get(weight)];
        const isUsed =
          grad?.storage.serial === used?.serial && grad?.storage.version === used?.version;
        return grad && !isUsed ? [[`${i}.grad`, grad.detach()]] : [];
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

  /** @internal The state that a parameter needs, beside any master weights. It starts as zeros. */
  protected abstract describeState(weight: Tensor): Record<string, { shape: Shape; dtype: DType }>;

  /** @internal Updates parameters that are on one device. */
  protected abstract update(updates: readonly Update[], settings: StepSettings): void;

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
    return new Map(
      this.parameters.flatMap((weight, i) => {
        const state = weight.requiresGrad || this.#states.has(weight) ? this.#stateOf(weight) : {};
        return Object.entries(state).map(([name, value]) => [`${i}.${name}`, value] as const);
      }),
    );
  }

  /** Made at first use and outside any graph, and moved or split when its parameter has been. */
  #stateOf(weight: Tensor): Record<string, Tensor> {
    const state = this.#states.get(weight) ?? {};
    const type = weight.type;
    if (this.#placedFor.get(weight) === type && !weight.sharding) return state;
    this.#states.set(weight, state);
    const { device } = weight;
    const wanted = this.describeState(weight);
    // Zeros will do: a master weight that does not round to its parameter is taken from it again.
    if (this.#masterWeights && weight.dtype !== 'float32')
      wanted.masterWeight = { shape: weight.shape, dtype: 'float32' };
    for (const name of new Set([...Object.keys(state), ...Object.keys(wanted)])) {
      const old = state[name] as Tensor | undefined;
      const sharding = wanted[name]?.shape.length ? weight.sharding : undefined;
      const isPlaced =
        old?.device === device && describeSharding(old.sharding) === describeSharding(sharding);
      if (isPlaced && name in wanted) continue;
      const make = ({ shape, dtype } = wanted[name]): Tensor => {
        if (old && old.device !== 'meta') return splitAs(old.to(device), sharding);
        return sharding ? zerosLike(weight, { dtype }) : zeros(shape, { dtype, device });
      };
      untraced(() => {
        if (!(name in wanted)) delete state[name];
        else state[name] = keep(temporaries(make));
        old?.dispose();
      });
    }
    this.#placedFor.set(weight, weight.sharding ? undefined : type);
    return state;
  }
}
