// `flashtrace/serve`: an engine behind OpenAI's HTTP protocol.
import '..'; // First, so that a bundle gets the core's advice before any other import fails.

export { createHandler } from './handler';
export type { HandlerOptions, ServeOptions } from './options';
export { serve, type Server } from './server';
