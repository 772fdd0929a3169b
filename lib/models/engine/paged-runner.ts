// Runs a causal model over a cache in pages, which sequences take from one pool as they grow.
import * as ft from '../..';
import { windowOf, type Attend } from '../blocks/attention';
import type { CausalModel } from '../blocks/decoder';
import type { Result, Runner, Sequence } from './runner';

export interface CacheOptions {
  /** How many tokens the cache holds, for all requests together. */
  cacheTokens?: number;
  /** Tokens in a page: 16 by default. */
  pageSize?: number;
  /** The most tokens of prompts in one step: 512 by default, and 64 on the CPU. */
  prefillTokens?: number;
}

const USUAL_CACHE_BYTES = 2 ** 30;
const LEAST_CACHE_TOKENS = 8192;

interface Held {
  readonly pages: number[];
  /** How many of the sequence's tokens are in them. */
  computed: number;
  /** Whether they were computed for a sequence past the model's `staleAfter`. */
  isLong: boolean;
}

/** One call of the model. `filled` is how many tokens each row has in the cache before `ids`. */
type Inputs = Record<'ids' | 'filled' | 'lengths' | 'blockTable', ft.Tensor>;

export class PagedRunner implements Runner {
  readonly maxLength: number;
  readonly #pageSize: number;
  readonly #pageCount: number;
  readonly #prefillTokens: number;
  readonly #free: number[];
  readonly #held = new Map<Sequence, Held>();
  readonly #decode: (inputs: Inputs) => ft.Tensor;
  /** Each layer's keys and values, `[pages, pageSize, kvHeads, headDim]`. They are made at first use. */
  #pool: ft.Tensor[][] = [];

  constructor(
    private readonly model: CausalModel,
    maxBatchSize: number,
    { cacheTokens, pageSize = 16, prefillTokens = model.device === 'cpu' ? 64 : 512 }: CacheOptions,
  ) {
    const { layers, kvHeads, headDim, valueDim = headDim } = model.cacheShape;
    const tokenBytes =
      layers * kvHeads * (headDim + valueDim) * (model.dtype === 'float32' ? 4 : 2);
    const usual = Math.min(
      maxBatchSize * model.contextLength,
      Math.max(USUAL_CACHE_BYTES / tokenBytes, LEAST_CACHE_TOKENS),
    );
    this.#pageSize = pageSize;
    this.#pageCount = Math.ceil((cacheTokens ?? usual) / pageSize);
    this.#prefillTokens = prefillTokens;
    this.#free = Array.from({ length: this.#pageCount }, (_, i) => this.#pageCount - 1 - i);
    this.maxLength = Math.min(model.contextLength, this.#pageCount * pageSize);
    this.#decode = model.compiled((inputs: Inputs) => this.#forward(inputs));
  }

  get heldTokens(): number {
    return (this.#pageCount - this.#free.length) * this.#pageSize;
  }

  /** Sequences that lack one token run as one compiled batch. Prompts run in chunks, each by itself. */
  step<S extends Sequence>(sequences: readonly S[]): Result<S>[] {
    this.#preparePool();
    const running = this.#admit(sequences);
    const lacking = (sequence: S): number => sequence.tokens.length - this.#of(sequence).computed;
    const [decoding, prompts] = [
      running.filter((s) => lacking(s) === 1),
      running.filter((s) => lacking(s) > 1),
    ];
    const results: Result<S>[] = [];
    if (decoding.length > 0)
      results.push({ sequences: decoding, logits: this.#decode(this.#advance(decoding, 1)) });
    let budget = this.#prefillTokens;
    for (const sequence of prompts) {
      const count = Math.min(lacking(sequence), budget);
      if (count === 0) break;
      budget -= count;
      const logits = this.#forward(this.#advance([sequence], count));
      if (lacking(sequence) === 0) results.push({ sequences: [sequence], logits });
    }
    return results;
  }

  release(sequence: Sequence): void {
    for (const page of this.#held.get(sequence)?.pages ?? []) this.#free.push(page);
    this.#held.delete(sequence);
  }

  dispose(): void {
    for (const tensor of this.#pool.flat()) tensor.dispose();
    this.#pool = [];
    for (const held of this.#held.values()) held.computed = 0;
  }

  #of(sequence: Sequence): Held {
    return this.#held.get(sequence) as Held;
  }

  /** Gives pages to the oldest first. They take those of the newest, which are computed again later. */
  #admit<S extends Sequence>(sequences: readonly S[]): S[] {
    let end = sequences.length;
    for (let i = 0; i < end; i++) {
      const sequence = sequences[i];
      const held = this.#held.get(sequence) ?? { pages: [], computed: 0, isLong: false };
      const wanted = Math.ceil(sequence.tokens.length / this.#pageSize) - held.pages.length;
      while (wanted > this.#free.length && end > i + 1) this.release(sequences[--end]);
      if (wanted > this.#free.length) return sequences.slice(0, i);
      for (let page = 0; page < wanted; page++) held.pages.push(this.#free.pop() as number);
      const isLong = sequence.tokens.length > (this.model.cacheShape.staleAfter ?? Infinity);
      if (isLong !== held.isLong) [held.computed, held.isLong] = [0, isLong];
      this.#held.set(sequence, held);
    }
    return sequences.slice(0, end);
  }

  /** The pool follows a model that has been moved or converted. */
  #preparePool(): void {
    const { device, dtype, cacheShape } = this.model;
    const first = this.#pool.at(0)?.[0];
    if (first?.device === device && first.dtype === dtype) return;
    this.dispose();
    const { layers, kvHeads, headDim, valueDim = headDim } = cacheShape;
    const pool = Array.from({ length: layers }, () =>
      [headDim, valueDim].map((dim) =>
        ft.empty([this.#pageCount, this.#pageSize, kvHeads, dim], { device, dtype }),
      ),
    );
    this.#pool = pool.map((pair) => pair.map((tensor) => ft.keep(tensor)));
  }

  /** Gives the inputs for each sequence's next `count` tokens, and counts those as computed. */
  #advance(sequences: readonly Sequence[], count: number): Inputs {
    const held = sequences.map((sequence) => this.#of(sequence));
    const ints = (data: number[] | number[][]): ft.Tensor =>
      ft.tensor(data, { dtype: 'int32', device: this.model.device });
    // The table's width grows by powers of 4, since each one needs a trace.
    let width = 16;
    while (held.some(({ pages }) => pages.length > width)) width *= 4;
    const inputs = {
      ids: ints(
        sequences.map(({ tokens }, i) => tokens.slice(held[i].computed, held[i].computed + count)),
      ),
      filled: ints(held.map(({ computed }) => computed)),
      lengths: ints(sequences.map(({ tokens }) => [tokens.length])),
      blockTable: ints(
        held.map(({ pages }) => Array.from({ length: width }, (_, i) => pages[i] ?? 0)),
      ),
    };
    for (const entry of held) entry.computed += count;
    return inputs;
  }

  #forward({ ids, filled, lengths, blockTable }: Inputs): ft.Tensor {
    const [rows, count] = ids.shape;
    const range = (length: number): ft.Tensor => ft.arange(length, { device: ids.device });
    const attention =
      (layer: number): Attend =>
      (q, k, v, scoring) => {
        const [keys, values] = this.#pool[layer];
        const { scale: softmaxScale, softcap, sinks } = scoring;
        return ft.flashAttnWithKvcache(q, keys, values, {
          k,
          v,
          blockTable,
          cacheSeqlens: filled,
          causal: true,
          windowSize: windowOf(scoring),
          softmaxScale,
          softcap,
          sinks,
        });
      };
    const positions = filled.unsqueeze(1).add(range(count));
    const logitsAt = range(rows)
      .mul(count)
      .add(count - 1);
    return this.model.run(ids, { positions, lengths, logitsAt, attention }).to('float32');
  }
}
