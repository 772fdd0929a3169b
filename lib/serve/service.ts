// What the endpoints share: the engine, its name, the queue and the metrics.
import { basename, isAbsolute } from 'node:path';
import type { Engine, Tokenizer } from '../models';
import { either, kind, KINDS, listOf, show, wholeNumber } from '../models/checks';
import { ApiError } from './errors';
import { field } from './fields';
import { createMetrics, type Metrics } from './metrics';
import type { HandlerOptions } from './options';

/** Tokenizing holds the event loop, so a text that is far too long is refused without it. */
const CHARACTERS_PER_TOKEN = 32;

const MAX_TEXTS = 2048;

export class Service {
  readonly name: string;
  readonly tokenizer: Tokenizer;
  readonly metrics: Metrics;
  #open = 0;

  constructor(
    readonly engine: Engine,
    private readonly options: HandlerOptions,
  ) {
    const source = engine.model.origin?.name ?? String(engine.model.config.model_type);
    this.name = options.modelName ?? (isAbsolute(source) ? basename(source) : source);
    this.tokenizer = engine.tokenizer as Tokenizer;
    this.metrics = createMetrics(engine);
  }

  expectModel(name = this.name): void {
    if (this.options.modelName === undefined || name === this.name) return;
    const message = `The model ${show(name)} is not served here. Use ${show(this.name)}.`;
    throw new ApiError(404, 'model_not_found', message, 'model');
  }

  expectShort(param: string, characters: number): void {
    const { maxLength } = this.engine;
    if (characters <= CHARACTERS_PER_TOKEN * maxLength) return;
    const message = `${param} has ${characters} characters, which is too long for ${maxLength} tokens.`;
    throw new ApiError(400, 'context_length_exceeded', message, param);
  }

  /** Reads a field that holds one text or several, each as a string or as token ids. */
  readTexts(param: string, value: unknown): readonly (string | readonly number[])[] {
    const last = this.engine.model.inputEmbeddings.numEmbeddings - 1;
    const ids = listOf(wholeNumber(0, last));
    const text = kind<string | readonly number[]>(
      `a string or an array of token ids up to ${last}`,
      (one) => either(KINDS.string, ids).test(one) && one.length > 0,
    );
    const texts = kind<readonly (string | readonly number[])[]>(
      `an array of up to ${MAX_TEXTS} of those, none of them empty`,
      (all) => listOf(text).test(all) && all.length > 0 && all.length <= MAX_TEXTS,
    );
    const given = field(param, value, either(text, texts));
    const all = text.test(given) ? [given] : given;
    for (const one of all) if (typeof one === 'string') this.expectShort(param, one.length);
    return all;
  }

  /** Takes places in the queue, and gives the function that frees them. */
  admit(param: string, count: number): () => void {
    const { maxQueue = 1024 } = this.options;
    if (count > maxQueue) {
      const message = `${param} asks for ${count} answers, but the queue holds ${maxQueue}.`;
      throw new ApiError(400, 'invalid_value', message, param);
    }
    if (this.#open + count > maxQueue)
      throw new ApiError(429, 'queue_full', `The queue of ${maxQueue} is full. Try again later.`);
    this.#open += count;
    const stopTimer = this.metrics.duration.startTimer();
    return () => {
      this.#open -= count;
      stopTimer();
    };
  }
}
