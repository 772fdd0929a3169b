// Reading a request's body as JSON, within limits on its size and depth.
import { KINDS, messageOf, show, type Json } from '../models/checks';
import { ApiError } from './errors';

const MAX_DEPTH = 64;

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
