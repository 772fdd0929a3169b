import { Engine } from '../models';
import { kind, KINDS, listOf, wholeNumber } from '../models/checks';

export interface HandlerOptions {
  /** Every request but `/health` must then have `Authorization: Bearer KEY`. */
  apiKey?: string;
  /** The one `model` that requests may name. Without it they may name any, and get this engine's. */
  modelName?: string;
  /** The web pages that may call it, such as `'https://example.com'`. By default none may. */
  allowedOrigins?: readonly string[];
  /** A larger body gets 413. 4 MiB by default. */
  maxBodyBytes?: number;
  /** The most answers that run or wait, each of `n` counted. More get 429. 1,024 by default. */
  maxQueue?: number;
}

export interface ServeOptions extends HandlerOptions {
  /** `'127.0.0.1'` by default. Any but a loopback address needs `apiKey`. */
  host?: string;
  /** 8000 by default, and 0 for any that is free. */
  port?: number;
}

export const ENGINE = kind<Engine>(
  'an Engine that has a tokenizer',
  (value) => value instanceof Engine && value.tokenizer !== undefined,
);

const ORIGIN = kind<string>(
  "an origin such as 'https://example.com', with no path",
  (value) => typeof value === 'string' && /^[a-z][a-z\d+.-]*:\/\/[^/\s*]+$/.test(value),
);

export const HANDLER_OPTIONS = {
  apiKey: KINDS.name,
  modelName: KINDS.name,
  allowedOrigins: listOf(ORIGIN),
  maxBodyBytes: KINDS.count,
  maxQueue: KINDS.count,
};

export const SERVE_OPTIONS = { host: KINDS.name, port: wholeNumber(0, 65535), ...HANDLER_OPTIONS };
