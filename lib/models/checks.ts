// Checks of arguments, in the form of the core's errors.
import { inspect } from 'node:util';
import * as ft from '..';

// So that the declarations stand in a project that has neither Node's types nor the DOM's.
declare global {
  interface AbortSignal {
    readonly aborted: boolean;
  }
}

export interface Kind<T> {
  readonly expected: string;
  readonly test: (value: unknown) => value is T;
}

export const kind = <T>(expected: string, test: (value: unknown) => boolean): Kind<T> => ({
  expected,
  test: test as Kind<T>['test'],
});

export const oneOf = <const T>(...values: readonly T[]): Kind<T> =>
  kind(
    values
      .map((value) => show(value))
      .join(', ')
      .replace(/, ([^,]*)$/, ' or $1'),
    (value) => values.includes(value as T),
  );

export const listOf = <T>(element: Kind<T>): Kind<readonly T[]> =>
  kind(
    `an array, each element ${element.expected}`,
    (value) => Array.isArray(value) && Array.from(value).every(element.test),
  );

export const either = <A, B>(a: Kind<A>, b: Kind<B>): Kind<A | B> =>
  kind(`${a.expected}, or ${b.expected}`, (value) => a.test(value) || b.test(value));

const numberKind = (expected: string, test: (value: number) => boolean): Kind<number> =>
  kind(expected, (value) => Number.isFinite(value) && test(value as number));

export const wholeNumber = (least: number, most: number): Kind<number> =>
  numberKind(
    `a whole number from ${least} to ${most}`,
    (value) => Number.isInteger(value) && value >= least && value <= most,
  );

export type Json = Readonly<Record<string, unknown>>;

export const KINDS = {
  boolean: oneOf(true, false),
  string: kind<string>('a string', (value) => typeof value === 'string'),
  name: kind<string>('a string that is not empty', (value) => typeof value === 'string' && !!value),
  object: kind<Json>(
    'an object',
    (value) => typeof value === 'object' && value !== null && !Array.isArray(value),
  ),
  finite: numberKind('a finite number', () => true),
  positive: numberKind('a number above 0', (value) => value > 0),
  nonNegative: numberKind('a number, 0 or more', (value) => value >= 0),
  share: numberKind('a number from 0 to 1', (value) => value >= 0 && value <= 1),
  rate: numberKind('a number from 0 to below 1', (value) => value >= 0 && value < 1),
  int: numberKind('a whole number', Number.isSafeInteger),
  size: numberKind(
    'a whole number, 0 or more',
    (value) => Number.isSafeInteger(value) && value >= 0,
  ),
  count: numberKind('a whole number above 0', (value) => Number.isSafeInteger(value) && value > 0),
  tensor: kind<ft.Tensor>('a tensor', (value) => value instanceof ft.Tensor),
  device: kind<ft.Device>('a device', (value) => typeof value === 'string'),
  dtype: oneOf('float32', 'bfloat16', 'float16'),
  signal: kind<AbortSignal>('an AbortSignal', (value) => value instanceof AbortSignal),
};

export function show(value: unknown): string {
  const limits = { depth: 1, maxArrayLength: 6, maxStringLength: 80, breakLength: Infinity };
  return inspect(value, limits).replace(/\s+/g, ' ').slice(0, 160);
}

export function expect<T>(
  where: string,
  name: string,
  value: unknown,
  { expected, test }: Kind<T>,
  code: ft.ErrorCode = 'INVALID_ARGUMENT',
): T {
  if (test(value)) return value;
  throw new ft.FlashtraceError(
    code,
    `${where}: ${name} must be ${expected}, but got ${show(value)}`,
  );
}

type Kinds = Record<string, Kind<unknown>>;
export type Checked<K extends Kinds> = { [N in keyof K]?: K[N] extends Kind<infer T> ? T : never };

/** Gives the options that are not `undefined`. An unknown one is an error. */
export function readOptions<K extends Kinds>(
  where: string,
  options: unknown,
  kinds: K,
): Checked<K> {
  if (options === undefined) return {};
  const given = Object.entries(expect(where, 'options', options, KINDS.object)).filter(
    ([, value]) => value !== undefined,
  );
  for (const [name, value] of given) {
    if (!Object.hasOwn(kinds, name)) {
      throw new ft.FlashtraceError(
        'INVALID_ARGUMENT',
        `${where}: ${name} is not an option. The options are ${Object.keys(kinds).join(', ')}`,
      );
    }
    expect(where, name, value, kinds[name]);
  }
  return Object.fromEntries(given) as Checked<K>;
}

export function badFile(message: string, cause?: unknown): ft.FlashtraceError {
  return new ft.FlashtraceError('BAD_FILE', message, cause === undefined ? {} : { cause });
}

export const messageOf = (error: unknown): string =>
  (error instanceof Error ? error.message : String(error)).replace(/\s+/g, ' ');
