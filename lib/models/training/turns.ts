// Finds the assistant's turns in a chat that a template has laid out.
import type { ChatMessage } from '../messages';
import type { ChatOptions, Tokenizer } from '../tokenizer';

/** Stands in for a turn's content, to show where the template puts it. */
const MARK = '\ue000content\ue000';

/** A `weight` of 0 keeps a turn as context only. */
export const isLearnedTurn = ({ role, weight }: ChatMessage): boolean =>
  role === 'assistant' && Number(weight ?? 1) !== 0;

/**
 * The chat's text, and the `[start, end]` of each assistant's turn from message `first` on. A turn
 * runs from the end of its header through the token that closes it.
 */
export function assistantSpans(
  tokenizer: Tokenizer,
  messages: readonly ChatMessage[],
  first: number,
  options: ChatOptions,
): { text: string; spans: [number, number][] } {
  const render = (some: readonly ChatMessage[], addGenerationPrompt = false): string =>
    tokenizer.applyChatTemplate(some, { ...options, addGenerationPrompt, tokenize: false });
  const text = render(messages);

  /** For templates that lay a turn out differently once others follow it. */
  const byMark = (index: number): [number, number] => {
    const marked = render(messages.with(index, { role: 'assistant', content: MARK }));
    const [before, after] = marked.split(MARK) as [string, string?];
    if (after === undefined || !text.startsWith(before) || !text.endsWith(after))
      throw new Error(`the chat template does not show where message ${index + 1} starts and ends`);
    const rest = after.trimStart();
    const closer = tokenizer.addedTokens.find((token) => rest.startsWith(token));
    return [before.length, text.length - (closer ? rest.length - closer.length : after.length)];
  };

  const spans = messages.flatMap((message, index): [number, number][] => {
    if (!isLearnedTurn(message) || index < first) return [];
    const [before, through] = [
      index > 0 ? render(messages.slice(0, index), true) : '',
      render(messages.slice(0, index + 1)),
    ];
    const isPlain =
      index > 0 &&
      before.length < through.length &&
      through.startsWith(before) &&
      text.startsWith(through);
    // A template may ignore `add_generation_prompt`, and its header would then count as part of the turn.
    const hasHeader = isPlain && before !== render(messages.slice(0, index));
    return [hasHeader ? [before.length, through.trimEnd().length] : byMark(index)];
  });
  return { text, spans };
}
