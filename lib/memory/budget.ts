// Brings a list of kernels within a budget of memory, by running some of them a second time. Each runs
// on the same values as before, so no result changes by a bit.
import type { Storage } from '../backend/storage';
import { Candidates, type Candidate, type Work, type Workload } from './candidates';

export interface Rewritable<T extends Work> extends Workload<T> {
  /** A new temporary of the same size. */
  readonly another: (storage: Storage) => Storage;
  /** The same task on other storages. */
  readonly redirected: (task: T, replace: (storage: Storage) => Storage) => T;
  /** The memory that the temporaries of these tasks need. */
  readonly bytesOf: (tasks: readonly T[]) => number;
}

export interface Schedule<T> {
  readonly tasks: readonly T[];
  readonly bytes: number;
  /** Of the tasks that were added. */
  readonly cost: number;
}

/** The limits that are tried on a cluster's bytes, as shares of all that could be freed. */
const CLUSTER_SHARES = [1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64];

/**
 * Freed temporaries that are computed from each other form a cluster, and come back all at once. This
 * leaves out each candidate that would take a cluster past `limit` bytes. In a deep model those are
 * the inputs of every few layers.
 */
function inClustersUpTo(candidates: readonly Candidate[], limit: number): Candidate[] {
  interface Cluster {
    bytes: number;
    joined?: Cluster;
  }
  const clusters = new Map<Storage, Cluster>();
  const rootOf = (cluster: Cluster): Cluster =>
    cluster.joined ? (cluster.joined = rootOf(cluster.joined)) : cluster;
  /** For each storage, the chosen candidates that are computed from it. */
  const dependents = new Map<Storage, Storage[]>();

  return candidates.filter(({ storage, intermediates, inputs }) => {
    const own = [storage, ...intermediates];
    const near = [...own, ...inputs, ...own.flatMap((each) => dependents.get(each) ?? [])];
    const roots = new Set(near.flatMap((each) => clusters.get(each) ?? []).map(rootOf));
    const parts = [...roots, ...own.filter((each) => !clusters.has(each))];
    const cluster = { bytes: parts.reduce((sum, { bytes }) => sum + bytes, 0) };
    if (cluster.bytes > limit) return false;
    for (const root of roots) root.joined = cluster;
    for (const each of own) clusters.set(each, cluster);
    for (const input of inputs) {
      if (!dependents.has(input)) dependents.set(input, []);
      dependents.get(input)?.push(storage);
    }
    return true;
  });
}

/** The tasks, with each chosen temporary computed again just before it is first needed again. */
function scheduleWith<T extends Work>(
  workload: Rewritable<T>,
  candidates: Candidates<T>,
  chosen: readonly Candidate[],
): Schedule<T> {
  const resumptions = new Map(chosen.map(({ storage, resumed }) => [storage, resumed]));
  const freed = new Set(
    chosen.flatMap(({ storage, intermediates }) => [storage, ...intermediates]),
  );
  const copies = new Map<Storage, Storage>();
  const tasks: T[] = [];
  let cost = 0;

  /** Runs the tasks that `wanted` needs again, in their first order. */
  function recompute(wanted: readonly Storage[]): void {
    const producersOf = (storages: readonly Storage[]): number[] =>
      storages
        .filter((each) => freed.has(each) && !copies.has(each))
        .map((each) => candidates.producerOf(each));
    const places = new Set(producersOf(wanted));
    for (const place of places)
      for (const earlier of producersOf(workload.tasks[place].uses)) places.add(earlier);
    for (const place of [...places].sort((a, b) => a - b)) {
      const task = workload.tasks[place];
      for (const storage of task.writes) copies.set(storage, workload.another(storage));
      const isCopied = (each: Storage): boolean => freed.has(each) || task.writes.includes(each);
      tasks.push(workload.redirected(task, (each) => (isCopied(each) && copies.get(each)) || each));
      cost += workload.costOf(task);
    }
  }

  workload.tasks.forEach((task, place) => {
    const back = task.uses.filter((storage) => (resumptions.get(storage) ?? Infinity) <= place);
    if (back.length === 0) return void tasks.push(task);
    recompute(back);
    tasks.push(
      workload.redirected(task, (each) => (back.includes(each) && copies.get(each)) || each),
    );
  });
  return { tasks, bytes: workload.bytesOf(tasks), cost };
}

/** The cheapest schedule that it finds within `budget` bytes or, if it finds none, the smallest. */
export function withinBudget<T extends Work>(workload: Rewritable<T>, budget: number): Schedule<T> {
  const plain = { tasks: workload.tasks, bytes: workload.bytesOf(workload.tasks), cost: 0 };
  if (plain.bytes <= budget) return plain;
  const candidates = new Candidates(workload);
  const total = candidates.all.reduce((sum, { storage }) => sum + storage.bytes, 0);

  const schedules = CLUSTER_SHARES.map((share) => {
    const order = inClustersUpTo(candidates.all, share * total);
    let best = scheduleWith(workload, candidates, order);
    // A bisection for the fewest that fit, among the cheapest.
    for (let [few, enough] = [0, order.length]; best.bytes <= budget && enough - few > 1;) {
      const count = (few + enough) >> 1;
      const tried = scheduleWith(workload, candidates, order.slice(0, count));
      if (tried.bytes <= budget) [best, enough] = [tried, count];
      else few = count;
    }
    return best;
  });
  const excessOf = ({ bytes }: Schedule<T>): number => Math.max(bytes - budget, 0);
  return [plain, ...schedules].sort((a, b) => excessOf(a) - excessOf(b) || a.cost - b.cost)[0];
}
