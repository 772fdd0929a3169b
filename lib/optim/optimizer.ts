import type { Device } from '../backend/device';
import { badArgument } from '../backend/errors';
import type { DType, Shape } from '../backend/view';
import { expect, expectFloating, expectTensor, KINDS } from '../core/checks';
import { mode, refuseInTrace, untraced, withMode } from '../core/mode';
import { keep, temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { compareState, type StateDict } from '../nn/state';
import { full, zeros } from '../ops/creation';
import { tensor } from '../ops/host';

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

export function readParameters(where: string, parameters: Iterable<Tensor>): Tensor[] {
  if (
    typeof (parameters as Partial<Iterable<Tensor>> | undefined)?.[Symbol.iterator] !== 'function'
  ) {
    throw badArgument(
      where,
      'parameters',
      'an array of tensors, such as model.parameters()',
      parameters,
    );
  }
  return [...new Set(parameters)].map((parameter, i) =>
    expectTensor(where, `parameters[${i}]`, parameter),
  );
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
  #lr: number;
  readonly #masterWeights: boolean;
  readonly #rates = new Map<Device, Tensor>();
  readonly #states = new Map<Tensor, Record<string, Tensor>>();
  #skip: Tensor | undefined;

  /** @internal */
  protected constructor(
    parameters: Iterable<Tensor>,
    { lr = 1e-3, masterWeights = true }: OptimizerOptions,
  ) {
    const where = new.target.name;
    refuseInTrace('Making an optimizer', 'Make it outside');
    this.parameters = Object.freeze(readParameters(where, parameters));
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
    this.#lr = lr;
    this.#masterWeights = masterWeights;
  }

  get lr(): number {
    mode.tracer?.guard(() => this.#lr, "an optimizer's lr");
    return this.#lr;
  }

  /** Takes effect at the next step, compiled or not. */
  set lr(lr: number) {
    refuseInTrace('Setting lr', 'Set it between calls, which needs no new trace');
    this.#lr = expect(this.constructor.name, 'lr', lr, KINDS.nonNegative);
    for (const rate of this.#rates.values()) rate.fill_(lr);
  }

  zeroGrad(): void {
    for (const parameter of this.parameters) parameter.grad = null;
  }

  /** Updates each parameter that has a gradient. */
  step(): void {
    withMode({ grad: false, autocast: undefined }, () => {
      const updates = this.parameters.flatMap((weight, i): Update[] => {
        weight.expectUsable('step', `parameters[${i}]`);
        const grad = weight.peekGrad();
        return grad ? [{ weight, grad, state: this.#stateOf(weight) }] : [];
      });
      for (const [device, group] of byDevice(updates, ({ weight }) => weight))
        temporaries(() => this.update(group, this.#rateOn(device), this.#skip?.to(device)));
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

  /** `lr`, and each parameter's state under its index, as `0.step`. It shares the optimizer's memory. */
  stateDict(): StateDict {
    const state: StateDict = { lr: tensor(this.lr) };
    for (const [name, value] of this.#flatState()) state[name] = value.detach();
    return state;
  }

  /** Copies in place, so that compiled steps go on as they are. */
  loadStateDict(state: StateDict): void {
    refuseInTrace('loadStateDict');
    const targets = this.#flatState();
    compareState(
      state,
      new Map<string, Pick<Tensor, 'shape' | 'device'>>([
        ['lr', { shape: [], device: 'cpu' }],
        ...targets,
      ]),
      true,
    );
    this.lr = state.lr.item();
    untraced(() => targets.forEach((target, name) => target.copy_(state[name])));
  }

  /** @internal The state that a parameter needs, beside any master weights. It starts as zeros. */
  protected abstract describeState(weight: Tensor): Record<string, { shape: Shape; dtype: DType }>;

  /** @internal Updates parameters that are on one device, unless `skip` is true. */
  protected abstract update(updates: readonly Update[], lr: Tensor, skip?: Tensor): void;

  #flatState(): Map<string, Tensor> {
    return new Map(
      this.parameters.flatMap((weight, i) => {
        const state = weight.requiresGrad || this.#states.has(weight) ? this.#stateOf(weight) : {};
        return Object.entries(state).map(([name, value]) => [`${i}.${name}`, value] as const);
      }),
    );
  }

  #rateOn(device: Device): Tensor {
    const rate = this.#rates.get(device) ?? untraced(() => keep(full([], this.#lr, { device })));
    this.#rates.set(device, rate);
    return rate;
  }

  /** Made at first use and outside any graph, and moved when its parameter has been. */
  #stateOf(weight: Tensor): Record<string, Tensor> {
    const state = this.#states.get(weight) ?? {};
    this.#states.set(weight, state);
    const { device } = weight;
    const wanted = this.describeState(weight);
    // Zeros will do: a master weight that does not round to its parameter is taken from it again.
    if (this.#masterWeights && weight.dtype !== 'float32')
      wanted.masterWeight = { shape: weight.shape, dtype: 'float32' };
    for (const name of new Set([...Object.keys(state), ...Object.keys(wanted)])) {
      const old = state[name] as Tensor | undefined;
      if (old?.device === device && name in wanted) continue;
      untraced(() => {
        if (!(name in wanted)) delete state[name];
        else
          state[name] = keep(
            old && old.device !== 'meta'
              ? old.to(device)
              : zeros(wanted[name].shape, { dtype: wanted[name].dtype, device }),
          );
        old?.dispose();
      });
    }
    return state;
  }
}
