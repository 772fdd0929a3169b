import * as ft from '../..';
import { CausalModel } from '../blocks/decoder';
import { Encoder } from '../blocks/encoder';
import { either, expect, KINDS, listOf, readOptions, wholeNumber } from '../checks';
import { T5 } from '../families/t5';
import { Grammars, type Constraint } from '../grammar/grammars';
import { MODEL, type PretrainedModel } from '../model';
import { MESSAGES, type ChatMessage } from '../messages';
import { TOKENIZER, type Tokenizer } from '../tokenizer';
import type { Piece } from './answer';
import { Embedder } from './embedder';
import { PagedRunner, type CacheOptions } from './paged-runner';
import { readRequest, type GenerateOptions, type Request } from './request';
import { addPiece, Run, type Choice } from './run';
import { Scheduler } from './scheduler';
import { T5Runner } from './t5-runner';

/** A text to go on from, a chat to answer, or token ids. */
export type Prompt = string | readonly ChatMessage[] | readonly number[];

export interface EngineOptions extends CacheOptions {
  /** Needed for texts and chats. Without it, prompts are token ids and answers have no text. */
  tokenizer?: Tokenizer;
  /** The most answers in one step: 32 by default. Others wait. */
  maxBatchSize?: number;
  /**
   * Queues each step before the last one's tokens are read, so that a GPU does not wait for the host.
   * An answer that stops early then costs one step more. True by default, except on the CPU.
   */
  overlapSteps?: boolean;
}

/** The first answer, and in `choices` all `n` of them. */
export interface Generation extends Choice {
  choices: Choice[];
}

/** @internal */
export const ENGINE_OPTIONS = {
  tokenizer: TOKENIZER,
  maxBatchSize: KINDS.count,
  cacheTokens: wholeNumber(1, 2 ** 27),
  pageSize: wholeNumber(1, 4096),
  prefillTokens: KINDS.count,
  sharePrefixes: KINDS.boolean,
  overlapSteps: KINDS.boolean,
};

/** @internal A prompt and its answer do not fit. */
export class TooLong extends ft.FlashtraceError {
  constructor(message: string) {
    super('INVALID_ARGUMENT', message);
  }
}

const invalid = (message: string): ft.FlashtraceError =>
  new ft.FlashtraceError('INVALID_ARGUMENT', message);

/** Generates with a model. Requests that are open at the same time share its steps and its cache. */
export class Engine {
  readonly model: PretrainedModel;
  readonly tokenizer: Tokenizer | undefined;
  readonly #scheduler: Scheduler | undefined;
  #embedder: Embedder | undefined;
  #grammars: Grammars | undefined;

  constructor(model: PretrainedModel, options?: EngineOptions) {
    const {
      tokenizer,
      maxBatchSize = 32,
      overlapSteps,
      ...cache
    } = readOptions('Engine', options, ENGINE_OPTIONS);
    this.model = expect('Engine', 'model', model, MODEL);
    this.tokenizer = tokenizer;
    if (model instanceof CausalModel)
      this.#scheduler = new Scheduler(
        model,
        new PagedRunner(model, maxBatchSize, cache),
        maxBatchSize,
        overlapSteps ?? model.device !== 'cpu',
      );
    if (model instanceof T5)
      this.#scheduler = new Scheduler(model, new T5Runner(model), maxBatchSize, false);
  }

  /** The answers that are running or waiting, the cache's tokens that they hold, and the steps so far. */
  get stats(): { open: number; heldTokens: number; steps: number } {
    const { size = 0, runner, steps = 0 } = this.#scheduler ?? {};
    return { open: size, heldTokens: runner?.heldTokens ?? 0, steps };
  }

  /** The most tokens in a prompt and its answer: the model's context, or the cache if that is smaller. */
  get maxLength(): number {
    return this.#scheduler?.runner.maxLength ?? this.model.contextLength;
  }

  /** If `signal` aborts, it rejects with the signal's reason. */
  async generate(prompt: Prompt, options?: GenerateOptions): Promise<Generation> {
    const choices: Choice[] = [];
    for await (const piece of this.prepare('generate', prompt, options)) addPiece(choices, piece);
    return { ...choices[0], choices };
  }

  /** Gives a piece for each new token. Leaving the loop early ends the request, and frees its pages. */
  async *stream(prompt: Prompt, options?: GenerateOptions): AsyncGenerator<Piece, void> {
    yield* this.prepare('stream', prompt, options);
  }

  /** With an encoder: a vector for each text. */
  async embed(texts: readonly string[], options?: { signal?: AbortSignal }): Promise<number[][]> {
    const { signal } = readOptions('embed', options, { signal: KINDS.signal });
    expect('embed', 'texts', texts, listOf(KINDS.string));
    const embedder = this.embedder('embed');
    return embedder.embed(
      texts.map((text) => embedder.cut(embedder.encode(text))),
      signal,
    );
  }

  /** Fails the open requests, and frees the cache. A later request makes it again. */
  dispose(): void {
    this.#scheduler?.fail(new ft.FlashtraceError('DISPOSED', 'the engine was disposed of'));
    this.#scheduler?.dispose();
    this.#grammars?.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  /** @internal */
  embedder(where: string): Embedder {
    if (!(this.model instanceof Encoder)) throw this.#unsuited(where, 'an encoder');
    return (this.#embedder ??= new Embedder(this.model, this.#tokenizerFor(where, 'a text')));
  }

  /** @internal Checks a request. It starts when its first piece is asked for. */
  prepare(where: string, prompt: Prompt, options?: GenerateOptions): Run {
    const scheduler = this.#scheduler;
    if (!scheduler) throw this.#unsuited(where, 'a decoder or T5');
    const request = readRequest(where, this.model, this.tokenizer, options);
    const ids = this.#idsOf(where, prompt, request);
    const limit = newTokenLimit(
      where,
      ids.length,
      request,
      scheduler.runner.maxLength,
      this.model.contextLength,
    );
    const continues = this.model instanceof CausalModel && !MESSAGES.test(prompt);
    const constrain = this.#constrainer(where, request);
    return new Run(scheduler, ids, {
      request,
      limit,
      continues,
      constrain,
      tokenizer: this.tokenizer,
    });
  }

  #constrainer(where: string, { schema, stopTokens }: Request): (() => Constraint) | undefined {
    if (schema === undefined) return undefined;
    const size = this.model.inputEmbeddings.numEmbeddings;
    const ends = stopTokens.filter((token) => token < size);
    if (ends.length === 0)
      throw invalid(`${where}: a JSON schema needs an end token, and there is none`);
    const grammars = (this.#grammars ??= new Grammars(
      this.#tokenizerFor(where, 'a JSON schema'),
      size,
    ));
    return () => grammars.constrain(schema, ends);
  }

  #idsOf(where: string, prompt: unknown, { chat, stop }: Request): number[] {
    if (stop.length > 0) this.#tokenizerFor(where, 'a stop string');
    const tokens = listOf(wholeNumber(0, this.model.inputEmbeddings.numEmbeddings - 1));
    const given = expect(where, 'prompt', prompt, either(either(KINDS.string, MESSAGES), tokens));
    if (tokens.test(given)) return [...given];
    const tokenizer = this.#tokenizerFor(where, 'a text or a chat');
    const ids =
      typeof given === 'string'
        ? tokenizer.encode(given)
        : tokenizer.applyChatTemplate(given, chat);
    if (!tokens.test(ids))
      throw invalid(
        `${where}: the tokenizer gave a token that the model lacks. It belongs to another model`,
      );
    return ids;
  }

  #tokenizerFor(where: string, what: string): Tokenizer {
    if (!this.tokenizer) throw invalid(`${where}: ${what} needs a tokenizer. Give the Engine one`);
    return this.tokenizer;
  }

  #unsuited(where: string, needed: string): ft.FlashtraceError {
    return new ft.FlashtraceError(
      'NOT_SUPPORTED',
      `${where} needs ${needed}, but the model is a ${String(this.model.config.model_type)}`,
    );
  }
}

function newTokenLimit(
  where: string,
  length: number,
  request: Request,
  maxLength: number,
  context: number,
): number {
  if (length === 0) throw invalid(`${where}: the prompt has no tokens`);
  const room = Math.max(maxLength - length, 1);
  const { maxNewTokens: asked = Math.min(request.usualNewTokens, room) } = request;
  const maxNewTokens = asked === Infinity ? room : asked;
  if (length + maxNewTokens <= maxLength) return maxNewTokens;
  const bound = maxLength < context ? "the engine's cacheTokens" : "the model's context";
  throw new TooLong(
    `${where}: the prompt's ${length} tokens and ${maxNewTokens} new ones do not fit ${bound}, ${maxLength}`,
  );
}
