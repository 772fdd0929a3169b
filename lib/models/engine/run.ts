import { EventEmitter, once } from 'node:events';
import { Answer, type FinishReason, type Piece, type Shared } from './answer';
import type { Candidate } from './sampling';
import type { Scheduler } from './scheduler';

export interface Choice {
  text: string;
  /** The new tokens, with the end token if one came. */
  tokens: number[];
  /** Each token's log-probability under the model, before penalties, temperature and cuts. */
  logprobs: number[];
  /** With that option: the likeliest tokens at each place, in order. */
  topLogprobs?: Candidate[][];
  finishReason: FinishReason;
}

/** @internal A request that has been checked. Its answers are drawn while it is iterated over. */
export class Run {
  #first: Answer | undefined;

  constructor(
    private readonly scheduler: Scheduler,
    readonly prompt: readonly number[],
    private readonly plan: Omit<Shared, 'give' | 'fail'>,
  ) {}

  /** How many of the prompt's tokens were found in the cache. */
  get cachedTokens(): number {
    return this.#first?.cachedTokens ?? 0;
  }

  /** Rejects if the request has a schema that cannot be used. Iterating over it would too, but later. */
  async checkSchema(): Promise<void> {
    const constraint = this.plan.constrain?.();
    await constraint?.allowedAfter([]).finally(() => constraint.close());
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Piece, void> {
    const { scheduler, prompt, plan } = this;
    const { signal, n } = plan.request;
    signal?.throwIfAborted();

    const [ready, errors]: [Piece[], unknown[]] = [[], []];
    const events = new EventEmitter();
    const close = (): void => {
      for (const answer of answers) {
        scheduler.remove(answer);
        answer.close();
      }
    };
    const fail = (error: unknown): void => {
      close();
      errors.push(error);
      events.emit('change');
    };
    const give = (piece: Piece): void => {
      ready.push(piece);
      events.emit('change');
    };
    const shared = { ...plan, give, fail };
    const answers = Array.from({ length: n }, (_, index) => new Answer(index, prompt, shared));
    [this.#first] = answers;
    const abort = (): void => fail(signal?.reason);
    signal?.addEventListener('abort', abort);
    try {
      for (const answer of answers) scheduler.add(answer);
      for (let open = n; open > 0;) {
        if (errors.length > 0) throw errors[0];
        const piece = ready.shift();
        if (piece?.finishReason) open--;
        if (piece) yield piece;
        else await once(events, 'change');
      }
    } finally {
      signal?.removeEventListener('abort', abort);
      close();
    }
  }
}

/** @internal Adds a piece to its answer among `choices`. */
export function addPiece(choices: Choice[], piece: Piece): void {
  const choice = (choices[piece.index] ??= {
    text: '',
    tokens: [],
    logprobs: [],
    finishReason: 'length',
  });
  choice.text += piece.text;
  choice.tokens.push(...piece.tokens);
  choice.logprobs.push(...piece.logprobs);
  if (piece.topLogprobs) (choice.topLogprobs ??= []).push(...piece.topLogprobs);
  if (piece.finishReason) choice.finishReason = piece.finishReason;
}
