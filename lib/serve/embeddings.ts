// POST /v1/embeddings
import { setImmediate as nextTurn } from 'node:timers/promises';
import { KINDS, oneOf, type Json } from '../models/checks';
import { ApiError, checking } from './errors';
import { field, IGNORED, readFields, unsupported } from './fields';
import type { Service } from './service';

const FIELDS = {
  model: KINDS.string,
  encoding_format: oneOf('float', 'base64'),
  dimensions: KINDS.count,
  user: IGNORED,
};

const base64Of = (vector: number[]): string =>
  Buffer.from(Float32Array.from(vector).buffer).toString('base64');

/** A text that is too long is refused, since its client could not tell that it had been cut. */
export async function embed(service: Service, body: Json, signal: AbortSignal): Promise<Response> {
  const { input, ...others } = body;
  const { model, encoding_format: format, dimensions } = readFields(others, FIELDS);
  service.expectModel(model);
  const embedder = await checking('model', () => service.engine.embedder('embeddings'));
  if (dimensions) field('dimensions', dimensions, unsupported(embedder.width));
  const texts = service.readTexts('input', input);
  const leave = service.admit('input', 1);
  try {
    const rows: (readonly number[])[] = [];
    for (const text of texts) {
      await nextTurn();
      signal.throwIfAborted();
      const ids =
        typeof text === 'string' ? await checking('input', () => embedder.encode(text)) : text;
      if (ids.length > embedder.maxLength) {
        const message = `input[${rows.length}] has ${ids.length} tokens, but the model takes ${embedder.maxLength}.`;
        throw new ApiError(400, 'context_length_exceeded', message, 'input');
      }
      rows.push(ids);
    }
    const tokens = rows.reduce((sum, { length }) => sum + length, 0);
    service.metrics.promptTokens.inc(tokens);
    const data = (await embedder.embed(rows, signal)).map((vector, index) => ({
      object: 'embedding',
      index,
      embedding: format === 'base64' ? base64Of(vector) : vector,
    }));
    const usage = { prompt_tokens: tokens, total_tokens: tokens };
    return Response.json({ object: 'list', data, model: service.name, usage });
  } finally {
    leave();
  }
}
