// POST /v1/completions
import type { Piece } from '../models';
import type { Json } from '../models/checks';
import { GENERATE_OPTIONS } from '../models/engine/request';
import { readFields, unsupported } from './fields';
import { GENERATION_FIELDS, type Job } from './job';
import type { Service } from './service';

const FIELDS = {
  ...GENERATION_FIELDS,
  logprobs: GENERATE_OPTIONS.topLogprobs,
  best_of: unsupported(1),
  echo: unsupported(false),
  suffix: unsupported(''),
};

export function completionJob(service: Service, { prompt, ...body }: Json): Job {
  const fields = readFields(body, FIELDS);
  const textOf = (token: number): string =>
    Buffer.from(service.tokenizer.bytesOf(token)).toString();
  /** For each answer, the length of its tokens' text so far. */
  const lengths: number[] = [];

  const choiceOf = (part: Omit<Piece, 'index'>, index: number): object => {
    if (fields.logprobs === undefined) return { text: part.text, logprobs: null };
    const tokens = part.tokens.map(textOf);
    // Tokens that are parts of characters read alike, and the likeliest of those is written last.
    const likeliest = part.topLogprobs?.map((candidates) =>
      Object.fromEntries(
        [...candidates, ...candidates.toReversed()].map(({ token, logprob }) => [
          textOf(token),
          logprob,
        ]),
      ),
    );
    const offsets = tokens.map(
      ({ length }) => (lengths[index] = (lengths[index] ?? 0) + length) - length,
    );
    return {
      text: part.text,
      logprobs: {
        tokens,
        token_logprobs: part.logprobs,
        top_logprobs: likeliest ?? tokens.map(() => ({})),
        text_offset: offsets,
      },
    };
  };
  return {
    fields,
    param: 'prompt',
    prompts: service.readTexts('prompt', prompt),
    options: { maxNewTokens: fields.max_tokens ?? 16, topLogprobs: fields.logprobs },
    idPrefix: 'cmpl',
    objects: { whole: 'text_completion', chunk: 'text_completion' },
    whole: choiceOf,
    chunk: (piece) => choiceOf(piece, piece.index),
  };
}
