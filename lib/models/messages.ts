// The messages of a chat, and their checks.
import { kind, KINDS, listOf, type Kind } from './checks';

export interface ChatMessage {
  readonly role: string;
  /** It may be left out only beside `tool_calls`. */
  readonly content?: string | null;
  /** Other fields go to the template as they are. */
  readonly [field: string]: unknown;
}

export const MESSAGE = kind<ChatMessage>(
  'an object whose role and content are strings',
  (value) =>
    KINDS.object.test(value) &&
    KINDS.name.test(value.role) &&
    (typeof value.content === 'string' ||
      ((value.content ?? null) === null && Array.isArray(value.tool_calls))),
);

export const MESSAGES: Kind<readonly ChatMessage[]> = kind(
  'chat messages, each with a role and content that are strings',
  (value) => listOf(MESSAGE).test(value) && value.length > 0,
);
