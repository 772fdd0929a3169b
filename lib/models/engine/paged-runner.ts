// Chooses each step's tokens, and gives sequences pages from one pool as they grow.
// Sequences that start alike share the full pages of that prefix, which are never written again.
import type { CausalModel } from '../blocks/decoder';
import { endsSequence, PagedModel, type Chunk } from './paged-model';
import { Pages, ROOTS } from './pages';
import {
  lastTokenOf,
  lengthOf,
  type Batch,
  type Result,
  type Runner,
  type Sequence,
  type Unread,
} from './runner';

export interface CacheOptions {
  /** How many tokens the cache holds, for all requests together. */
  cacheTokens?: number;
  /** Tokens in a page: 16 by default. */
  pageSize?: number;
  /** The most tokens of prompts in one step: 2,048 by default, and 64 on the CPU. */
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

export class PagedRunner implements Runner {
  readonly maxLength: number;
  readonly #pageSize: number;
  readonly #prefillTokens: number;
  readonly #sharesPrefixes: boolean;
  readonly #pages: Pages;
  readonly #held = new Map<Sequence, Held>();
  /** Made at first use. */
  #paged: PagedModel | undefined;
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
    this.#prefillTokens = options.prefillTokens ?? (model.device === 'cpu' ? 64 : 2048);
    this.#sharesPrefixes = sharePrefixes;
    this.maxLength = Math.min(model.contextLength, this.#pages.count * pageSize);
  }

  get heldTokens(): number {
    return (this.#pages.count - this.#pages.free) * this.#pageSize;
  }

  /**
   * Prompts run in chunks, beside the sequences that lack one token. The oldest get pages first. They
   * take those of the newest, which are computed again later.
   */
  step<S extends Sequence>({ sequences, paused, unread, drawn }: Batch<S>): Result<S> | undefined {
    if (this.#paged?.isCurrent === false) this.dispose();
    this.#paged ??= new PagedModel(this.model, this.#pages.count, this.#pageSize);
    if (sequences.some((sequence) => !this.#held.has(sequence))) this.#checkWeights();
    const [decoded, prompts]: (Chunk & { sequence: S })[][] = [[], []];
    let budget = this.#promptBudget(
      sequences.filter((s) => !paused.has(s)),
      unread,
    );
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

      const { pages, computed: start } = held;
      const ids =
        lacking > 1
          ? sequence.tokens.slice(start, start + budget)
          : [lastTokenOf(sequence, unread)];
      if (lacking > 1) budget -= ids.length;
      (lacking > 1 ? prompts : decoded).push({ sequence, pages, start, ids, length });
      held.computed += ids.length;
      this.#publish(sequence, held);
    }
    if (decoded.length + prompts.length === 0) return undefined;
    const logits = this.#paged.logits(decoded, prompts, drawn);
    const ended = [...decoded, ...prompts].filter(endsSequence).map(({ sequence }) => sequence);
    return { sequences: ended, logits };
  }

  release(sequence: Sequence): void {
    this.#pages.release(this.#held.get(sequence)?.pages ?? []);
    this.#held.delete(sequence);
  }

  dispose(): void {
    this.#paged?.dispose();
    this.#paged = undefined;
    for (const sequence of this.#held.keys()) this.release(sequence);
    this.#pages.forgetPrefixes();
  }

  /** The decoded tokens take up to half of it, so that full steps fill the products' tiles alike. */
  #promptBudget(running: readonly Sequence[], unread?: Unread): number {
    const decoded = running.filter(
      (sequence) => this.#held.get(sequence)?.computed === lengthOf(sequence, unread) - 1,
    );
    return this.#prefillTokens - Math.min(decoded.length, this.#prefillTokens >> 1);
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

  #publish(sequence: Sequence, held: Held): void {
    const full = Math.floor(Math.min(held.computed, sequence.tokens.length) / this.#pageSize);
    for (; held.prefix !== undefined && held.published < full; held.published++) {
      const tokens = this.#tokensIn(sequence, held.published);
      held.prefix = this.#pages.publish(held.prefix, tokens, held.pages[held.published]);
    }
  }
}
