// A request's body, read against a table of its fields.
import { isDeepStrictEqual } from 'node:util';
import { kind, KINDS, messageOf, show, type Checked, type Json, type Kind } from '../models/checks';
import { ApiError } from './errors';

const MAX_DEPTH = 64;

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

const isWithin = (depth: number, value: unknown): boolean =>
  typeof value !== 'object' ||
  value === null ||
  (depth > 0 && Object.values(value).every((child) => isWithin(depth - 1, child)));

export function parseJson(text: string, param: string | null = null): unknown {
  const invalid = (fault: string): ApiError =>
    new ApiError(400, 'invalid_json', `${param ?? 'The body'} ${fault}`, param);
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw invalid(`is not JSON: ${messageOf(error)}`);
  }
  if (!isWithin(MAX_DEPTH, value)) throw invalid(`is nested more than ${MAX_DEPTH} deep.`);
  return value;
}

async function readText({ body, headers }: Request, maxBytes: number): Promise<string> {
  const expectWithin = (bytes: number): void => {
    if (bytes > maxBytes)
      throw new ApiError(413, 'body_too_large', `A body may have at most ${maxBytes} bytes.`);
  };
  expectWithin(Number(headers.get('Content-Length')));
  const chunks: Uint8Array[] = [];
  let size = 0;
  // To cancel the body would drop the connection, and the refusal with it.
  for await (const chunk of body?.values({ preventCancel: true }) ?? []) {
    chunks.push(chunk as Uint8Array);
    size += (chunk as Uint8Array).length;
    expectWithin(size);
  }
  return Buffer.concat(chunks).toString();
}

/** A web page can send a form or plain text to any address without asking, but not JSON. */
export async function readBody(request: Request, maxBytes: number): Promise<Json> {
  if (!/^application\/json\s*(;|$)/i.test(request.headers.get('Content-Type') ?? ''))
    throw new ApiError(415, 'unsupported_media_type', 'Content-Type must be application/json.');
  const body = parseJson(await readText(request, maxBytes));
  if (KINDS.object.test(body)) return body;
  throw new ApiError(400, 'invalid_json', `The body must be an object, but got ${show(body)}.`);
}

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
