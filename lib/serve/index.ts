// `flashtrace/serve`: an engine behind OpenAI's HTTP protocol.
export { createHandler } from './handler';
export type { HandlerOptions, ServeOptions } from './options';
export { serve, type Server } from './server';
