// Keeps the text of a chat's messages from being read as the marks of its turns.
//
// A control token in a message gets a mark after its first character, so that the tokenizer does not
// match it. The mark passes through the template, and is taken out where words are split.
import * as ft from '..';
import { KINDS, show } from './checks';
import type { ChatMessage } from './messages';
import type { Backend } from './tokenizer-backend';

/** A noncharacter: Unicode keeps those for a program's own use. */
const MARK = '\ufdd0';

/** Escapes each of some tokens wherever it is in a text. */
class Escaper {
  readonly #starts: RegExp;
  readonly #prefixes = new Set<string>();
  readonly #longest: number;

  constructor(tokens: readonly string[]) {
    const quoted = tokens.map((token) => token.replace(/[\\^$.*+?()[\]{}|/]/g, '\\$&'));
    this.#starts = new RegExp(`(?=${quoted.join('|') || '[]'})[^]`, 'gu');
    this.#longest = tokens.reduce((most, { length }) => Math.max(most, length), 0);
    for (const token of tokens)
      for (let end = 1; end < token.length; end++) this.#prefixes.add(token.slice(0, end));
  }

  within(text: string): string {
    return text.replace(this.#starts, `$&${MARK}`);
  }

  /** Also breaks a token that the text starts at its end, for whatever follows it to finish. */
  around(text: string): string {
    const body = text.trimEnd();
    for (let length = 1; length < this.#longest; length++)
      if (this.#prefixes.has(body.slice(-length)))
        return this.within(body) + MARK + text.slice(body.length);
    return this.within(text);
  }
}

/**
 * The control tokens are the special ones, and any other added token that the template writes. An
 * assistant's message keeps those others, such as `</think>`, since a model's own answers hold them.
 */
export class ControlTokens {
  readonly #special: Escaper;
  readonly #all: Escaper;
  /** The special ones that are matched only after the text is normalised, as they then are. */
  readonly #normalised: string[];
  readonly #backend: Backend;

  constructor(
    backend: Backend,
    readonly template: string,
  ) {
    const tokens = [...backend.get_added_tokens_decoder().values()].filter(
      ({ content, special }) => special || (content.trim() !== '' && template.includes(content)),
    );
    const { normalizer, pre_tokenizer: split } = backend;
    this.#all = new Escaper(tokens.map(({ content }) => content));
    this.#special = new Escaper(tokens.flatMap(({ content, special }) => (special ? content : [])));
    this.#normalised = tokens.flatMap(({ content, normalized, special }) =>
      special && normalized && normalizer ? normalizer(content) : [],
    );
    this.#backend = Object.create(backend) as Backend;
    // The template's own have been matched by now, so normalising must make no new ones.
    const matched = new Escaper(
      tokens.flatMap(({ content, normalized }) => (normalized ? [] : content)),
    );
    this.#backend.normalizer = normalizer && ((text) => matched.within(normalizer(text)));
    // A vocabulary may hold a control token as a word too, so no word is left with a whole one.
    this.#backend.pre_tokenizer = (marked, options) => {
      const text = marked.replaceAll(MARK, '');
      return (split?.(text, options) ?? [text]).flatMap((word) =>
        this.#all.within(word).split(MARK).filter(Boolean),
      );
    };
  }

  markMessages(messages: readonly ChatMessage[]): ChatMessage[] {
    return messages.map((message) =>
      this.mark(message, message.role === 'assistant' ? this.#special : this.#all),
    );
  }

  /** A copy of a JSON value, with each control token in its strings and keys marked. */
  mark<T>(value: T, escaper = this.#all): T {
    if (typeof value === 'string') return this.#markText(value, escaper) as T;
    if (Array.isArray(value)) return value.map((item: unknown) => this.mark(item, escaper)) as T;
    if (!KINDS.object.test(value)) return value;
    return Object.fromEntries(this.mark(Object.entries(value), escaper)) as T;
  }

  /** The ids of what the template made of marked values. */
  encode(text: string): number[] {
    return this.#backend.encode(text, { add_special_tokens: false }).ids;
  }

  #markText(text: string, escaper: Escaper): string {
    const marked = escaper.around(text);
    if (this.#normalised.length === 0) return marked;
    const normal = this.#backend.normalizer?.(marked) ?? marked;
    const hidden = this.#normalised.find((token) => normal.includes(token));
    if (hidden === undefined) return marked;
    throw new ft.FlashtraceError(
      'INVALID_ARGUMENT',
      `a message has text that the tokenizer would turn into the control token ${show(hidden)}`,
    );
  }
}
