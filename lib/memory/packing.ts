// Packs buffers with known lifetimes into one block of memory, in near-linear time.

export const ALIGNMENT = 512;

/**
 * How many runs of taken bytes all the searches for gaps may step over, shared equally, and the least
 * share. A buffer whose share runs out goes above all that is alive with it. With up to 4,096 buffers
 * none does.
 */
const [STEPS, LEAST_STEPS] = [2 ** 24, 64];

/** A buffer, the times between which it is alive, and the offset that `pack` gives it. */
export interface LiveRange {
  readonly bytes: number;
  /** It is alive at both times, which are whole numbers from 0. */
  readonly first: number;
  last: number;
  offset: number;
}

/** The first time at which the most bytes are alive. */
export function peakOf(ranges: readonly Omit<LiveRange, 'offset'>[]): number {
  const changes = new Float64Array(ranges.reduce((end, { last }) => Math.max(end, last + 2), 0));
  for (const { bytes, first, last } of ranges) {
    changes[first] += bytes;
    changes[last + 1] -= bytes;
  }
  let [peak, most, alive] = [0, 0, 0];
  changes.forEach((change, time) => {
    if ((alive += change) > most) [peak, most] = [time, alive];
  });
  return peak;
}

/** Taken bytes, as runs in order, with those that touch merged. */
class Runs {
  readonly starts: number[] = [];
  readonly ends: number[] = [];

  /** The first run that ends after `offset`. */
  after(offset: number): number {
    let [low, high] = [0, this.ends.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.ends[middle] > offset) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  add(start: number, end: number): void {
    const { starts, ends } = this;
    const first = this.after(start - 1);
    let next = first;
    for (; next < starts.length && starts[next] <= end; next++) {
      start = Math.min(start, starts[next]);
      end = Math.max(end, ends[next]);
    }
    if (next === first + 1) [starts[first], ends[first]] = [start, end];
    else {
      starts.splice(first, next - first, start);
      ends.splice(first, next - first, end);
    }
  }
}

/** A segment tree over time. Node 1 is all of it, and the halves of node n are 2n and 2n + 1. */
class Timeline {
  private readonly leaves: number;
  /** For each node, what is taken for all of its time, and what is taken for some. */
  private readonly throughout: (Runs | undefined)[];
  private readonly during: (Runs | undefined)[];

  constructor(times: number) {
    this.leaves = 2 ** Math.ceil(Math.log2(times));
    this.throughout = new Array<Runs>(2 * this.leaves);
    this.during = new Array<Runs>(2 * this.leaves);
  }

  /** Takes the lowest gap that is free for all of `range`, and gives its offset. */
  take(range: LiveRange, steps: number): number {
    const { within, across } = this.nodesOf(range);
    const taken = [...within.map((n) => this.during[n]), ...across.map((n) => this.throughout[n])];
    const bytes = Math.ceil(range.bytes / ALIGNMENT) * ALIGNMENT;
    const overlapping = taken.filter((runs) => runs !== undefined);
    const start = lowestGap(overlapping, bytes, steps);
    for (const n of within) (this.throughout[n] ??= new Runs()).add(start, start + bytes);
    for (const n of within.concat(across))
      (this.during[n] ??= new Runs()).add(start, start + bytes);
    return start;
  }

  /** The fewest nodes that make up its life, and those above its two ends. */
  private nodesOf({ first, last }: LiveRange): { within: number[]; across: number[] } {
    const [within, across]: number[][] = [[], []];
    const [left, right] = [this.leaves + first, this.leaves + last];
    for (let low = left, high = right + 1; low < high; low >>= 1, high >>= 1) {
      if (low & 1) within.push(low++);
      if (high & 1) within.push(--high);
    }
    for (let low = left >> 1, high = right >> 1; low > 0; low >>= 1, high >>= 1) {
      across.push(low);
      if (high !== low) across.push(high);
    }
    return { within, across };
  }
}

function lowestGap(taken: readonly Runs[], bytes: number, steps: number): number {
  let offset = 0;
  for (let i = 0, clear = 0; clear < taken.length;) {
    const { starts, ends } = taken[i];
    const run = taken[i].after(offset);
    if (run === starts.length || offset + bytes <= starts[run]) {
      clear += 1;
      i = (i + 1) % taken.length;
    } else if (steps-- > 0) {
      offset = ends[run];
      clear = 0;
    } else return Math.max(...taken.map(({ ends }) => ends[ends.length - 1]));
  }
  return offset;
}

/** Largest first, gives each the lowest offset that is free for its life. Returns the block's size. */
export function pack(
  ranges: readonly LiveRange[],
  steps = Math.max(STEPS / ranges.length, LEAST_STEPS),
): number {
  const timeline = new Timeline(ranges.reduce((times, { last }) => Math.max(times, last + 1), 1));
  let size = 0;
  for (const range of ranges.toSorted((a, b) => b.bytes - a.bytes)) {
    if (range.bytes > 0) range.offset = timeline.take(range, steps);
    size = Math.max(size, range.offset + range.bytes);
  }
  return size;
}
