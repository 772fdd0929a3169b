import type { Tokenizer } from '../tokenizer';
import type { Request } from './request';
import { likeliest, Sampler, type Candidate } from './sampling';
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
  readonly give: (piece: Piece) => void;
  readonly fail: (error: unknown) => void;
}

/** One answer, as it is drawn. */
export class Answer implements Task {
  readonly tokens: number[];
  readonly promptLength: number;
  readonly #sampler: Sampler;
  readonly #text: TextStream | undefined;

  constructor(
    private readonly index: number,
    prompt: readonly number[],
    private readonly shared: Shared,
  ) {
    const { request, tokenizer, continues } = shared;
    this.tokens = [...prompt];
    this.promptLength = prompt.length;
    this.#sampler = new Sampler(request.sampling, prompt, index);
    this.#text = tokenizer && new TextStream(tokenizer, request.stop, continues ? prompt : []);
  }

  accept(logits: Float32Array): boolean {
    const { request, limit, give } = this.shared;
    const { token, logprob } = this.#sampler.next(logits);
    const isFull = this.tokens.push(token) - this.promptLength === limit;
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
    if (request.topLogprobs > 0) piece.topLogprobs = [likeliest(logits, request.topLogprobs)];
    give(piece);
    return finishReason !== undefined;
  }

  fail(error: unknown): void {
    this.shared.fail(error);
  }
}
