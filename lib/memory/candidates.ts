// Finds the temporaries that a list of kernels could free while they are idle, and compute again.
import type { Storage } from '../backend/storage';
import { usesByStorage, writesByStorage } from './uses';

export interface Work {
  /** Every storage that it touches, and those of them that it writes. */
  readonly uses: readonly Storage[];
  readonly writes: readonly Storage[];
}

export interface Workload<T extends Work> {
  readonly tasks: readonly T[];
  /** Whether it lives only while the tasks run. */
  readonly isTemporary: (storage: Storage) => boolean;
  /** Whether it outlives them, but holds nothing before they run. */
  readonly isResult: (storage: Storage) => boolean;
  /** A task's time in any unit, or Infinity if running it again might give other bits. */
  readonly costOf: (task: T) => number;
}

export interface Candidate {
  readonly storage: Storage;
  /** The place of the task that needs it again. */
  readonly resumed: number;
  /** For how many tasks before that it is unused. */
  readonly idle: number;
  /** The other temporaries that must be computed again first, since they are gone by then. */
  readonly intermediates: readonly Storage[];
  /** What those computations start from. */
  readonly inputs: readonly Storage[];
  readonly cost: number;
  /** Its bytes, less those of the inputs that must now be kept for it. */
  readonly saving: number;
}

/** In tasks. A temporary that is idle for less would hardly be freed before it came back. */
const LEAST_IDLE = 4;
/** In tasks. One that is idle for less is seldom so at the peak, and its saving counts for less. */
const LONG_IDLE = 128;
/** In tasks, for one temporary. The limit keeps the search linear in the size of the graph. */
const LONGEST_CHAIN = 32;

export class Candidates<T extends Work> {
  readonly all: readonly Candidate[];
  private readonly uses: Map<Storage, number[]>;
  private readonly writes: Map<Storage, number[]>;
  private readonly costs: readonly number[];

  constructor(private readonly workload: Workload<T>) {
    const { tasks, isTemporary, isResult, costOf } = workload;
    this.uses = usesByStorage(tasks);
    this.writes = writesByStorage(tasks);
    // A task can run again if all that it writes is new, and nothing else writes that.
    const isOwn = (storage: Storage, place: number): boolean =>
      (isTemporary(storage) || isResult(storage)) &&
      this.uses.get(storage)?.[0] === place &&
      this.writes.get(storage)?.length === 1;
    this.costs = tasks.map((task, place) =>
      task.writes.every((storage) => isOwn(storage, place)) ? costOf(task) : Infinity,
    );
    const found = [...new Set(tasks.flatMap(({ writes }) => writes.filter(isTemporary)))].flatMap(
      (storage) => this.candidateFor(storage) ?? [],
    );
    // The copy of an intermediate that was made in its own pause would be kept for the later use.
    const intermediates = new Set(found.flatMap((candidate) => candidate.intermediates));
    this.all = this.cheapestFirst(found.filter(({ storage }) => !intermediates.has(storage)));
  }

  /** By cost for each byte saved. A task's results share its cost, since one run gives them all. */
  private cheapestFirst(candidates: readonly Candidate[]): Candidate[] {
    const long = Math.min(LONG_IDLE, this.costs.length / 8);
    const savings = new Float64Array(this.costs.length);
    for (const { storage, saving, idle } of candidates)
      savings[this.producerOf(storage)] += saving * Math.min(idle / long, 1) ** 2;
    const priceOf = ({ storage, cost }: Candidate): number =>
      cost / savings[this.producerOf(storage)];
    return candidates.toSorted((a, b) => priceOf(a) - priceOf(b));
  }

  /** The place of the first task that writes a temporary. */
  producerOf(storage: Storage): number {
    return this.writes.get(storage)?.[0] ?? -1;
  }

  /** In tasks, from its first use to its last. */
  private lifeOf(storage: Storage): number {
    const places = this.uses.get(storage) ?? [];
    return places[places.length - 1] - places[0];
  }

  private isRepeatable(storage: Storage): boolean {
    return this.costs[this.producerOf(storage)] < Infinity;
  }

  /** For the longest time that the storage is idle. */
  private candidateFor(storage: Storage): Candidate | undefined {
    const places = this.uses.get(storage) ?? [];
    let [paused, resumed] = [0, 0];
    places.slice(1).forEach((next, i) => {
      if (next - places[i] > resumed - paused) [paused, resumed] = [places[i], next];
    });
    // One that every layer reads, such as a table of angles, is idle for little of its life.
    const idle = resumed - paused;
    if (idle < Math.max(LEAST_IDLE, this.lifeOf(storage) / 2)) return undefined;
    if (!this.isRepeatable(storage)) return undefined;

    const { tasks, isTemporary } = this.workload;
    const [intermediates, inputs] = [new Set<Storage>(), new Set<Storage>()];
    const chain = new Set([this.producerOf(storage)]);
    let [cost, saving] = [0, storage.bytes];
    for (const place of chain) {
      const { uses, writes } = tasks[place];
      cost += this.costs[place];
      for (const input of uses.filter((used) => !writes.includes(used))) {
        const lastUse = this.uses.get(input)?.at(-1) ?? place;
        const isGone = isTemporary(input) && lastUse < (paused + resumed) / 2;
        // A weight's gradient would bring back the activations that the backward pass has freed.
        if (isGone && this.lifeOf(input) > idle) return undefined;
        if (isGone && this.isRepeatable(input)) {
          intermediates.add(input);
          chain.add(this.producerOf(input));
          continue;
        }
        if (this.isWrittenBetween(input, place, resumed)) return undefined;
        if (isGone && !inputs.has(input)) saving -= input.bytes;
        inputs.add(input);
      }
      if (chain.size > LONGEST_CHAIN) return undefined;
    }
    if (saving <= 0) return undefined;
    return {
      storage,
      resumed,
      idle,
      intermediates: [...intermediates],
      inputs: [...inputs],
      cost,
      saving,
    };
  }

  private isWrittenBetween(storage: Storage, first: number, end: number): boolean {
    return (this.writes.get(storage) ?? []).some((place) => first < place && place < end);
  }
}
