import * as ft from '..';
import { either, expect, kind, KINDS, listOf, messageOf, readOptions, type Json } from './checks';
import { ControlTokens } from './control-tokens';
import { MESSAGES, type ChatMessage } from './messages';
import { type Spelling } from './spelling';
import type { Backend } from './tokenizer-backend';

export interface ChatOptions {
  /** Ends with the start of the assistant's turn. */
  addGenerationPrompt?: boolean;
  /** Descriptions of functions, in JSON Schema. */
  tools?: readonly object[];
  /** Further variables for the template, such as `enable_thinking`. */
  variables?: Readonly<Record<string, unknown>>;
}

export type Render = (template: string, variables: Json) => string;

const CHAT_OPTIONS = {
  addGenerationPrompt: KINDS.boolean,
  tools: listOf(KINDS.object),
  variables: KINDS.object,
  tokenize: KINDS.boolean,
};

export class Tokenizer {
  /** In Jinja. Set it to chat with a model that came with none. */
  chatTemplate: string | undefined;
  readonly eosTokenId: number | undefined;
  readonly #backend: Backend;
  readonly #render: Render;
  readonly #spelling: Spelling;
  readonly #added: ReturnType<Backend['get_added_tokens_decoder']>;
  readonly #files: ReadonlyMap<string, Uint8Array>;
  readonly #loadedTemplate: string | undefined;
  /** `bos_token` and the like, which templates read. */
  readonly #named: Record<string, string> = {};
  #controls: ControlTokens | undefined;

  /** @internal */
  constructor(
    backend: Backend,
    render: Render,
    spelling: Spelling,
    config: Json,
    files: ReadonlyMap<string, Uint8Array>,
  ) {
    [this.#backend, this.#render, this.#files] = [backend, render, files];
    [this.#spelling, this.#added] = [spelling, backend.get_added_tokens_decoder()];
    for (const [name, value] of Object.entries(config)) {
      const content = KINDS.object.test(value) ? value.content : value;
      if (name.endsWith('_token') && typeof content === 'string') this.#named[name] = content;
    }
    this.eosTokenId =
      'eos_token' in this.#named ? backend.token_to_id(this.#named.eos_token) : undefined;
    const templates = config.chat_template;
    const usual = listOf(KINDS.object).test(templates)
      ? templates.find(({ name }) => name === 'default')?.template
      : templates;
    this.chatTemplate = this.#loadedTemplate = typeof usual === 'string' ? usual : undefined;
  }

  /** @internal What a saved folder gets. */
  get files(): ReadonlyMap<string, Uint8Array> {
    if (this.chatTemplate === undefined || this.chatTemplate === this.#loadedTemplate)
      return this.#files;
    return new Map(this.#files).set(
      'chat_template.jinja',
      new TextEncoder().encode(this.chatTemplate),
    );
  }

  /** @internal The tokens that are matched whole, such as the marks of a chat's turns. */
  get addedTokens(): string[] {
    return Array.from(this.#added.values(), ({ content }) => content);
  }

  /** @internal */
  isSpecial(id: number): boolean {
    return this.#added.get(id)?.special ?? false;
  }

  /** @internal A token's text in UTF-8, which may be part of a character. */
  bytesOf(id: number): Uint8Array {
    const added = this.#added.get(id);
    return added ? Buffer.from(added.content) : this.#spelling(this.#backend.id_to_token(id) ?? '');
  }

  /** `addSpecialTokens`, true by default, adds those that the model expects around a text. */
  encode(text: string, options?: { addSpecialTokens?: boolean }): number[] {
    const { addSpecialTokens = true } = readOptions('encode', options, {
      addSpecialTokens: KINDS.boolean,
    });
    return this.#backend.encode(expect('encode', 'text', text, KINDS.string), {
      add_special_tokens: addSpecialTokens,
    }).ids;
  }

  /** Two texts as one input, for a classifier such as a reranker. */
  encodePair(first: string, second: string): { ids: number[]; tokenTypeIds: number[] } {
    const options = {
      text_pair: expect('encodePair', 'second', second, KINDS.string),
      return_token_type_ids: true,
    };
    const { ids, token_type_ids } = this.#backend.encode(
      expect('encodePair', 'first', first, KINDS.string),
      options,
    );
    return { ids, tokenTypeIds: token_type_ids };
  }

  /** An id that the tokenizer lacks, as in the padding of a model's vocabulary, gives no text. */
  decode(ids: readonly number[] | Int32Array, options?: { skipSpecialTokens?: boolean }): string {
    const { skipSpecialTokens = false } = readOptions('decode', options, {
      skipSpecialTokens: KINDS.boolean,
    });
    expect(
      'decode',
      'ids',
      ids,
      either(
        listOf(KINDS.size),
        kind('an Int32Array', (value) => value instanceof Int32Array),
      ),
    );
    const known = Array.from(ids).filter((id) => this.#backend.id_to_token(id) !== undefined);
    if (known.length === 0) return '';
    return this.#backend.decode(known, {
      skip_special_tokens: skipSpecialTokens,
      clean_up_tokenization_spaces: false,
    });
  }

  /**
   * Gives the ids of a chat, or with `tokenize: false` its text. Among the ids, only the template
   * writes control tokens: one that is spelled out in a message or a tool stays plain text.
   */
  applyChatTemplate(
    messages: readonly ChatMessage[],
    options: ChatOptions & { tokenize: false },
  ): string;
  applyChatTemplate(
    messages: readonly ChatMessage[],
    options?: ChatOptions & { tokenize?: true },
  ): number[];
  applyChatTemplate(messages: readonly ChatMessage[], options?: object): string | number[] {
    expect('applyChatTemplate', 'messages', messages, MESSAGES);
    const {
      addGenerationPrompt = false,
      tools,
      variables,
      tokenize = true,
    } = readOptions('applyChatTemplate', options, CHAT_OPTIONS);
    if (this.chatTemplate === undefined)
      throw new ft.FlashtraceError(
        'NOT_SUPPORTED',
        'the tokenizer has no chat template. Use a model that is made for chat, give it plain text, or set tokenizer.chatTemplate (--chat-template on the command line)',
      );
    if (this.#controls?.template !== this.chatTemplate)
      this.#controls = new ControlTokens(this.#backend, this.chatTemplate);
    const controls = tokenize ? this.#controls : undefined;
    const given = controls
      ? { ...controls.mark({ ...variables, tools }), messages: controls.markMessages(messages) }
      : { ...variables, tools, messages };
    let text: string;
    try {
      text = this.#render(this.chatTemplate, {
        ...this.#named,
        ...given,
        tools: given.tools ?? null,
        add_generation_prompt: addGenerationPrompt,
      });
    } catch (cause) {
      throw new ft.FlashtraceError(
        'INVALID_ARGUMENT',
        `the chat template failed: ${messageOf(cause)}`,
        { cause },
      );
    }
    return controls?.encode(text) ?? text;
  }
}

export const TOKENIZER = kind<Tokenizer>(
  'a tokenizer from loadTokenizer',
  (value) => value instanceof Tokenizer,
);
