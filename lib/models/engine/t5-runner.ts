// Runs T5, one sequence at a time: its bias on the scores is not among a paged cache's options.
import * as ft from '../..';
import type { KeysAndValues, T5 } from '../families/t5';
import type { Batch, Result, Runner, Sequence } from './runner';

interface Held {
  readonly source: KeysAndValues[];
  readonly past: KeysAndValues[];
}

const kept = ([k, v]: KeysAndValues): KeysAndValues => [ft.keep(k), ft.keep(v)];
const drop = (pair?: KeysAndValues): void => pair?.forEach((tensor) => tensor.dispose());

export class T5Runner implements Runner {
  readonly maxLength: number;
  readonly #held = new Map<Sequence, Held>();

  constructor(private readonly model: T5) {
    this.maxLength = model.contextLength;
  }

  get heldTokens(): number {
    return [...this.#held.keys()].reduce((sum, { tokens }) => sum + tokens.length, 0);
  }

  step<S extends Sequence>({ sequences, paused }: Batch<S>): Result<S> {
    const running = sequences.filter((sequence) => !paused.has(sequence));
    const logits = running.map((sequence) => ft.scope(() => this.#advance(sequence)));
    return { sequences: running, logits: ft.cat(logits) };
  }

  release(sequence: Sequence): void {
    const { source = [], past = [] } = this.#held.get(sequence) ?? {};
    for (const pair of [...source, ...past]) drop(pair);
    this.#held.delete(sequence);
  }

  dispose(): void {
    for (const sequence of this.#held.keys()) this.release(sequence);
  }

  #advance(sequence: Sequence): ft.Tensor {
    const { model } = this;
    const { tokens, promptLength } = sequence;
    const row = (ids: readonly number[]): ft.Tensor =>
      ft.tensor([[...ids]], { dtype: 'int32', device: model.device });
    const held = this.#held.get(sequence) ?? {
      source: model.encode(row(tokens)).map(kept),
      past: [],
    };
    this.#held.set(sequence, held);
    const extend = (layer: number, fresh: KeysAndValues): KeysAndValues => {
      const old = held.past.at(layer);
      held.past[layer] = kept(
        old ? [ft.cat([old[0], fresh[0]], 1), ft.cat([old[1], fresh[1]], 1)] : fresh,
      );
      drop(old);
      return held.past[layer];
    };
    const length = tokens.length - promptLength;
    const latest = row(length === 0 ? [model.startToken] : tokens.slice(-1));
    return model
      .decode(latest, { source: held.source, past: { length, extend } })
      .select(1, 0)
      .to('float32');
  }
}
