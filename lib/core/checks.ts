// What an argument may be. Op schemas and option objects are both written in these kinds.
import { isDevice, type Device } from '../backend/device';
import { badArgument, describe, formatShape } from '../backend/errors';
import { DTYPES, MAX_RANK, type DType, type Shape } from '../backend/view';
import { isFloating } from './dtype';
import { refuseFloat8 } from './float8';
import { countOf, sameShape } from './shape';
import { Tensor } from './tensor';

export interface Check<T> {
  readonly expected: string;
  test(value: unknown): value is T;
}

export function check<T>(expected: string, test: (value: unknown) => boolean): Check<T> {
  return { expected, test: test as Check<T>['test'] };
}

export function oneOf<const T extends readonly unknown[]>(...values: T): Check<T[number]> {
  const names = values.filter((value) => value !== undefined).map(describe);
  return check(`${names.slice(0, -1).join(', ')} or ${names.at(-1)}`, (value) =>
    values.includes(value),
  );
}

export function numberThat(expected: string, test: (value: number) => boolean): Check<number> {
  return check(expected, (value) => typeof value === 'number' && test(value));
}

const isTensor = (value: unknown): boolean => value instanceof Tensor;
const isSize = (value: unknown): boolean => Number.isSafeInteger(value) && (value as number) >= 0;

// `findIndex` visits the holes of a sparse array, which `every` skips.
const listOf =
  (test: (item: unknown) => boolean) =>
  (value: unknown): boolean =>
    Array.isArray(value) && value.findIndex((item) => !test(item)) < 0;

export const KINDS = {
  tensor: check<Tensor>('a tensor', isTensor),
  tensors: check<readonly Tensor[]>('an array of tensors', listOf(isTensor)),
  operand: check<Tensor | number>(
    'a tensor or a number',
    (value) => isTensor(value) || typeof value === 'number',
  ),
  number: numberThat('a number', () => true),
  finite: numberThat('a finite number', (value) => Number.isFinite(Math.fround(value))),
  nonNegative: numberThat(
    'a finite number, 0 or more',
    (value) => value >= 0 && Number.isFinite(Math.fround(value)),
  ),
  probability: numberThat(
    'a number from 0 up to, but not including, 1',
    (value) => value >= 0 && value < 1,
  ),
  int: check<number>('a whole number', Number.isSafeInteger),
  size: check<number>('a whole number, 0 or more', isSize),
  count: check<number>('a whole number, 1 or more', (value) => isSize(value) && value !== 0),
  ints: check<readonly number[]>('an array of whole numbers', listOf(Number.isSafeInteger)),
  shape: check<Shape>(
    `an array of at most ${MAX_RANK} whole numbers, 0 or more`,
    (value) => listOf(isSize)(value) && (value as Shape).length <= MAX_RANK,
  ),
  boolean: check<boolean>('a boolean', (value) => typeof value === 'boolean'),
  string: check<string>('a string', (value) => typeof value === 'string'),
  dtype: oneOf(...DTYPES),
  device: check<Device>("'cpu', 'cuda', 'cuda:N', 'hip', 'hip:N' or 'meta'", isDevice),
};

export function expect<T>(where: string, name: string, value: unknown, kind: Check<T>): T {
  if (!kind.test(value)) throw badArgument(where, name, kind.expected, value);
  if (value instanceof Tensor) value.expectUsable(where, name);
  return value;
}

export function expectTensor(where: string, name: string, value: unknown): Tensor {
  return expect(where, name, value, KINDS.tensor);
}

export function expectFloating(where: string, name: string, tensor: Tensor): void {
  refuseFloat8(where, name, tensor);
  if (!isFloating(tensor.dtype))
    throw badArgument(where, name, "floating (use to('float32'))", tensor, 'DTYPE_MISMATCH');
}

export function expectDtype(
  where: string,
  name: string,
  tensor: Tensor,
  dtype: DType,
  like?: string,
): void {
  if (tensor.dtype !== dtype) {
    throw badArgument(
      where,
      name,
      `${dtype}${like ? `, like ${like}` : ''} (use to('${dtype}'))`,
      tensor,
      'DTYPE_MISMATCH',
    );
  }
}

export function expectShape(
  where: string,
  name: string,
  tensor: Tensor,
  shape: Shape,
  why = '',
): void {
  if (!sameShape(tensor.shape, shape)) {
    throw badArgument(
      where,
      name,
      `of shape ${formatShape(shape)}${why && `, ${why}`}`,
      tensor,
      'SHAPE_MISMATCH',
    );
  }
}

/** Refuses a result that could not be addressed. */
export function expectRepresentable(where: string, shape: Shape): void {
  if (shape.length > MAX_RANK || countOf(shape.map((size) => size || 1)) > 2 ** 50) {
    throw badArgument(
      where,
      "the result's shape",
      `at most ${MAX_RANK} dims and 2^50 elements`,
      shape,
      'SHAPE_MISMATCH',
    );
  }
}

export function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (typeof value !== 'object' || value === null) return false;
  const prototype: unknown = Object.getPrototypeOf(value);
  return prototype === null || prototype === Object.prototype;
}

export type Checked<Spec> = {
  [Name in keyof Spec]?: Spec[Name] extends Check<infer T> ? T : never;
};

/** Checks a trailing options object. An unknown name is an error. */
export function readOptions<Spec extends Record<string, Check<unknown>>>(
  where: string,
  options: unknown,
  spec: Spec,
): Checked<Spec> {
  if (options === undefined) return {};
  if (!isPlainObject(options)) {
    throw badArgument(
      where,
      'options',
      `an object such as { ${Object.keys(spec).join(', ')} }`,
      options,
    );
  }
  for (const name in options) {
    if (options[name] === undefined) continue;
    if (Object.hasOwn(spec, name)) expect(where, name, options[name], spec[name]);
    else throw badArgument(where, 'each option', `one of ${Object.keys(spec).join(', ')}`, name);
  }
  return options as Checked<Spec>;
}
