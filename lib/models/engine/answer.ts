import * as ft from '../..';
import type { Constraint } from '../grammar/grammars';
import { seededRandom } from '../random';
import type { Tokenizer } from '../tokenizer';
import type { Request } from './request';
import type { Candidate, Sampling } from './sampling';
import type { Task } from './scheduler';
import { TextStream } from './text';

/** `'stop'` after an end token or a stop string, and `'length'` after `maxNewTokens`. */
export type FinishReason = 'stop' | 'length';

export interface Piece {
  /** Which of the `n` answers it is from. */
  index: number;
  /** Whole characters. It is empty while a character or a stop string may be incomplete. */
  text: string;
  tokens: number[];
  logprobs: number[];
  /** With that option: the likeliest tokens at each place, in order. */
  topLogprobs?: Candidate[][];
  /** Set on an answer's last piece. */
  finishReason?: FinishReason;
}

/** What the answers to one prompt share. */
export interface Shared {
  readonly request: Request;
  /** The most new tokens. */
  readonly limit: number;
  /** Whether the answer goes on from the prompt's text, and so may start with a space. */
  readonly continues: boolean;
  readonly tokenizer?: Tokenizer;
  readonly constrain?: () => Constraint;
  readonly give: (piece: Piece) => void;
  readonly fail: (error: unknown) => void;
}

/** One answer, as it is drawn. */
export class Answer implements Task {
  readonly tokens: number[];
  readonly promptLength: number;
  readonly sampling: Sampling;
  readonly topLogprobs: number;
  cachedTokens = 0;
  allowed: Int32Array | undefined;
  waiting: Promise<void> | undefined;
  readonly #seed: number;
  readonly #constraint: Constraint | undefined;
  readonly #text: TextStream | undefined;

  constructor(
    private readonly index: number,
    prompt: readonly number[],
    private readonly shared: Shared,
  ) {
    const { request, tokenizer, continues } = shared;
    this.tokens = [...prompt];
    this.promptLength = prompt.length;
    ({ sampling: this.sampling, topLogprobs: this.topLogprobs } = request);
    const random = seededRandom(request.sampling.seed, index);
    this.#seed = Math.floor(random() * 2 ** 20) * 2 ** 32 + random() * 2 ** 32;
    this.#text = tokenizer && new TextStream(tokenizer, request.stop, continues ? prompt : []);
    this.#constraint = shared.constrain?.();
    this.#askAllowed();
  }

  get room(): number {
    return this.promptLength + this.shared.limit - this.tokens.length;
  }

  uniformAt(position: number): number {
    return seededRandom(this.#seed, position)();
  }

  accept([{ token, logprob }, ...likeliest]: readonly Candidate[]): boolean {
    const { request, give } = this.shared;
    if (Number.isNaN(logprob))
      throw new ft.FlashtraceError(
        'INVALID_ARGUMENT',
        "generate: the model's logits are not finite. Its weights are damaged, or overflow their dtype",
      );
    this.tokens.push(token);
    const isFull = this.room === 0;
    const isEnd = request.stopTokens.includes(token);
    const text = this.#text?.push(isEnd ? [] : [token], isEnd || isFull) ?? '';
    const finishReason = isEnd || this.#text?.stopped ? 'stop' : isFull ? 'length' : undefined;
    const piece: Piece = {
      index: this.index,
      text,
      tokens: [token],
      logprobs: [logprob],
      finishReason,
    };
    if (this.topLogprobs > 0) piece.topLogprobs = [likeliest.slice(0, this.topLogprobs)];
    give(piece);
    if (!finishReason) this.#askAllowed();
    return finishReason !== undefined;
  }

  fail(error: unknown): void {
    this.shared.fail(error);
  }

  close(): void {
    this.#constraint?.close();
  }

  #askAllowed(): void {
    this.waiting = this.#constraint?.allowedAfter(this.tokens.slice(this.promptLength)).then(
      (allowed) => void ([this.allowed, this.waiting] = [allowed, undefined]),
      (error: unknown) => this.fail(error),
    );
  }
}
