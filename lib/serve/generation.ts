// What chat completions and completions share: their options, and running and sending the answers.
import { randomInt, randomUUID } from 'node:crypto';
import { setMaxListeners } from 'node:events';
import { setImmediate as nextTurn } from 'node:timers/promises';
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
import { addPiece, type Run } from '../models/engine/run';
import { apiErrorOf, checking } from './errors';
import { between, field, IGNORED, readFields, unsupported } from './fields';
import type { Service } from './service';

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

function optionsOf({ fields, options }: Job, signal: AbortSignal): GenerateOptions {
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

/** Server-sent events. They are written as they come, so a slow reader holds none of the cache. */
function eventStream(
  produce: (send: (data: object) => void) => Promise<void>,
  stopper: AbortController,
): Response {
  let isOpen = true;
  const body = new ReadableStream<Uint8Array>({
    async start(controller) {
      const write = (data: string): void => {
        if (isOpen) controller.enqueue(Buffer.from(`data: ${data}\n\n`));
      };
      try {
        await produce((data) => write(JSON.stringify(data)));
        write('[DONE]');
      } catch (error) {
        if (error !== stopper.signal.reason) write(JSON.stringify(apiErrorOf(error).body));
      }
      if (isOpen) controller.close();
    },
    cancel() {
      isOpen = false;
      stopper.abort();
    },
  });
  return new Response(body, {
    headers: { 'Content-Type': 'text/event-stream', 'Cache-Control': 'no-cache' },
  });
}

/** Runs a job until it ends or `signal` says that the client has gone. */
export async function respond(service: Service, job: Job, signal: AbortSignal): Promise<Response> {
  const { engine, metrics } = service;
  const { model, n = 1, stream, stream_options: streaming = {} } = job.fields;
  service.expectModel(model);
  const { include_usage: sendsUsage } = readFields(
    streaming,
    { include_usage: KINDS.boolean, include_obfuscation: IGNORED },
    'stream_options.',
  );
  signal.throwIfAborted();
  const leave = service.admit(n > 1 ? 'n' : job.param, n * job.prompts.length);
  const stopFirstTimer = metrics.firstToken.startTimer();
  const stopper = new AbortController();
  setMaxListeners(0, stopper.signal);
  signal.addEventListener('abort', () => stopper.abort(signal.reason));

  const runs: Run[] = [];
  try {
    for (const prompt of job.prompts) {
      if (runs.length > 0) await nextTurn();
      const options = optionsOf(job, stopper.signal);
      runs.push(await checking(job.param, () => engine.prepare(job.param, prompt, options)));
    }
    await checking('response_format', () => runs[0].checkSchema());
  } catch (error) {
    leave();
    throw error;
  }
  const promptTokens = runs.reduce((sum, { prompt }) => sum + prompt.length, 0);
  metrics.promptTokens.inc(promptTokens);

  const cachedTokens = (): number => runs.reduce((sum, run) => sum + run.cachedTokens, 0);
  let generated = 0;
  const drain = async (take: (piece: Piece) => void): Promise<void> => {
    try {
      await Promise.all(
        runs.map(async (run, i) => {
          for await (const piece of run) {
            if (generated === 0) stopFirstTimer();
            generated += piece.tokens.length;
            metrics.generatedTokens.inc(piece.tokens.length);
            piece.index += i * n;
            take(piece);
          }
        }),
      );
    } catch (error) {
      stopper.abort();
      throw error;
    } finally {
      metrics.cachedTokens.inc(cachedTokens());
      leave();
    }
  };
  const usage = (): object => ({
    prompt_tokens: promptTokens,
    completion_tokens: generated,
    total_tokens: promptTokens + generated,
    prompt_tokens_details: { cached_tokens: cachedTokens() },
  });
  const head = {
    id: `${job.idPrefix}-${randomUUID()}`,
    object: stream ? job.objects.chunk : job.objects.whole,
    created: Math.floor(Date.now() / 1000),
    model: service.name,
  };

  if (stream)
    return eventStream(async (send) => {
      const sendChoice = (index: number, fields: object, reason: string | null = null): void => {
        const choice = { index, ...fields, finish_reason: reason };
        send({ ...head, choices: [choice], usage: sendsUsage ? null : undefined });
      };
      if (job.opening) for (let i = 0; i < n * runs.length; i++) sendChoice(i, job.opening);
      await drain((piece) => sendChoice(piece.index, job.chunk(piece), piece.finishReason));
      if (sendsUsage) send({ ...head, choices: [], usage: usage() });
    }, stopper);

  const answers: Choice[] = [];
  await drain((piece) => addPiece(answers, piece));
  const choices = answers.map((choice, index) => ({
    index,
    ...job.whole(choice, index),
    finish_reason: choice.finishReason,
  }));
  return Response.json({ ...head, choices, usage: usage() });
}
