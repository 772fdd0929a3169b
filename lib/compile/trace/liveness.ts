// Finds which of a compiled body's tensors are still reachable when its graph runs, since only those need
// to be written to memory. JavaScript has no reference counts, so this runs the garbage collector and
// releases the handles that it frees. A storage that no handle is left on is a temporary of the graph.
import { FlashtraceError } from '../../backend/errors';
import { Storage } from '../../backend/storage';
import { moveTo, type Scope } from '../../core/lifetime';
import { sameShape } from '../../core/shape';
import { reachableAmong } from '../../core/sweep';
import { Tensor } from '../../core/tensor';
import type { Graphs } from '../graph/graph';
import type { Bindings } from './bindings';
import { storagesIn } from './reachable';

/** Handles that may be garbage are simply written to memory, where they have fewer bytes than this. */
const CHEAP_BYTES = 1 << 20;
const MAX_PATTERNS = 256;

/**
 * A minor collection takes some 60 µs, which matters only for a graph of few ops. Once such a graph has
 * had the same survivors so many times in a row, they are predicted and the collection is skipped.
 */
const SHORT_GRAPH = 256;
const STABLE_STREAK = 128;

/**
 * A minor collection keeps whatever old garbage or an inline cache points to, so a full one confirms each new
 * pattern of survivors. But that resets the caches, which can make the next call need one too.
 */
const MAX_FALSE_POSITIVES = 3;

/** The survivors of the latest launch of one `kind`. */
interface Observation {
  readonly graphs: Graphs;
  /** The surviving handles' indices in the body's scope. */
  readonly places: readonly number[];
  /** How many launches in a row have found these, and how many have needed a full collection for it. */
  readonly streak: number;
  readonly falsePositives: number;
}

/** What a call of the body returned. */
export interface CallResult {
  readonly result: unknown;
  /** Its receiver and its arguments, if the call was one graph. */
  readonly given?: readonly unknown[];
}

interface Launch {
  readonly scope: Scope;
  readonly bindings: Bindings;
  readonly graphs: Graphs;
  readonly callResult: CallResult | undefined;
  /** Its counts of ops and of handles, which recordings that differ only in sizes share. */
  readonly kind: string;
  /** True for a tensor that the graph makes and the body did not return. */
  readonly mayBeDead: (member: unknown) => boolean;
}

const placesOf = (alive: readonly unknown[]): number[] => [...alive.keys()].filter((i) => alive[i]);

/** The liveness analysis of one compiled function, which remembers earlier calls' survivors. */
export class Liveness {
  private readonly observations = new Map<string, Observation>();
  /** Sets of survivors that have been seen before, and so need no full collection. */
  private readonly patterns = new Set<string>();

  /** `predicts` is false under `verify`, and once a prediction has proved wrong. */
  constructor(private predicts: boolean) {}

  /** Releases the scope's members that nothing else reaches. */
  release(scope: Scope, bindings: Bindings, graphs: Graphs, callResult?: CallResult): void {
    const returned = storagesIn(callResult?.result);
    const mayBeDead = (member: unknown): boolean =>
      member instanceof Tensor &&
      bindings.isFresh(member.storage) &&
      !returned?.has(member.storage);
    if (!scope.members.some(mayBeDead)) return;
    const kind = `${graphs.path.length} ${scope.members.length}`;
    const launch = { scope, bindings, graphs, callResult, kind, mayBeDead };
    const known = this.observations.get(kind);
    const isStable =
      known?.graphs === graphs && known.streak >= STABLE_STREAK && graphs.path.length < SHORT_GRAPH;
    if (isStable && callResult?.given && this.predict(scope.members as Tensor[], known, launch))
      return;
    for (const survivor of this.collect(known, launch)) if (survivor) moveTo(survivor, scope);
  }

  private collect(known: Observation | undefined, launch: Launch): (Tensor | undefined)[] {
    const { scope, bindings, graphs, callResult, kind, mayBeDead } = launch;
    const candidates: object[] = scope.takeMembers();
    candidates.push(bindings.takeSentinel());
    let alive = reachableAmong(candidates as Tensor[], false);
    const werePromoted = alive.pop() !== undefined;
    const afterMinor = placesOf(alive);
    let places = afterMinor;
    const bytes = alive.reduce((sum, t) => sum + (t && mayBeDead(t) ? t.storage.bytes : 0), 0);
    const isCheap = bytes < CHEAP_BYTES;
    // At a break most bodies hold some tensors, and a full collection for each would slow the first call.
    const isPlausible = bytes === 0 || (isCheap && !callResult && !werePromoted);
    if (!isPlausible && !this.patterns.has(`${kind}: ${places.join()}`)) {
      const isRepeating = known && known.falsePositives >= MAX_FALSE_POSITIVES;
      if (isRepeating && (isCheap || this.predict(alive, known, launch))) return alive;
      const unconfirmed = alive.filter((tensor) => tensor !== undefined);
      alive.fill(undefined);
      alive = reachableAmong(unconfirmed, true);
      places = placesOf(alive).map((i) => afterMinor[i]);
    }
    if (this.patterns.size === MAX_PATTERNS)
      for (const all of [this.patterns, this.observations]) all.clear();
    this.patterns.add(`${kind}: ${places.join()}`);
    const earlier = known && sameShape(known.places, places) ? known : undefined;
    this.observations.set(kind, {
      graphs,
      places,
      streak: earlier?.graphs === graphs ? earlier.streak + 1 : 1,
      falsePositives: places.length < afterMinor.length ? (earlier?.falsePositives ?? 0) + 1 : 0,
    });
    return alive;
  }

  /**
   * Predicts that the same handles survive as last time, and makes any later use of the others an error.
   * Gives false, and changes nothing, if one of those others may be in use.
   */
  private predict(
    members: readonly (Tensor | undefined)[],
    { places }: Observation,
    { graphs, callResult, mayBeDead }: Launch,
  ): boolean {
    const reached = this.predicts && storagesIn(callResult?.result, callResult?.given);
    if (!reached) return false;
    const survivors = new Set(places);
    const dropped = members.filter((t, i): t is Tensor => mayBeDead(t) && !survivors.has(i));
    // A single number is what a loop logs now and then.
    if (dropped.some(({ storage }) => storage.bytes <= 4 || reached.has(storage))) return false;
    for (const tensor of dropped) {
      const error = this.wrongPrediction.bind(this, graphs.path, tensor.storage.slot);
      tensor.setOrigin(undefined);
      tensor.storage.release();
      tensor.storage = new Storage(tensor.device, 0, { error }).retain();
    }
    return true;
  }

  private wrongPrediction(path: Graphs['path'], slot: number, subject: string): Error {
    this.predicts = false;
    const maker = path.find(({ node }) => node.writes.some((storage) => storage.slot === slot));
    return new FlashtraceError(
      'TRACING',
      `${subject} has no data. It was made at ${maker?.line}, in a compiled function whose earlier calls had not kept it, so the graph did not write it to memory. Pass it to ft.keep() where it is kept`,
    );
  }
}
