// Which blocks of scores each rank of a ring computes.
//
// Under a causal mask the last rank's queries see n times as many keys as the first one's. So ranks r
// and n - 1 - r trade the second halves of their shards. Each then has an early chunk and a late one,
// and every rank has the same work at every step.
import type { Problem } from '../problem';

/** Consecutive positions: where they are in a rank's tensor, and in the whole sequence. */
export interface Chunk {
  readonly start: number;
  readonly length: number;
  readonly position: number;
}

/** Some queries against some keys. `window` is about a diagonal that starts at the first of both. */
export interface Block {
  readonly rows: Chunk;
  readonly columns: Chunk;
  readonly window: readonly [number, number];
}

export const firstHalfOf = (length: number): number => Math.ceil(length / 2);

function without(count: number, { start, length, position }: Chunk): Chunk {
  return { start: start + count, length: length - count, position: position + count };
}

export class Schedule {
  /** Whether the ranks trade halves. With no mask their work is equal as it is. */
  readonly isBalanced: boolean;
  /** Key minus query, on the whole sequences' diagonal. */
  readonly diagonal: number;
  /** A query sees a key where `lowest <= key - query <= highest`. */
  private readonly lowest: number;
  private readonly highest: number;

  /** `queries` and `keys` are the lengths of one shard. */
  constructor(
    private readonly size: number,
    private readonly queries: number,
    private readonly keys: number,
    mask: Pick<Problem, 'causal' | 'window' | 'topLeft' | 'maskMod'>,
  ) {
    const { causal, window = [-1, -1], topLeft, maskMod } = mask;
    const [left, right] = window.map((side) => (side < 0 ? Infinity : side));
    this.diagonal = topLeft || causal === 'top-left' ? 0 : size * (keys - queries);
    this.lowest = this.diagonal - left;
    this.highest = this.diagonal + (causal ? 0 : right);
    this.isBalanced = Boolean(causal || maskMod || Math.min(left, right) < Infinity);
  }

  /** Those of the queries of the rank at `place`, against the keys that started at `owner`. */
  blocksOf(place: number, owner: number): Block[] {
    return this.chunksOf(place, this.queries).flatMap((rows) =>
      this.chunksOf(owner, this.keys).flatMap((columns) => this.visible(rows, columns) ?? []),
    );
  }

  private chunksOf(place: number, length: number): Chunk[] {
    const own = { start: 0, length, position: place * length };
    if (!this.isBalanced) return [own];
    const half = firstHalfOf(length);
    const partners = { start: 0, length, position: (this.size - 1 - place) * length };
    return [{ ...own, length: half }, without(half, partners)];
  }

  /** Leaves out the first rows or columns that the band misses, so that it starts at the corner. */
  private visible(allRows: Chunk, allColumns: Chunk): Block | undefined {
    const corner = allColumns.position - allRows.position;
    const rows = without(Math.max(corner - this.highest, 0), allRows);
    const columns = without(Math.max(this.lowest - corner, 0), allColumns);
    if (rows.length <= 0 || columns.length <= 0) return undefined;
    const diagonal = columns.position - rows.position;
    const [left, right] = [diagonal - this.lowest, this.highest - diagonal];
    const window = [left < rows.length ? left : -1, right < columns.length ? right : -1] as const;
    return { rows, columns, window };
  }
}
