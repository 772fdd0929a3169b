// A request's options, over the defaults of the model's generation_config.json.
import * as ft from '../..';
import { either, KINDS, listOf, oneOf, readOptions, wholeNumber, type Json } from '../checks';
import type { PretrainedModel } from '../model';
import { Settings } from '../settings';
import type { ChatOptions, Tokenizer } from '../tokenizer';
import type { Sampling } from './sampling';

export interface GenerateOptions
  extends Partial<Sampling>, Omit<ChatOptions, 'addGenerationPrompt'> {
  /** By default the model's own setting or 256, if there is room. `Infinity` takes all the room. */
  maxNewTokens?: number;
  /** The answer ends before the first of these strings. */
  stop?: string | readonly string[];
  /** In place of the model's end tokens. */
  stopTokens?: readonly number[];
  /** How many answers to give. */
  n?: number;
  /** Also gives this many of the likeliest tokens at each place, up to 20. */
  topLogprobs?: number;
  /**
   * The answer is JSON that is valid under this schema, unless its length or a stop string cuts it
   * short. The model does not see the schema, so describe it in the prompt too.
   *
   * The keywords are `type`, `enum`, `const`, `anyOf` and a local `$ref`; `properties`, `required` and
   * `additionalProperties`; `items`, `prefixItems`, `minItems` and `maxItems`; `minimum`, `maximum` and
   * their exclusive forms; and either `minLength` and `maxLength`, or `pattern` or `format`. Any other
   * that limits a value is refused, as is a schema of more than 65,536 characters or one that takes
   * more than 20 s to compile.
   *
   * An object has its properties in the schema's order, and no others if the schema names any. A number
   * with bounds has up to six decimal places, and a string with a limit above 128 has no escapes.
   */
  jsonSchema?: object;
  signal?: AbortSignal;
}

export const GENERATE_OPTIONS = {
  maxNewTokens: either(KINDS.count, oneOf(Infinity)),
  temperature: KINDS.nonNegative,
  topK: KINDS.size,
  topP: KINDS.share,
  minP: KINDS.share,
  repetitionPenalty: KINDS.positive,
  presencePenalty: KINDS.finite,
  frequencyPenalty: KINDS.finite,
  seed: KINDS.int,
  stop: either(KINDS.name, listOf(KINDS.name)),
  stopTokens: listOf(KINDS.size),
  n: wholeNumber(1, 1024),
  topLogprobs: wholeNumber(0, 20),
  jsonSchema: KINDS.object,
  signal: KINDS.signal,
  tools: listOf(KINDS.object),
  variables: KINDS.object,
};

const UNIMPLEMENTED = {
  num_beams: 1,
  no_repeat_ngram_size: 0,
  encoder_no_repeat_ngram_size: 0,
  encoder_repetition_penalty: 1,
  min_length: 0,
  min_new_tokens: 0,
  typical_p: 1,
  epsilon_cutoff: 0,
  eta_cutoff: 0,
  penalty_alpha: 0,
  guidance_scale: 1,
  bad_words_ids: null,
  suppress_tokens: null,
  begin_suppress_tokens: null,
  sequence_bias: null,
  forced_bos_token_id: null,
  forced_eos_token_id: null,
  exponential_decay_length_penalty: null,
};

const TOKENS = either(KINDS.size, listOf(KINDS.size));

/** Those of `generation_config.json`, or where it names none, of `config.json` or the tokenizer. */
export function endTokensOf(model: PretrainedModel, tokenizer?: Tokenizer): number[] {
  const from = (file: string, values: Json): number | readonly number[] | undefined =>
    new Settings(file, values).optional('eos_token_id', TOKENS);
  return [
    from('generation_config.json', model.generationConfig) ??
      from('config.json', model.config) ??
      tokenizer?.eosTokenId ??
      [],
  ].flat();
}

export interface Request extends Pick<GenerateOptions, 'maxNewTokens' | 'signal'> {
  readonly sampling: Sampling;
  readonly chat: ChatOptions;
  readonly usualNewTokens: number;
  readonly stop: readonly string[];
  readonly stopTokens: readonly number[];
  readonly n: number;
  readonly topLogprobs: number;
  /** In JSON. */
  readonly schema?: string;
}

const MAX_SCHEMA_LENGTH = 2 ** 16;

function schemaText(where: string, schema: Json): string {
  const text = JSON.stringify(schema);
  if (text.length <= MAX_SCHEMA_LENGTH) return text;
  throw new ft.FlashtraceError(
    'INVALID_ARGUMENT',
    `${where}: a JSON schema may have ${MAX_SCHEMA_LENGTH} characters, but got ${text.length}`,
  );
}

export function readRequest(
  where: string,
  model: PretrainedModel,
  tokenizer: Tokenizer | undefined,
  options: unknown,
): Request {
  const given = readOptions(where, options, GENERATE_OPTIONS);
  const usual = new Settings('generation_config.json', model.generationConfig);
  usual.refuse(UNIMPLEMENTED);
  const samples = usual.flag('do_sample') || (given.topK ?? given.topP ?? given.minP) !== undefined;
  const temperature =
    given.temperature ?? (samples ? (usual.optional('temperature', KINDS.nonNegative) ?? 1) : 0);
  const drawSeed = (): number => ft.scope(() => Number(ft.randint(0, 2 ** 31 - 1, []).item()));
  return {
    sampling: {
      temperature,
      topK: given.topK ?? usual.optional('top_k', KINDS.size) ?? 0,
      topP: given.topP ?? usual.optional('top_p', KINDS.share) ?? 1,
      minP: given.minP ?? usual.optional('min_p', KINDS.share) ?? 0,
      repetitionPenalty:
        given.repetitionPenalty ?? usual.optional('repetition_penalty', KINDS.positive) ?? 1,
      presencePenalty: given.presencePenalty ?? 0,
      frequencyPenalty: given.frequencyPenalty ?? 0,
      seed: given.seed ?? (temperature === 0 ? 0 : drawSeed()),
    },
    chat: { addGenerationPrompt: true, tools: given.tools, variables: given.variables },
    maxNewTokens: given.maxNewTokens,
    usualNewTokens: usual.optional('max_new_tokens', KINDS.count) ?? 256,
    stop: [given.stop ?? usual.optional('stop_strings', GENERATE_OPTIONS.stop) ?? []].flat(),
    stopTokens: given.stopTokens ?? endTokensOf(model, tokenizer),
    n: given.n ?? 1,
    topLogprobs: given.topLogprobs ?? 0,
    schema: given.jsonSchema && schemaText(where, given.jsonSchema),
    signal: given.signal,
  };
}
