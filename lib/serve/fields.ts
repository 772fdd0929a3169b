// Checking a request's fields against a table of them.
import { isDeepStrictEqual } from 'node:util';
import { kind, show, type Checked, type Json, type Kind } from '../models/checks';
import { ApiError } from './errors';

/** A field that cannot change the answer. */
export const IGNORED = kind<unknown>('anything', () => true);

/** A field that would change the answer, and is taken only with a value that does not. */
export const unsupported = (...neutral: unknown[]): Kind<unknown> & { isUnsupported: true } => ({
  ...kind<unknown>(
    ['left out', ...neutral.map((value) => JSON.stringify(value))].join(' or '),
    (value) => neutral.some((other) => isDeepStrictEqual(value, other)),
  ),
  isUnsupported: true,
});

export const between = (least: number, most: number): Kind<number> =>
  kind(
    `a number from ${least} to ${most}`,
    (value) => typeof value === 'number' && value >= least && value <= most,
  );

export function field<T>(param: string, value: unknown, expected: Kind<T>): T {
  if (expected.test(value)) return value;
  const must = `must be ${expected.expected}`;
  if (value === undefined)
    throw new ApiError(
      400,
      'missing_required_parameter',
      `${param} is missing. It ${must}.`,
      param,
    );
  if ('isUnsupported' in expected)
    throw new ApiError(
      400,
      'unsupported_parameter',
      `${param} is not supported. It ${must}.`,
      param,
    );
  throw new ApiError(400, 'invalid_value', `${param} ${must}, but got ${show(value)}.`, param);
}

/** Null counts as left out. A field that is not in the table might change the answer, and is refused. */
export function readFields<K extends Record<string, Kind<unknown>>>(
  object: Json,
  kinds: K,
  path = '',
): Checked<K> {
  const given = Object.entries(object).filter(([, value]) => value !== null);
  for (const [name, value] of given)
    field(
      path + name.slice(0, 100),
      value,
      Object.hasOwn(kinds, name) ? kinds[name] : unsupported(),
    );
  return Object.fromEntries(given) as Checked<K>;
}
