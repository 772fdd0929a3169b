import type { Device } from '../backend/device';
import { badArgument } from '../backend/errors';
import { check, expect, expectTensor, isPlainObject, KINDS, readOptions } from '../core/checks';
import { untraced } from '../core/mode';
import { keep } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { full } from '../ops/creation';
import {
  settled,
  type Kinds,
  type OptimizerOptions,
  type StepSettings,
  type Values,
} from './settings';

/** Parameters with settings of their own. What is left out is the optimizer's. */
export interface ParamGroupOptions extends OptimizerOptions {
  params: Iterable<Tensor>;
}

/** A group may have any of an optimizer's `Settings`. */
export type ParametersOrGroups<Settings = OptimizerOptions> =
  Iterable<Tensor> | Iterable<Partial<Settings> & Pick<ParamGroupOptions, 'params'>>;

const PARAMETERS = check<Iterable<unknown>>(
  'an array of tensors, such as model.parameters()',
  (value) =>
    typeof (value as Partial<Iterable<unknown>> | undefined)?.[Symbol.iterator] === 'function',
);

export function readParameters(where: string, parameters: unknown, name = 'parameters'): Tensor[] {
  return [...new Set(expect(where, name, parameters, PARAMETERS))].map((parameter, i) =>
    expectTensor(where, `${name}[${i}]`, parameter),
  );
}

/**
 * Parameters that share settings. Each setting is a property, and a change takes effect at the next
 * step. A compiled step reads `lr` as it runs, but changing another setting of `Adam` or `AdamW`
 * needs a new trace. A state dict holds only the learning rates.
 */
export class ParamGroup {
  /** Undefined for an optimizer that has no such setting. */
  declare weightDecay: number | undefined;
  #lr: number;
  #values: Values;
  #revision = 0;
  readonly #rates = new Map<Device, Tensor>();
  readonly #steps = new Map<Device, StepSettings<object>>();

  /** @internal */
  constructor(
    private readonly where: string,
    readonly params: readonly Tensor[],
    /** Whether it was made with a rate, which the optimizer's `lr` then leaves alone. */
    readonly hasOwnLr: boolean,
    { lr, ...values }: Values,
    kinds: Kinds,
  ) {
    this.#lr = lr as number;
    this.#values = values;
    for (const name of Object.keys(values)) {
      if (name in this)
        throw badArgument(where, "each setting's name", "other than a group's own", name);
      Object.defineProperty(this, name, {
        enumerable: true,
        get: () => this.#values[name],
        set: (value) => this.#set(name, settled(expect(where, name, value, kinds[name]))),
      });
    }
    Object.freeze(params);
    Object.freeze(this);
  }

  get lr(): number {
    return this.#lr;
  }

  set lr(lr: number) {
    this.#lr = expect(this.where, 'lr', lr, KINDS.nonNegative);
    for (const rate of this.#rates.values()) rate.fill_(lr);
  }

  /** @internal Raised when a setting is turned on or off, which may call for other state. */
  get stateRevision(): number {
    return this.#revision;
  }

  /** @internal */
  currentSettings(): Values {
    return { ...this.#values, lr: this.#lr };
  }

  /** @internal */
  settingsOn(device: Device): StepSettings<object> {
    const known = this.#steps.get(device);
    if (known) return known;
    const lr = this.#rates.get(device) ?? untraced(() => keep(full([], this.#lr, { device })));
    this.#rates.set(device, lr);
    const settings = Object.freeze({ ...this.#values, lr });
    this.#steps.set(device, settings);
    return settings;
  }

  #set(name: string, value: unknown): void {
    if (!value !== !this.#values[name]) this.#revision += 1;
    this.#values = { ...this.#values, [name]: value };
    this.#steps.clear();
  }
}

/** A plain list of parameters is one group. */
export function readGroups(
  where: string,
  given: unknown,
  defaults: Values,
  kinds: Kinds,
): ParamGroup[] {
  const items = [...expect(where, 'parameters', given, PARAMETERS)];
  if (!isPlainObject(items[0]))
    return [new ParamGroup(where, readParameters(where, items), false, defaults, kinds)];
  const taken = new Set<Tensor>();
  return items.map((item, i) => {
    const own: Values = readOptions(`${where}: group ${i}`, item, { params: PARAMETERS, ...kinds });
    const members = readParameters(where, own.params, `parameters[${i}].params`);
    for (const member of members) {
      if (taken.has(member))
        throw badArgument(where, `each of parameters[${i}].params`, 'in no earlier group', member);
      taken.add(member);
    }
    const values = Object.keys(defaults).map(
      (name) => [name, own[name] === undefined ? defaults[name] : settled(own[name])] as const,
    );
    return new ParamGroup(where, members, own.lr !== undefined, Object.fromEntries(values), kinds);
  });
}
