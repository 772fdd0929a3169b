// The routes, and the checks before them.
import { Hono, type MiddlewareHandler } from 'hono';
import { cors } from 'hono/cors';
import type { Engine } from '../models';
import { expect, readOptions, type Json } from '../models/checks';
import { refusePages, requireKey } from './access';
import { readBody } from './body';
import { chatJob } from './chat';
import { completionJob } from './completions';
import { embed } from './embeddings';
import { ApiError, apiErrorOf } from './errors';
import { respond } from './generation';
import { ENGINE, HANDLER_OPTIONS, type HandlerOptions } from './options';
import { Service } from './service';

// So that the declarations stand in a project that has neither Node's types nor the DOM's.
declare global {
  interface Request {
    readonly url: string;
  }
  interface Response {
    readonly status: number;
  }
}

/** The status that nginx logs for a client that left before its answer. */
const CLIENT_LEFT = 499;

/** @internal `guards` see each request first. */
export function createApp(
  engine: Engine,
  options: HandlerOptions,
  guards: readonly MiddlewareHandler[] = [],
): Hono {
  const { apiKey, allowedOrigins = [], maxBodyBytes = 4 * 2 ** 20 } = options;
  const service = new Service(engine, options);
  const { registry, requests } = service.metrics;
  const card = {
    id: service.name,
    object: 'model',
    created: Math.floor(Date.now() / 1000),
    owned_by: 'flashtrace',
    max_model_len: engine.maxLength,
  };

  const app = new Hono();
  app.use(async (context, next) => {
    await next();
    // Each label is kept for good, so a client must not be able to make up new ones.
    const path = app.routes.find(({ path }) => path === context.req.path)?.path ?? 'other';
    requests.inc({ path, status: context.res.status });
  });
  app.use(...guards, refusePages(allowedOrigins));
  if (allowedOrigins.length > 0) app.use(cors({ origin: [...allowedOrigins] }));
  app.get('/health', () => Response.json({ status: 'ok' }));
  if (apiKey !== undefined) app.use(requireKey(apiKey));

  app.get('/metrics', async () => {
    const headers = { 'Content-Type': registry.contentType };
    return new Response(await registry.metrics(), { headers });
  });
  app.get('/v1/models', () => Response.json({ object: 'list', data: [card] }));
  app.get('/v1/models/:name{.+}', ({ req }) => {
    service.expectModel(req.param('name'));
    return Response.json(card);
  });
  const post = (
    path: string,
    answer: (body: Json, signal: AbortSignal) => Promise<Response>,
  ): void =>
    void app.post(path, async ({ req: { raw } }) => {
      try {
        return await answer(await readBody(raw, maxBodyBytes), raw.signal);
      } catch (error) {
        if (raw.signal.aborted) return new Response(null, { status: CLIENT_LEFT });
        throw error;
      }
    });
  post('/v1/chat/completions', (body, signal) => respond(service, chatJob(service, body), signal));
  post('/v1/completions', (body, signal) => respond(service, completionJob(service, body), signal));
  post('/v1/embeddings', (body, signal) => embed(service, body, signal));

  app.notFound(
    ({ req }) =>
      new ApiError(404, 'unknown_url', `There is no ${req.method} ${req.path} here.`).response,
  );
  app.onError((error) => apiErrorOf(error).response);
  return app;
}

/**
 * Gives a function that answers OpenAI's protocol with an engine, to mount in an app of your own.
 * It expects paths that start with `/v1`, and `/health` and `/metrics`. A request ends when its
 * `signal` aborts or its response's body is cancelled. Which hosts may reach it is the app's to check.
 */
export function createHandler(
  engine: Engine,
  options?: HandlerOptions,
): (request: Request) => Promise<Response> {
  const app = createApp(
    expect('createHandler', 'engine', engine, ENGINE),
    readOptions('createHandler', options, HANDLER_OPTIONS),
  );
  return async (request) => app.fetch(request);
}
