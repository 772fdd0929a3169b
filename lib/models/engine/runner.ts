import * as ft from '../..';

/** One answer's tokens, as a runner sees them. */
export interface Sequence {
  /** The prompt, and then the answer as far as the host has read it. */
  readonly tokens: readonly number[];
  readonly promptLength: number;
  /** How many of the prompt's tokens were found in the cache. */
  cachedTokens: number;
}

/** The rows of the last step's tokens, which are still on the device. */
export type Unread = ReadonlyMap<Sequence, number>;

/** With the token that the host has yet to read. */
export const lengthOf = (sequence: Sequence, unread?: Unread): number =>
  sequence.tokens.length + (unread?.has(sequence) ? 1 : 0);

/** Where only the device has it, the complement of its row among the drawn tokens. */
export function lastTokenOf(sequence: Sequence, unread?: Unread): number {
  const row = unread?.get(sequence);
  return row === undefined ? sequence.tokens[sequence.tokens.length - 1] : ~row;
}

/** Replaces such complements by their tokens. */
export const withUnread = (ids: ft.Tensor, drawn: ft.Tensor): ft.Tensor =>
  ft.where(ids.lt(0), drawn.at(ids.bitwiseNot().maximum(0)), ids);

export interface Batch<S> {
  /** Oldest first. */
  readonly sequences: readonly S[];
  /** Those of them that sit this step out, and keep their place. */
  readonly paused: ReadonlySet<S>;
  readonly unread?: Unread;
  /** int32, with the last step's tokens first. It is the same tensor at each step. */
  readonly drawn: ft.Tensor;
}

/** Float32 logits, with a row for each sequence's next token, and perhaps more that mean nothing. */
export interface Result<S> {
  readonly sequences: readonly S[];
  readonly logits: ft.Tensor;
}

/** Runs a model on sequences, and keeps what it has computed of each. */
export interface Runner {
  /** The most tokens in a sequence. */
  readonly maxLength: number;
  /** How many tokens' keys and values it has room set aside for. */
  readonly heldTokens: number;
  /** Queues one step's work. Some or all of the sequences may get no result yet. */
  step<S extends Sequence>(batch: Batch<S>): Result<S> | undefined;
  release(sequence: Sequence): void;
  /** Frees its memory, and with it all that it has computed. */
  dispose(): void;
}
