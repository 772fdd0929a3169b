// Which of a body's tensors outlive its graph. JavaScript has no reference counts, so each launch asks the
// collector. The handles that it frees are released, and the storages' own counts then say the rest.
import { FlashtraceError } from '../../backend/errors';
import { Storage } from '../../backend/storage';
import { viewOf } from '../../backend/view';
import { moveTo, type Scope } from '../../core/lifetime';
import { sameShape } from '../../core/shape';
import { Tensor } from '../../core/tensor';
import type { Bindings } from './bindings';
import type { Graphs } from '../graph/graph';
import { storagesIn, survivorsAmong } from './reachable';

/** Handles that may be garbage are simply written to memory, where they have fewer bytes than this. */
const CHEAP_BYTES = 1 << 20;
const MAX_PATTERNS = 256;

/**
 * A minor collection takes some 60 µs, which only a graph of few ops feels. Such a graph stops asking once
 * it has had one answer so many times in a row.
 */
const SHORT_GRAPH = 256;
const SAME_ANSWERS = 128;

/**
 * A minor collection keeps whatever old garbage or an inline cache points to, so a full one confirms each new
 * pattern of survivors. But that resets the caches, which can make the next call need one too.
 */
const FALSE_ALARMS = 3;

/** What the latest launch found, of those with so many ops and so many handles. */
interface History {
  readonly graphs: Graphs;
  /** The places of the handles that survived. */
  readonly places: readonly number[];
  /** How many launches in a row have found these, and how many have needed a full collection for it. */
  readonly streak: number;
  readonly falseAlarms: number;
}

/** How a call of the body ended. */
export interface Ending {
  readonly result: unknown;
  /** Its receiver and its arguments, if the call was one graph. */
  readonly given?: readonly unknown[];
}

interface Launch {
  readonly scope: Scope;
  readonly bindings: Bindings;
  readonly graphs: Graphs;
  readonly ending: Ending | undefined;
  /** Its counts of ops and of handles, which recordings that differ only in sizes share. */
  readonly kind: string;
  /** Whether the graph must write it only if this handle lives. */
  readonly isDoubtful: (member: unknown) => boolean;
}

const placesOf = (alive: readonly unknown[]): number[] => [...alive.keys()].filter((i) => alive[i]);

/** What one compiled function has learned of its survivors. */
export class Survivors {
  private readonly histories = new Map<string, History>();
  /** The patterns that need no confirming. */
  private readonly patterns = new Set<string>();

  /** `assumes` is false under `verify`, and once an assumption has proved wrong. */
  constructor(private assumes: boolean) {}

  /** Releases the scope's members that nothing else reaches. */
  release(scope: Scope, bindings: Bindings, graphs: Graphs, ending?: Ending): void {
    const returned = storagesIn(ending?.result);
    const isDoubtful = (member: unknown): boolean =>
      member instanceof Tensor &&
      bindings.isFresh(member.storage) &&
      !returned?.has(member.storage);
    if (!scope.members.some(isDoubtful)) return;
    const kind = `${graphs.path.length} ${scope.members.length}`;
    const launch = { scope, bindings, graphs, ending, kind, isDoubtful };
    const known = this.histories.get(kind);
    const isSettled =
      known?.graphs === graphs && known.streak >= SAME_ANSWERS && graphs.path.length < SHORT_GRAPH;
    if (isSettled && ending?.given && this.assume(scope.members as Tensor[], known, launch)) return;
    for (const survivor of this.collect(known, launch)) if (survivor) moveTo(survivor, scope);
  }

  private collect(known: History | undefined, launch: Launch): (Tensor | undefined)[] {
    const { scope, bindings, graphs, ending, kind, isDoubtful } = launch;
    const candidates: object[] = scope.takeMembers();
    candidates.push(bindings.takeSentinel());
    let alive = survivorsAmong(candidates as Tensor[], false);
    const werePromoted = alive.pop() !== undefined;
    const suspects = placesOf(alive);
    let places = suspects;
    const bytes = alive.reduce((sum, t) => sum + (t && isDoubtful(t) ? t.storage.bytes : 0), 0);
    const isCheap = bytes < CHEAP_BYTES;
    // At a break most bodies hold some tensors, and a full collection for each would slow the first call.
    const isPlausible = bytes === 0 || (isCheap && !ending && !werePromoted);
    if (!isPlausible && !this.patterns.has(`${kind}: ${places.join()}`)) {
      const isRepeating = known && known.falseAlarms >= FALSE_ALARMS;
      if (isRepeating && (isCheap || this.assume(alive, known, launch))) return alive;
      const unconfirmed = alive.filter((tensor) => tensor !== undefined);
      alive.fill(undefined);
      alive = survivorsAmong(unconfirmed, true);
      places = placesOf(alive).map((i) => suspects[i]);
    }
    if (this.patterns.size === MAX_PATTERNS)
      for (const all of [this.patterns, this.histories]) all.clear();
    this.patterns.add(`${kind}: ${places.join()}`);
    const earlier = known && sameShape(known.places, places) ? known : undefined;
    this.histories.set(kind, {
      graphs,
      places,
      streak: earlier?.graphs === graphs ? earlier.streak + 1 : 1,
      falseAlarms: places.length < suspects.length ? (earlier?.falseAlarms ?? 0) + 1 : 0,
    });
    return alive;
  }

  /** Takes the data from the handles that did not survive last time, unless one may be wanted now. */
  private assume(
    members: readonly (Tensor | undefined)[],
    { places }: History,
    { graphs, ending, isDoubtful }: Launch,
  ): boolean {
    const reached = this.assumes && storagesIn(ending?.result, ending?.given);
    if (!reached) return false;
    const survivors = new Set(places);
    const dropped = members.filter((t, i): t is Tensor => isDoubtful(t) && !survivors.has(i));
    // A single number is what a loop logs now and then.
    if (dropped.some(({ storage }) => storage.bytes <= 4 || reached.has(storage))) return false;
    for (const tensor of dropped) {
      const error = this.mistake.bind(this, graphs.path, tensor.storage.slot);
      tensor.setOrigin(undefined);
      tensor.point({ ...viewOf(tensor), storage: new Storage(tensor.device, 0, { error }) });
    }
    return true;
  }

  private mistake(path: Graphs['path'], slot: number, subject: string): Error {
    this.assumes = false;
    const maker = path.find(({ node }) => node.writes.some((storage) => storage.slot === slot));
    return new FlashtraceError(
      'TRACING',
      `${subject} has no data. It was made at ${maker?.line}, in a compiled function whose earlier calls had not kept it, so the graph did not write it to memory. Pass it to ft.keep() where it is kept`,
    );
  }
}
