// From rows to token ids, with a mark on those that are learned.
import {
  badFile,
  expect,
  KINDS,
  listOf,
  messageOf,
  oneOf,
  show,
  type Json,
  type Kind,
} from '../checks';
import { endTokensOf } from '../engine/request';
import { T5 } from '../families/t5';
import type { PretrainedModel } from '../model';
import { MESSAGE, type ChatMessage } from '../messages';
import type { Tokenizer } from '../tokenizer';
import { rowsOf, type Data, type Row } from './rows';
import { assistantSpans, isLearnedTurn } from './turns';

export const IGNORED = -100;

export interface Sequence {
  readonly ids: Int32Array;
  /** The token after each of `ids`, or IGNORED. */
  readonly targets: Int32Array;
  /** For T5, the encoder's input. */
  readonly source?: Int32Array;
}

/** One sequence, or for DPO the chosen and the rejected. */
export type Example = readonly Sequence[];

export type Method = 'supervised' | 'dpo';

const ROLES = oneOf('system', 'developer', 'user', 'assistant', 'tool');
const TEXT_PART = 1 << 16;
const USUAL_WINDOW = 512;

/** No token has this many characters, so a longer row is refused unread. */
const MOST_CHARACTERS = 256;

function sequenceOf(tokens: readonly number[], isLearned: (index: number) => boolean): Sequence {
  return {
    ids: Int32Array.from(tokens.slice(0, -1)),
    targets: Int32Array.from(tokens.slice(1), (token, i) => (isLearned(i + 1) ? token : IGNORED)),
  };
}

function sharedLength(a: readonly number[], b: readonly number[]): number {
  const first = a.findIndex((token, i) => token !== b[i]);
  return first < 0 ? a.length : first;
}

export class ExampleReader {
  readonly #maxLength: number;
  readonly #window: number;
  /** The tokens before a text and after it. */
  readonly #opening: number[];
  readonly #closing: number[];

  constructor(
    private readonly model: PretrainedModel,
    private readonly tokenizer: Tokenizer,
    private readonly method: Method,
    maxLength?: number,
  ) {
    this.#maxLength = maxLength ?? model.contextLength;
    this.#window = maxLength ?? Math.min(model.contextLength, USUAL_WINDOW);
    const wrapped = tokenizer.encode('a');
    this.#opening = wrapped.slice(0, Math.max(wrapped.indexOf(this.#encode('a')[0]), 0));
    const ends = endTokensOf(model, tokenizer);
    this.#closing = [
      ends.find((token) => token === tokenizer.eosTokenId) ?? ends.slice(0, 1),
    ].flat();
  }

  /** A bad row is an error that names its line. */
  async *read(data: Data, onRow?: (row: Json) => void): AsyncGenerator<Example> {
    const pending: number[] = [];
    for await (const row of rowsOf(data)) {
      const fields = expect(row.where, 'the row', row.value, KINDS.object, 'BAD_FILE');
      onRow?.(fields);
      try {
        for (const example of this.#examplesOf(row, fields, pending)) yield this.#checked(example);
      } catch (cause) {
        const message = messageOf(cause);
        throw badFile(message.startsWith(row.where) ? message : `${row.where}: ${message}`, cause);
      }
    }
  }

  *#examplesOf({ where, continues }: Row, row: Json, pending: number[]): Generator<Example> {
    const has = (name: string): boolean => (row[name] ?? null) !== null;
    const field = <T>(name: string, kind: Kind<T>): T => expect(where, name, row[name], kind);
    const chat = (name: string): ChatMessage[] =>
      field(name, { ...listOf(KINDS.object), expected: 'an array of messages' }).map(
        (message, i) => {
          expect(where, `${name}[${i}].role`, message.role, ROLES);
          expect(where, `${name}[${i}].weight`, Number(message.weight ?? 1), oneOf(0, 1));
          if (!MESSAGE.test(message))
            expect(where, `${name}[${i}].content`, message.content, KINDS.string);
          // Parquet gives each message the fields of all, and templates ask which fields there are.
          return Object.fromEntries(
            Object.entries(message).filter(
              ([key, value]) => key === 'content' || (value ?? null) !== null,
            ),
          ) as ChatMessage;
        },
      );
    const tools = has('tools') ? field('tools', listOf(KINDS.object)) : undefined;
    const answer = (name: string): Sequence => {
      if (typeof row[name] === 'string' && !Array.isArray(row.prompt))
        return this.#completion(field('prompt', KINDS.string), field(name, KINDS.name));
      const reply =
        typeof row[name] === 'string'
          ? [{ role: 'assistant', content: field(name, KINDS.name) }]
          : chat(name);
      // A reply that holds the user's turns too is the whole chat.
      if (reply.some(({ role }) => role === 'user') && !Array.isArray(row.prompt))
        return this.#chat(reply, reply.length - 1, tools);
      const prompt =
        typeof row.prompt === 'string' ? [{ role: 'user', content: row.prompt }] : chat('prompt');
      return this.#chat([...prompt, ...reply], prompt.length, tools);
    };

    if (this.method === 'dpo') {
      if (!has('chosen') || !has('rejected'))
        throw new Error(
          `DPO needs the fields chosen and rejected, but the row has ${show(Object.keys(row))}`,
        );
      yield [answer('chosen'), answer('rejected')];
    } else if (has('messages')) yield [this.#chat(chat('messages'), 0, tools)];
    else if (has('completion')) yield [answer('completion')];
    else if (has('chosen') && has('rejected'))
      throw new Error("the row has chosen and rejected, which need the method 'dpo'");
    else if (has('text')) yield* this.#windows(field('text', KINDS.string), pending, !continues);
    else
      throw new Error(
        `a row needs text, or prompt and completion, or messages, but this one has ${show(Object.keys(row))}`,
      );
  }

  #encode(text: string): number[] {
    return this.tokenizer.encode(text, { addSpecialTokens: false });
  }

  #expectShort(text: string): void {
    if (text.length > MOST_CHARACTERS * this.#maxLength)
      throw new Error(
        `the row has ${text.length} characters, and maxLength is ${this.#maxLength} tokens`,
      );
  }

  #expectDecoder(): void {
    if (this.model instanceof T5)
      throw new Error('T5 learns from rows of prompt and completion that are strings');
  }

  #completion(prompt: string, completion: string): Sequence {
    this.#expectShort(prompt + completion);
    if (this.model instanceof T5) {
      const tokens = [this.model.startToken, ...this.#encode(completion), ...this.#closing];
      return {
        ...sequenceOf(tokens, () => true),
        source: Int32Array.from(this.tokenizer.encode(prompt)),
      };
    }
    const tokens = this.#encode(prompt + completion);
    const start = this.#opening.length + sharedLength(this.#encode(prompt), tokens);
    const closing = tokens.at(-1) === this.#closing[0] ? [] : this.#closing;
    return sequenceOf([...this.#opening, ...tokens, ...closing], (index) => index >= start);
  }

  #chat(messages: readonly ChatMessage[], first: number, tools?: readonly object[]): Sequence {
    this.#expectDecoder();
    if (!messages.slice(first).some(isLearnedTurn))
      throw new Error('the chat has no turn of the assistant to learn');
    const { text, spans } = assistantSpans(this.tokenizer, messages, first, { tools });
    this.#expectShort(text);
    const tokens = this.#encode(text);
    const ranges = spans.map((span) =>
      span.map((at) => sharedLength(this.#encode(text.slice(0, at)), tokens)),
    );
    return sequenceOf(tokens, (index) =>
      ranges.some(([start, end]) => index >= start && index < end),
    );
  }

  /** Cuts text into windows. `pending` has the tokens that wait for the rest of theirs. */
  *#windows(text: string, pending: number[], isLast: boolean): Generator<Example> {
    this.#expectDecoder();
    const size = this.#window - this.#opening.length;
    for (let from = 0; from < text.length;) {
      const space = text
        .slice(from + TEXT_PART, from + 2 * TEXT_PART)
        .search(/ (?=\S)|[^\udc00-\udfff].?$/s);
      const end =
        text.length - from > 2 * TEXT_PART ? from + TEXT_PART + Math.max(space, 0) : text.length;
      for (const token of this.#encode(text.slice(from, end))) pending.push(token);
      from = end;
      const isEnd = isLast && from === text.length;
      if (isEnd) pending.push(...this.#closing);
      while (pending.length >= (isEnd ? 1 : size)) {
        const tokens = [...this.#opening, ...pending.splice(0, size)];
        if (tokens.length > 1) yield [sequenceOf(tokens, () => true)];
      }
    }
  }

  #checked(example: Example): Example {
    const vocabulary = this.model.inputEmbeddings.numEmbeddings;
    for (const { ids, targets, source } of example) {
      const length = Math.max(ids.length + 1, source?.length ?? 0);
      if (length > this.#maxLength)
        throw new Error(
          `the row has ${length} tokens, and maxLength is ${this.#maxLength}. Shorten it, or leave it out`,
        );
      if (targets.every((token) => token === IGNORED) || source?.length === 0)
        throw new Error('the row has no tokens to learn from');
      if ([ids, targets, source].some((tokens) => tokens?.some((token) => token >= vocabulary)))
        throw new Error(
          'the tokenizer gave a token that the model lacks. It belongs to another model',
        );
    }
    return example;
  }
}
