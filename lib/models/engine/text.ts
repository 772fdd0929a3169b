import type { Tokenizer } from '../tokenizer';

/** A token's text can depend on those before it, as a leading space does. */
const CONTEXT_TOKENS = 4;

/** Turns tokens into text as they come. It holds back part of a character, and what may start a stop string. */
export class TextStream {
  /** Whether a stop string has come. */
  stopped = false;
  /** Tokens whose text has been given, then those whose text has not. */
  #window: number[];
  #given: number;
  #held = '';

  constructor(
    private readonly tokenizer: Tokenizer,
    private readonly stops: readonly string[],
    before: readonly number[],
  ) {
    this.#window = before.slice(-CONTEXT_TOKENS);
    this.#given = this.#window.length;
  }

  /** Gives the text that is now certain. With `isLast`, that is all of it. */
  push(tokens: readonly number[], isLast: boolean): string {
    const text = this.#held + this.#decode(tokens, isLast);
    const stopAt = Math.min(
      ...this.stops.map((stop) => text.indexOf(stop)).filter((at) => at >= 0),
    );
    if (stopAt < Infinity) {
      this.stopped = true;
      return text.slice(0, stopAt);
    }
    const mayStop = (from: number): boolean =>
      this.stops.some((stop) => stop.startsWith(text.slice(from)));
    let certain = isLast ? text.length : 0;
    while (certain < text.length && !mayStop(certain)) certain++;
    this.#held = text.slice(certain);
    return text.slice(0, certain);
  }

  #decode(tokens: readonly number[], isLast: boolean): string {
    const textOf = (ids: number[]): string =>
      this.tokenizer.decode(ids, { skipSpecialTokens: true });
    this.#window.push(...tokens);
    const [known, whole] = [textOf(this.#window.slice(0, this.#given)), textOf(this.#window)];
    if (whole.length <= known.length || (whole.endsWith('\ufffd') && !isLast)) return '';
    this.#window = this.#window.slice(this.#given);
    this.#given = this.#window.length;
    return whole.slice(known.length);
  }
}
