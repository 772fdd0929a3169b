import { once } from 'node:events';
import { createServer, type ServerResponse } from 'node:http';
import { isIPv6, type AddressInfo } from 'node:net';
import { getRequestListener } from '@hono/node-server';
import type { MiddlewareHandler } from 'hono';
import * as ft from '..';
import type { Engine } from '../models';
import { expect, messageOf, readOptions, show } from '../models/checks';
import { isLoopback, requireLoopbackHost } from './access';
import { ApiError } from './errors';
import { createApp } from './handler';
import { ENGINE, SERVE_OPTIONS, type ServeOptions } from './options';

export interface Server {
  /** Such as `http://127.0.0.1:8000`. A client's base URL is this and `/v1`. */
  readonly url: string;
  /**
   * Takes no more requests, and resolves when the open ones have been answered. A client that then
   * stops sending or reading for 5 s is dropped.
   */
  readonly close: () => Promise<void>;
}

const STALL_MILLISECONDS = 5000;

/** A connection is also silent while its request waits for the engine, and that one is kept. */
function dropIfStalled(response: ServerResponse): void {
  response.setTimeout(STALL_MILLISECONDS, () => {
    if (!response.req.complete || response.writableLength > 0) response.destroy();
  });
}

/** Serves an engine over HTTP, in OpenAI's protocol. It resolves once the server is listening. */
export async function serve(engine: Engine, options?: ServeOptions): Promise<Server> {
  expect('serve', 'engine', engine, ENGINE);
  const { host = '127.0.0.1', port = 8000, ...rest } = readOptions('serve', options, SERVE_OPTIONS);
  const isOpen = rest.apiKey === undefined;
  if (isOpen && !isLoopback(host))
    throw new ft.FlashtraceError(
      'INVALID_ARGUMENT',
      `serve: the host ${show(host)} is not a loopback address, so it needs an apiKey`,
    );

  let closed: Promise<unknown> | undefined;
  const refuseLate: MiddlewareHandler = (_, next) => {
    if (closed) throw new ApiError(503, 'shutting_down', 'The server is shutting down.');
    return next();
  };
  const app = createApp(engine, rest, isOpen ? [refuseLate, requireLoopbackHost] : [refuseLate]);
  const listener = getRequestListener(app.fetch, { overrideGlobalObjects: false });

  const answering = new Set<ServerResponse>();
  const hangUpIfDone = (): void => {
    if (closed && answering.size === 0) server.closeAllConnections();
  };
  const server = createServer((request, response) => {
    answering.add(response);
    response.once('close', () => {
      answering.delete(response);
      hangUpIfDone();
    });
    void listener(request, response);
  });
  try {
    await once(server.listen(port, host), 'listening');
  } catch (cause) {
    throw new ft.FlashtraceError('INVALID_ARGUMENT', `serve: ${messageOf(cause)}`, { cause });
  }
  const bound = server.address() as AddressInfo;
  return {
    url: `http://${isIPv6(host) ? `[${host}]` : host}:${bound.port}`,
    async close() {
      closed ??= new Promise((resolve) => server.close(resolve));
      answering.forEach(dropIfStalled);
      hangUpIfDone();
      await closed;
    },
  };
}
