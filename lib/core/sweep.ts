// Releases the tensor handles that JavaScript can no longer reach. A scope would otherwise hold every
// intermediate result of an eager forward pass, which is a third more than the backward pass needs.
import { addonFor } from '../backend/addon';
import { awaitOptimiser, collect, fullCollections } from '../backend/collector';
import { currentScope, moveTo, type Scope } from './lifetime';
import type { Tensor } from './tensor';

/**
 * Empties `objects` and runs the collector. Gives those that something else reaches, with holes for the
 * others. A tensor among those is released as if it had been disposed of.
 */
export function reachableAmong<T extends object>(objects: T[], full: boolean): (T | undefined)[] {
  const storages = objects.map((object: Partial<Tensor>) => object.storage);
  const origins = objects.map((object: Partial<Tensor>) => object.origin);
  const alive = addonFor('cpu').holdWeakly(objects, () => {
    (objects as unknown[]).fill(undefined);
    if (full) awaitOptimiser();
    collect(full);
  });
  for (let i = 0; i < alive.length; i++) {
    if (alive[i]) continue;
    storages[i]?.release();
    origins[i]?.node.release();
  }
  return alive;
}

/** A user's scope is looked at each time that this much has been allocated. */
const STEP_BYTES = 2 ** 26;
/** It is swept once it has taken this much more, and this share of all that it had taken before. */
const [LEAST_BYTES, SHARE] = [2 ** 29, 1 / 6];

interface Intake {
  /** Of the scope's first `counted` members, and of those that it has swept. */
  bytes: number;
  counted: number;
  limit: number;
  /** Their count when it was last swept. After another, only a full one would find its older handles dead. */
  fullCollections: number;
}

const intakes = new WeakMap<Scope, Intake>();
let unchecked = 0;

/** Call this before an eager op allocates `bytes`. A minor collection takes about 0.1 ms. */
export function sweepScope(bytes: number): void {
  if ((unchecked += bytes) < STEP_BYTES) return;
  unchecked = 0;
  let scope = currentScope();
  while (scope && !scope.isUsers) scope = scope.parent?.nearestOpen();
  if (!scope) return;
  const intake = intakes.get(scope) ?? {
    counted: 0,
    bytes: 0,
    limit: LEAST_BYTES,
    fullCollections,
  };
  intakes.set(scope, intake);
  intake.bytes += bytesFrom(intake.counted, scope);
  if (intake.bytes >= intake.limit) {
    intake.limit = intake.bytes + Math.max(LEAST_BYTES, SHARE * intake.bytes);
    const isFull = intake.fullCollections !== fullCollections;
    for (const survivor of reachableAmong(scope.takeMembers(), isFull))
      if (survivor) moveTo(survivor, scope);
    intake.fullCollections = fullCollections;
  }
  intake.counted = scope.members.length;
}

// A function of its own, so that no frame holds these handles during the collection.
function bytesFrom(first: number, { members }: Scope): number {
  const storages = new Set((members.slice(first) as Tensor[]).map(({ storage }) => storage));
  return [...storages].reduce((sum, { id, bytes }) => sum + (id && bytes), 0);
}
