// Failures, in OpenAI's shape.
import * as ft from '..';
import { TooLong } from '../models/engine/engine';

const TYPES: Partial<Record<number, string>> = {
  401: 'authentication_error',
  403: 'permission_error',
  429: 'rate_limit_error',
  500: 'server_error',
  503: 'server_error',
};

const HEADERS: Partial<Record<number, Record<string, string>>> = {
  401: { 'WWW-Authenticate': 'Bearer' },
  429: { 'Retry-After': '1' },
  503: { Connection: 'close' },
};

export class ApiError extends Error {
  constructor(
    readonly status: number,
    readonly code: string,
    message: string,
    /** The request's field that is at fault. */
    readonly param: string | null = null,
  ) {
    super(message);
  }

  get body(): object {
    const { message, status, param, code } = this;
    return { error: { message, type: TYPES[status] ?? 'invalid_request_error', param, code } };
  }

  get response(): Response {
    return Response.json(this.body, { status: this.status, headers: HEADERS[this.status] });
  }
}

/** What a client is told of any failure. The details of the server's own go to its log alone. */
export function apiErrorOf(error: unknown): ApiError {
  if (error instanceof ApiError) return error;
  console.error(error);
  return new ApiError(500, 'internal_error', 'The server failed. Its log says why.');
}

/** Runs the engine's checks of a request, whose failures are the client's. */
export async function checking<T>(param: string, check: () => T | Promise<T>): Promise<T> {
  try {
    return await check();
  } catch (error) {
    if (!(error instanceof ft.FlashtraceError)) throw error;
    if (error.code === 'NOT_SUPPORTED')
      throw new ApiError(400, 'unsupported_value', error.message, param);
    if (error.code !== 'INVALID_ARGUMENT') throw error;
    const code = error instanceof TooLong ? 'context_length_exceeded' : 'invalid_value';
    throw new ApiError(400, code, error.message, param);
  }
}
