// Who may call the server.
import { createHash, timingSafeEqual } from 'node:crypto';
import { BlockList, isIP } from 'node:net';
import type { MiddlewareHandler } from 'hono';
import { ApiError } from './errors';

const LOOPBACK = new BlockList();
LOOPBACK.addSubnet('127.0.0.0', 8);
LOOPBACK.addAddress('::1', 'ipv6');

export function isLoopback(host: string): boolean {
  const address = host.replace(/^\[(.*)\]$/, '$1');
  const family = isIP(address);
  return family ? LOOPBACK.check(address, family === 4 ? 'ipv4' : 'ipv6') : host === 'localhost';
}

/** A page can point its own domain at this machine, and its requests then name that domain. */
export const requireLoopbackHost: MiddlewareHandler = ({ req }, next) => {
  if (isLoopback(new URL(req.url).hostname)) return next();
  throw new ApiError(
    403,
    'host_not_allowed',
    'A server with no API key answers only to localhost and to loopback addresses.',
  );
};

/** Browsers name the page in `Origin`, or where they leave that out, say that it is another site's. */
export const refusePages =
  (allowed: readonly string[]): MiddlewareHandler =>
  ({ req }, next) => {
    const origin = req.header('Origin');
    const isForeign = ['cross-site', 'same-site'].includes(req.header('Sec-Fetch-Site') ?? '');
    if (origin === undefined ? !isForeign : allowed.includes(origin)) return next();
    throw new ApiError(
      403,
      'origin_not_allowed',
      'A web page may call this server only if its origin is among the allowed ones.',
    );
  };

const digest = (text: string): Buffer => createHash('sha256').update(text).digest();

export const requireKey =
  (key: string): MiddlewareHandler =>
  ({ req }, next) => {
    const given = /^Bearer +(.*)$/i.exec(req.header('Authorization') ?? '')?.[1] ?? '';
    if (timingSafeEqual(digest(given), digest(key))) return next();
    throw new ApiError(401, 'invalid_api_key', 'Send the API key as Authorization: Bearer KEY.');
  };
