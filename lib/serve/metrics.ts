import { Counter, exponentialBuckets, Gauge, Histogram, Registry } from 'prom-client';
import type { Engine } from '../models';

export type Metrics = ReturnType<typeof createMetrics>;

/** Each handler has its own registry, so that a process can have several. */
export function createMetrics(engine: Engine) {
  const registry = new Registry();
  const about = (name: string, help: string) => ({
    name: `flashtrace_${name}`,
    help,
    registers: [registry],
  });
  const gauge = (name: string, help: string, read: () => number): Gauge =>
    new Gauge({
      ...about(name, help),
      collect() {
        this.set(read());
      },
    });
  const seconds = (name: string, help: string): Histogram =>
    new Histogram({ ...about(`${name}_seconds`, help), buckets: exponentialBuckets(0.005, 2, 16) });

  gauge('open_answers', 'Answers that are running or waiting.', () => engine.stats.open);
  gauge('cache_held_tokens', 'Tokens of the cache that they hold.', () => engine.stats.heldTokens);
  return {
    registry,
    requests: new Counter({
      ...about('requests_total', 'HTTP requests.'),
      labelNames: ['path', 'status'],
    }),
    promptTokens: new Counter(about('prompt_tokens_total', 'Tokens in prompts.')),
    cachedTokens: new Counter(
      about('cached_tokens_total', 'Tokens of prompts found in the cache.'),
    ),
    generatedTokens: new Counter(about('generated_tokens_total', 'Tokens in answers.')),
    firstToken: seconds('time_to_first_token', "From a request's admission to its first token."),
    duration: seconds('request_duration', "From a request's admission to its end."),
  };
}
