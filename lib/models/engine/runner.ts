import type * as ft from '../..';

/** One answer's tokens, as a runner sees them. */
export interface Sequence {
  /** The prompt, and then the answer so far. */
  readonly tokens: readonly number[];
  readonly promptLength: number;
}

/** Float32 logits `[sequences, vocabulary]`, for each one's next token. */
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
  /** Queues one step's work. The sequences are oldest first, and some of them may get no result yet. */
  step<S extends Sequence>(sequences: readonly S[]): Result<S>[];
  release(sequence: Sequence): void;
  /** Frees its memory. */
  dispose(): void;
}
