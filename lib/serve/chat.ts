// POST /v1/chat/completions
import type { Candidate, ChatMessage, Piece } from '../models';
import { either, kind, KINDS, listOf, oneOf, type Json } from '../models/checks';
import { GENERATE_OPTIONS } from '../models/engine/request';
import { parseJson } from './body';
import { ApiError } from './errors';
import { field, IGNORED, readFields, unsupported } from './fields';
import { GENERATION_FIELDS, type Job } from './job';
import type { Service } from './service';

const OBJECTS = listOf(KINDS.object);

const FIELDS = {
  ...GENERATION_FIELDS,
  messages: kind<Json[]>(
    'an array of one or more messages',
    (value) => OBJECTS.test(value) && value.length > 0,
  ),
  max_completion_tokens: KINDS.count,
  logprobs: KINDS.boolean,
  top_logprobs: GENERATE_OPTIONS.topLogprobs,
  tools: unsupported([]),
  tool_choice: unsupported('none', 'auto'),
  modalities: unsupported(['text']),
  metadata: IGNORED,
  parallel_tool_calls: IGNORED,
  prediction: IGNORED,
  prompt_cache_key: IGNORED,
  prompt_cache_retention: IGNORED,
  safety_identifier: IGNORED,
  service_tier: IGNORED,
  store: IGNORED,
};

const MESSAGE_FIELDS = {
  role: oneOf('system', 'developer', 'user', 'assistant', 'tool'),
  content: either(KINDS.string, OBJECTS),
  name: KINDS.string,
  tool_calls: OBJECTS,
  tool_call_id: KINDS.string,
  reasoning_content: KINDS.string,
  // Clients send an answer back as they got it, with these.
  annotations: IGNORED,
  parsed: IGNORED,
  refusal: IGNORED,
};

function textOf(path: string, content: string | readonly Json[]): string {
  if (typeof content === 'string') return content;
  const texts = content.map((part, i) => {
    field(`${path}[${i}].type`, part.type, oneOf('text'));
    return field(`${path}[${i}].text`, part.text, KINDS.string);
  });
  return texts.join('\n');
}

/** The protocol has a call's arguments as text, and templates take them as an object. */
function callOf(path: string, call: Json): Json {
  const called = field(path, call.function, KINDS.object);
  const text = field(`${path}.arguments`, called.arguments, KINDS.string);
  return { ...call, function: { ...called, arguments: parseJson(text, `${path}.arguments`) } };
}

function messageOf(given: Json, index: number): ChatMessage {
  const path = `messages[${index}].`;
  const { tool_calls: calls = [], ...fields } = readFields(given, MESSAGE_FIELDS, path);
  const role = field(`${path}role`, fields.role, MESSAGE_FIELDS.role);
  const content = fields.content ?? (calls.length > 0 ? '' : undefined);
  return {
    ...fields,
    role: role === 'developer' ? 'system' : role,
    content: textOf(`${path}content`, field(`${path}content`, content, MESSAGE_FIELDS.content)),
    ...(calls.length > 0 && {
      tool_calls: calls.map((call, i) => callOf(`${path}tool_calls[${i}].function`, call)),
    }),
  };
}

export function chatJob(service: Service, body: Json): Job {
  const fields = readFields(body, FIELDS);
  const messages = field('messages', fields.messages, FIELDS.messages).map(messageOf);
  service.expectShort('messages', JSON.stringify(messages).length);
  if (fields.top_logprobs && !fields.logprobs)
    throw new ApiError(400, 'invalid_value', 'top_logprobs needs logprobs: true.', 'top_logprobs');

  const entryOf = ({ token, logprob }: Candidate): object => {
    const bytes = Buffer.from(service.tokenizer.bytesOf(token));
    return { token: bytes.toString(), logprob, bytes: [...bytes] };
  };
  const logprobsOf = ({ tokens, logprobs, topLogprobs }: Omit<Piece, 'index'>): object | null => {
    if (!fields.logprobs) return null;
    const content = tokens.map((token, i) => ({
      ...entryOf({ token, logprob: logprobs[i] }),
      top_logprobs: topLogprobs?.[i].map(entryOf) ?? [],
    }));
    return { content, refusal: null };
  };
  const usual = service.engine.model.generationConfig.max_new_tokens ? undefined : Infinity;
  return {
    fields,
    param: 'messages',
    prompts: [messages],
    options: {
      maxNewTokens: fields.max_completion_tokens ?? fields.max_tokens ?? usual,
      topLogprobs: fields.top_logprobs,
    },
    idPrefix: 'chatcmpl',
    objects: { whole: 'chat.completion', chunk: 'chat.completion.chunk' },
    whole: (choice) => ({
      message: { role: 'assistant', content: choice.text, refusal: null },
      logprobs: logprobsOf(choice),
    }),
    opening: { delta: { role: 'assistant', content: '' }, logprobs: null },
    chunk: (piece) => ({ delta: { content: piece.text }, logprobs: logprobsOf(piece) }),
  };
}
