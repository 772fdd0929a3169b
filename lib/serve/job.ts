// The fields that chat completions and completions share, and the engine's options that they stand for.
import { randomInt } from 'node:crypto';
import type { Choice, GenerateOptions, Piece, Prompt } from '../models';
import {
  either,
  kind,
  KINDS,
  listOf,
  oneOf,
  wholeNumber,
  type Checked,
  type Json,
} from '../models/checks';
import { GENERATE_OPTIONS as ENGINE } from '../models/engine/request';
import { between, field, IGNORED, readFields, unsupported } from './fields';

const STOP = kind<string>(
  'a string of 1 to 1,000 characters',
  (value) => KINDS.name.test(value) && value.length <= 1000,
);

const STOPS = kind<string[]>(
  'up to 16 of them',
  (value) => listOf(STOP).test(value) && value.length <= 16,
);

export const GENERATION_FIELDS = {
  model: KINDS.string,
  max_tokens: KINDS.count,
  temperature: between(0, 2),
  top_p: ENGINE.topP,
  presence_penalty: between(-2, 2),
  frequency_penalty: between(-2, 2),
  seed: ENGINE.seed,
  stop: either(STOP, STOPS),
  n: wholeNumber(1, 128),
  stream: KINDS.boolean,
  stream_options: KINDS.object,
  response_format: KINDS.object,
  logit_bias: unsupported({}),
  user: IGNORED,
  // These are not OpenAI's. They have the names that other open servers give them.
  top_k: wholeNumber(-1, 2 ** 31 - 1),
  min_p: ENGINE.minP,
  repetition_penalty: ENGINE.repetitionPenalty,
  ignore_eos: KINDS.boolean,
};

/** What an endpoint asks of the engine, and how it writes the results. */
export interface Job {
  readonly fields: Checked<typeof GENERATION_FIELDS>;
  /** The field that the prompts came from. */
  readonly param: string;
  readonly prompts: readonly Prompt[];
  readonly options: GenerateOptions;
  readonly idPrefix: string;
  readonly objects: { readonly whole: string; readonly chunk: string };
  /** The endpoint's own fields of a choice. */
  readonly whole: (choice: Choice, index: number) => object;
  readonly chunk: (piece: Piece) => object;
  /** A chunk that each streamed choice starts with. */
  readonly opening?: object;
}

function schemaOf(format: Json = { type: 'text' }): object | undefined {
  const path = 'response_format.';
  const types = oneOf('text', 'json_object', 'json_schema');
  const given = readFields(format, { type: types, json_schema: KINDS.object }, path);
  if (field(`${path}type`, given.type, types) !== 'json_schema')
    return given.type === 'json_object' ? { type: 'object' } : undefined;
  const { schema } = readFields(
    field(`${path}json_schema`, given.json_schema, KINDS.object),
    { schema: KINDS.object, name: IGNORED, description: IGNORED, strict: IGNORED },
    `${path}json_schema.`,
  );
  return field(`${path}json_schema.schema`, schema, KINDS.object);
}

export function optionsOf({ fields, options }: Job, signal: AbortSignal): GenerateOptions {
  return {
    temperature: fields.temperature,
    topP: fields.top_p,
    topK: fields.top_k === -1 ? 0 : fields.top_k,
    minP: fields.min_p,
    presencePenalty: fields.presence_penalty,
    frequencyPenalty: fields.frequency_penalty,
    repetitionPenalty: fields.repetition_penalty,
    // Clients must not move the generator of a program that trains while it serves.
    seed: fields.seed ?? randomInt(2 ** 47),
    stop: fields.stop,
    stopTokens: fields.ignore_eos ? [] : undefined,
    n: fields.n,
    jsonSchema: schemaOf(fields.response_format),
    signal,
    ...options,
  };
}
