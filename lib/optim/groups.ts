import type { Device } from '../backend/device';
import { badArgument } from '../backend/errors';
import { check, expect, expectTensor, isPlainObject, KINDS, readOptions } from '../core/checks';
import { untraced } from '../core/mode';
import { keep } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { full } from '../ops/creation';

/** Parameters with settings of their own. What is left out is the optimizer's. */
export interface ParamGroupOptions {
  params: Iterable<Tensor>;
  lr?: number;
  weightDecay?: number;
}

export type ParametersOrGroups = Iterable<Tensor> | Iterable<ParamGroupOptions>;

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

/** Its learning rate lives in device memory, so a compiled step reads it as it runs. */
export class ParamGroup {
  #lr: number;
  readonly #rates = new Map<Device, Tensor>();

  /** @internal */
  constructor(
    private readonly where: string,
    readonly params: readonly Tensor[],
    lr: number,
    /** Whether it was made with a rate, which the optimizer's `lr` then leaves alone. */
    readonly hasOwnLr: boolean,
    /** Undefined where it is the optimizer's. */
    readonly weightDecay: number | undefined,
  ) {
    this.#lr = lr;
    Object.freeze(params);
    Object.freeze(this);
  }

  get lr(): number {
    return this.#lr;
  }

  /** Takes effect at the next step, compiled or not. */
  set lr(lr: number) {
    this.#lr = expect(this.where, 'lr', lr, KINDS.nonNegative);
    for (const rate of this.#rates.values()) rate.fill_(lr);
  }

  /** @internal */
  rateOn(device: Device): Tensor {
    const rate = this.#rates.get(device) ?? untraced(() => keep(full([], this.#lr, { device })));
    this.#rates.set(device, rate);
    return rate;
  }
}

const GROUP_OPTIONS = { params: PARAMETERS, lr: KINDS.nonNegative, weightDecay: KINDS.nonNegative };

/** A plain list of parameters is one group. */
export function readGroups(
  where: string,
  given: ParametersOrGroups,
  defaultLr: number,
): ParamGroup[] {
  const items = [...expect(where, 'parameters', given, PARAMETERS)];
  if (!isPlainObject(items[0]))
    return [new ParamGroup(where, readParameters(where, items), defaultLr, false, undefined)];
  const taken = new Set<Tensor>();
  return items.map((item, i) => {
    const { params, lr, weightDecay } = readOptions(`${where}: group ${i}`, item, GROUP_OPTIONS);
    const members = readParameters(where, params, `parameters[${i}].params`);
    for (const member of members) {
      if (taken.has(member))
        throw badArgument(where, `each of parameters[${i}].params`, 'in no earlier group', member);
      taken.add(member);
    }
    return new ParamGroup(where, members, lr ?? defaultLr, lr !== undefined, weightDecay);
  });
}
