// Running a job, and sending its answers whole or as a stream.
import { randomUUID } from 'node:crypto';
import { setMaxListeners } from 'node:events';
import { setImmediate as nextTurn } from 'node:timers/promises';
import type { Choice, Piece } from '../models';
import { KINDS } from '../models/checks';
import { addPiece, type Run } from '../models/engine/run';
import { apiErrorOf, checking } from './errors';
import { IGNORED, readFields } from './fields';
import { optionsOf, type Job } from './job';
import type { Service } from './service';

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
