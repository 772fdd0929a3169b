// Runs a causal model over a cache in pages, which sequences take from one pool as they grow.
// Sequences that start alike share the full pages of that prefix, which are never written again.
import * as ft from '../..';
import { windowOf, type Attend } from '../blocks/attention';
import type { CausalModel } from '../blocks/decoder';
import { Pages, ROOTS } from './pages';
import type { Batch, Result, Runner, Sequence, Unread } from './runner';
import { columnOf, lastTokensOf, lengthOf, tableOf } from './upload';

export interface CacheOptions {
  /** How many tokens the cache holds, for all requests together. */
  cacheTokens?: number;
  /** Tokens in a page: 16 by default. */
  pageSize?: number;
  /** The most tokens of prompts in one step: 512 by default, and 64 on the CPU. */
  prefillTokens?: number;
  /**
   * Whether a prompt reuses the pages of earlier ones that start like it: true by default. A client
   * can then tell from an answer's speed how another's prompt started.
   */
  sharePrefixes?: boolean;
}

const USUAL_CACHE_BYTES = 2 ** 30;
const LEAST_CACHE_TOKENS = 8192;

interface Held {
  readonly pages: number[];
  /** How many of the sequence's tokens are in them. */
  computed: number;
  /** Whether they were computed for a sequence past the model's `staleAfter`. */
  readonly isLong: boolean;
  /** How many of the pages are known as a prefix. */
  published: number;
  /** That prefix's id, unless its pages are not to be shared. */
  prefix: number | undefined;
}

/** One call of the model. `filled` is how many tokens each row has in the cache before `ids`. */
type Inputs = Record<'ids' | 'filled' | 'lengths' | 'blockTable', ft.Tensor>;

export class PagedRunner implements Runner {
  readonly maxLength: number;
  readonly #pageSize: number;
  readonly #prefillTokens: number;
  readonly #sharesPrefixes: boolean;
  readonly #pages: Pages;
  readonly #held = new Map<Sequence, Held>();
  readonly #decode: (inputs: Inputs) => ft.Tensor;
  /** Each layer's keys and values, `[pages, pageSize, kvHeads, headDim]`. They are made at first use. */
  #pool: ft.Tensor[][] = [];
  /** The versions of the weights that the shared pages were computed with. */
  #weights = '';

  constructor(
    private readonly model: CausalModel,
    maxBatchSize: number,
    options: CacheOptions,
  ) {
    const { cacheTokens, pageSize = 16, sharePrefixes = true } = options;
    const { layers, kvHeads, headDim, valueDim = headDim } = model.cacheShape;
    const tokenBytes =
      layers * kvHeads * (headDim + valueDim) * (model.dtype === 'float32' ? 4 : 2);
    const usual = Math.min(
      maxBatchSize * model.contextLength,
      Math.max(USUAL_CACHE_BYTES / tokenBytes, LEAST_CACHE_TOKENS),
    );
    this.#pageSize = pageSize;
    this.#pages = new Pages(Math.ceil((cacheTokens ?? usual) / pageSize));
    this.#prefillTokens = options.prefillTokens ?? (model.device === 'cpu' ? 64 : 512);
    this.#sharesPrefixes = sharePrefixes;
    this.maxLength = Math.min(model.contextLength, this.#pages.count * pageSize);
    this.#decode = model.compiled((inputs: Inputs) => this.#forward(inputs));
  }

  get heldTokens(): number {
    return (this.#pages.count - this.#pages.free) * this.#pageSize;
  }

  /**
   * Prompts run in chunks, each by itself, and sequences that lack one token as one compiled batch.
   * The oldest get pages first. They take those of the newest, which are computed again later.
   */
  step<S extends Sequence>({ sequences, paused, unread }: Batch<S>): Result<S>[] {
    const { device } = this.model;
    this.#preparePool();
    if (sequences.some((sequence) => !this.#held.has(sequence))) this.#checkWeights();
    const [results, decoding]: [Result<S>[], S[]] = [[], []];
    let budget = this.#prefillTokens;
    for (let i = 0, end = sequences.length; i < end; i++) {
      const sequence = sequences[i];
      if (paused.has(sequence)) continue;
      const length = lengthOf(sequence, unread);
      const held = this.#hold(sequence, length);
      const lacking = length - held.computed;
      if (lacking > 1 && (budget === 0 || length > sequence.tokens.length)) continue;

      const wanted = Math.ceil(length / this.#pageSize) - held.pages.length;
      while (wanted > this.#pages.free && end > i + 1) this.release(sequences[--end]);
      if (wanted > this.#pages.free) break;
      for (let page = 0; page < wanted; page++) held.pages.push(this.#pages.take());

      if (lacking === 1) decoding.push(sequence);
      else {
        const chunk = sequence.tokens.slice(held.computed, held.computed + budget);
        budget -= chunk.length;
        const ids = ft.tensor([chunk], { dtype: 'int32', device });
        const logits = this.#forward(this.#advance([sequence], ids));
        if (held.computed === length) results.push({ sequences: [sequence], logits });
      }
    }
    if (decoding.length > 0) {
      const inputs = this.#advance(decoding, lastTokensOf(decoding, unread, device), unread);
      results.push({ sequences: decoding, logits: this.#decode(inputs) });
    }
    return results;
  }

  release(sequence: Sequence): void {
    this.#pages.release(this.#held.get(sequence)?.pages ?? []);
    this.#held.delete(sequence);
  }

  dispose(): void {
    for (const tensor of this.#pool.flat()) tensor.dispose();
    this.#pool = [];
    for (const sequence of this.#held.keys()) this.release(sequence);
    this.#pages.forgetPrefixes();
  }

  /** Open sequences go on from their own pages after the weights change, and no new one gets those. */
  #checkWeights(): void {
    if (!this.#sharesPrefixes) return;
    const tensors = [...this.model.namedParameters(), ...this.model.namedBuffers()];
    const weights = tensors.map(([, { version }]) => version).join();
    if (weights === this.#weights) return;
    this.#weights = weights;
    this.#pages.forgetPrefixes();
    for (const held of this.#held.values()) held.prefix = undefined;
  }

  /** Gives what a sequence has, with any pages that others have computed for it. */
  #hold(sequence: Sequence, length: number): Held {
    const isLong = length > (this.model.cacheShape.staleAfter ?? Infinity);
    let held = this.#held.get(sequence);
    if (held?.isLong !== isLong) {
      this.release(sequence);
      const prefix = this.#sharesPrefixes ? ROOTS[isLong ? 'long' : 'short'] : undefined;
      this.#held.set(sequence, (held = { pages: [], computed: 0, isLong, published: 0, prefix }));
    }
    // The last token is always computed, for its logits.
    const shareable = Math.floor((sequence.tokens.length - 1) / this.#pageSize);
    while (
      held.prefix !== undefined &&
      held.published === held.pages.length &&
      held.published < shareable
    ) {
      const shared = this.#pages.share(held.prefix, this.#tokensIn(sequence, held.published));
      if (!shared) break;
      held.prefix = shared.id;
      held.published = held.pages.push(shared.page);
      held.computed += this.#pageSize;
      if (length === sequence.promptLength) sequence.cachedTokens = held.computed;
    }
    return held;
  }

  #tokensIn({ tokens }: Sequence, page: number): number[] {
    return tokens.slice(page * this.#pageSize, (page + 1) * this.#pageSize);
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
        ft.empty([this.#pages.count, this.#pageSize, kvHeads, dim], { device, dtype }),
      ),
    );
    this.#pool = pool.map((pair) => pair.map((tensor) => ft.keep(tensor)));
  }

  /** Gives the inputs for the sequences' next tokens, `ids`, and counts those as computed. */
  #advance(sequences: readonly Sequence[], ids: ft.Tensor, unread?: Unread): Inputs {
    const { device, shape } = ids;
    const held = sequences.map((sequence) => this.#held.get(sequence) as Held);
    const inputs = {
      ids,
      filled: ft.tensor(
        held.map(({ computed }) => computed),
        { dtype: 'int32', device },
      ),
      lengths: columnOf(
        sequences.map((sequence) => lengthOf(sequence, unread)),
        'int32',
        device,
      ),
      blockTable: tableOf(
        held.map(({ pages }) => pages),
        device,
      ),
    };
    held.forEach((entry, i) => {
      entry.computed += shape[1];
      this.#publish(sequences[i], entry);
    });
    return inputs;
  }

  #publish(sequence: Sequence, held: Held): void {
    const full = Math.floor(Math.min(held.computed, sequence.tokens.length) / this.#pageSize);
    for (; held.prefix !== undefined && held.published < full; held.published++) {
      const tokens = this.#tokensIn(sequence, held.published);
      held.prefix = this.#pages.publish(held.prefix, tokens, held.pages[held.published]);
    }
  }

  #forward(inputs: Inputs): ft.Tensor {
    return ft.scope(() => this.#logits(inputs));
  }

  #logits({ ids, filled, lengths, blockTable }: Inputs): ft.Tensor {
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
