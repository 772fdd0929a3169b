// Which of the cache's pages are in use, and which hold the keys and values of which prefixes.

/** A full page. Its `id` stands for its tokens and all before them, and is never used again. */
interface Entry {
  readonly id: number;
  readonly key: string;
  readonly page: number;
}

/** The ids of the empty prefix, for sequences before and past a model's `staleAfter`. */
export const ROOTS = { short: -1, long: -2 };

const keyOf = (before: number, tokens: readonly number[]): string => `${before} ${tokens.join()}`;

export class Pages {
  readonly #holders: Int32Array;
  /** Pages with nothing of use in them. */
  readonly #empty: number[];
  /** Pages with a prefix that no sequence holds, the least recently used first. */
  readonly #idle = new Set<number>();
  readonly #byKey = new Map<string, Entry>();
  readonly #byPage = new Map<number, Entry>();
  #ids = 0;

  constructor(readonly count: number) {
    this.#holders = new Int32Array(count);
    this.#empty = Array.from({ length: count }, (_, i) => count - 1 - i);
  }

  get free(): number {
    return this.#empty.length + this.#idle.size;
  }

  /** Gives a page to write to. One must be free. */
  take(): number {
    const [page] = this.#empty.length > 0 ? this.#empty.splice(-1) : this.#idle;
    if (this.#idle.delete(page)) {
      this.#byKey.delete((this.#byPage.get(page) as Entry).key);
      this.#byPage.delete(page);
    }
    this.#holders[page] = 1;
    return page;
  }

  /** Holds the page that has these tokens after the prefix `before`, if there is one. */
  share(before: number, tokens: readonly number[]): Entry | undefined {
    const entry = this.#byKey.get(keyOf(before, tokens));
    if (entry && this.#holders[entry.page]++ === 0) this.#idle.delete(entry.page);
    return entry;
  }

  /** Offers a full page to later sequences, and gives the id of the prefix that it ends. */
  publish(before: number, tokens: readonly number[], page: number): number {
    const key = keyOf(before, tokens);
    const known = this.#byKey.get(key);
    if (known) return known.id;
    const entry = { id: this.#ids++, key, page };
    this.#byKey.set(key, entry);
    this.#byPage.set(page, entry);
    return entry.id;
  }

  /** A sequence's last pages are the first to be taken again, since each needs those before it. */
  release(pages: readonly number[]): void {
    for (const page of pages.toReversed()) {
      if (--this.#holders[page] > 0) continue;
      if (this.#byPage.has(page)) this.#idle.add(page);
      else this.#empty.push(page);
    }
  }

  forgetPrefixes(): void {
    for (const page of this.#idle) this.#empty.push(page);
    for (const index of [this.#idle, this.#byKey, this.#byPage]) index.clear();
  }
}
