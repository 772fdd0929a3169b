// An optimizer's settings: their defaults, and what each may be.
import { badArgument } from '../backend/errors';
import { check, expect, isPlainObject, KINDS, readOptions, type Check } from '../core/checks';
import type { Tensor } from '../core/tensor';

export interface OptimizerOptions {
  lr?: number;
  weightDecay?: number;
  /**
   * Whether to update a float32 copy of each 16-bit parameter, so that small updates are not
   * rounded away. True by default. It is safe to load or edit weights between steps: where a
   * parameter no longer matches its copy, the copy is reset from the parameter.
   */
  masterWeights?: boolean;
}

/** The settings that every optimizer has. */
export type CommonSettings = Required<Omit<OptimizerOptions, 'weightDecay'>>;

/** A group's settings in a step. `lr` is a scalar on the parameter's device. */
export type StepSettings<Settings> = Readonly<Omit<Settings, 'lr'>> & { readonly lr: Tensor };

export type Values = Readonly<Record<string, unknown>>;
export type Kinds = Readonly<Record<string, Check<unknown>>>;

const COMMON = { lr: KINDS.nonNegative, masterWeights: KINDS.boolean };

export const OPTIMIZER_OPTIONS = { ...COMMON, weightDecay: KINDS.nonNegative };

export function tupleOf<T>(length: number, item: Check<unknown>, expected: string): Check<T> {
  return check(
    expected,
    (value) =>
      Array.isArray(value) &&
      value.length === length &&
      Array.from(value).every((each) => item.test(each)),
  );
}

/** So that a later change to the caller's array changes nothing. */
export function settled(value: unknown): unknown {
  return Array.isArray(value) ? Object.freeze(Array.from(value)) : value;
}

/** `defaults`, with the caller's `options` over them. */
export function withOptions<Settings extends object>(
  where: string,
  defaults: Settings,
  options: unknown,
  kinds: Kinds,
): Settings {
  const given = Object.entries(readOptions(where, options, kinds));
  return { ...defaults, ...Object.fromEntries(given.filter(([, value]) => value !== undefined)) };
}

/** Makes these defaults properties of the optimizer. A step reads only its groups' values, so they cannot be set. */
export function showDefaults(optimizer: { defaults: Values }, names: readonly string[]): void {
  for (const name of names) {
    Object.defineProperty(optimizer, name, {
      enumerable: true,
      configurable: true,
      get: () => optimizer.defaults[name],
      set(value) {
        throw badArgument(optimizer.constructor.name, name, 'set on each of paramGroups', value);
      },
    });
  }
}

function kindLike(value: unknown): Check<unknown> {
  if (typeof value === 'number') return KINDS.finite;
  return typeof value === 'boolean' ? KINDS.boolean : check('anything', () => true);
}

/** A setting that is not among the `declared` kinds is to stay a number or a boolean, if its default is one. */
export function readDefaults(
  where: string,
  given: unknown,
  declared: Kinds,
  options: unknown,
): { defaults: Values; kinds: Kinds } {
  if (!isPlainObject(given))
    throw badArgument(where, 'defaults', 'an object of settings, such as { lr }', given);
  const { lr = 1e-3, masterWeights = true } = given;
  const known: Partial<Kinds> = { ...declared, ...COMMON };
  const [defaults, kinds]: [Record<string, unknown>, Record<string, Check<unknown>>] = [{}, {}];
  for (const [name, value] of Object.entries({ ...given, lr, masterWeights })) {
    kinds[name] = known[name] ?? kindLike(value);
    defaults[name] = expect(where, name, value, kinds[name]);
  }
  for (const [name, value] of Object.entries(withOptions(where, defaults, options, kinds)))
    defaults[name] = settled(value);
  return { defaults: Object.freeze(defaults), kinds };
}
