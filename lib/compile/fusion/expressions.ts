// Which units become generated kernels, and what each computes.
import { Storage } from '../../backend/storage';
import type { View } from '../../backend/view';
import { countOf } from '../../core/shape';
import { viewsBy, type Expression } from '../../ir/expr';
import { pruned, withRecomputed } from '../../ir/recompute';
import { usesByStorage } from '../../memory/uses';
import type { StorageTest } from '../passes/task';
import type { Temporaries } from '../passes/temporaries';
import { compose } from './compose';
import type { Group } from './group';
import { wantedOutside, type Unit } from './schedule';

/** From this many elements on, a lone reduction along rows or over batches is worth a kernel of its own too. */
const LARGE = 2 ** 22;

function gains({ tasks, group }: Unit): boolean {
  const [{ member }] = (group as Group).parts;
  const reduces = member.reducesRows
    ? !member.isSparse
    : member.sums?.some(({ batches }) => batches > 1);
  return (
    tasks.length > 1 || !!member.isSeveralKernels || (!!reduces && countOf(member.shape) >= LARGE)
  );
}

export interface Planned {
  readonly unit: Unit;
  /** What a unit that is a group computes. */
  readonly expression: Expression | undefined;
  /** Whether that gains nothing as a fused kernel, so that the unit's task may stay. */
  readonly keepsTask: boolean;
}

/** What its kernel touches, which may be less than its tasks would. */
export function touchesOf({ unit, expression }: Planned): Pick<Unit, 'uses' | 'writes'> {
  if (!expression || !unit.group) return unit;
  const totals = unit.group.sums.map(({ out }) => out);
  const storagesOf = (views: readonly View[]): Storage[] =>
    [...views, ...totals].map(({ storage }) => storage);
  return { uses: storagesOf(expression.tensors), writes: storagesOf(viewsBy(expression, 'write')) };
}

/** A later unit computes again what is cheaper so. */
export function expressionsOf(
  units: readonly Unit[],
  temporaries: Temporaries,
  isLocal: StorageTest,
): Planned[] {
  const isWanted = wantedOutside(units, isLocal);
  const expressions = units.map(({ group }) => group && compose(group, isWanted));
  const users = new Map([...usesByStorage(units)].map(([key, places]) => [key, new Set(places)]));
  const [changed, added] = [new Set<number>(), new Set<Storage>()];
  /** By serial, the place of the last writer so far. */
  const writers = new Map<number, number>();
  const lastWriter = ({ serial }: Storage): number => writers.get(serial) ?? -1;
  const isUsedBeyond = (storage: Storage, ...places: number[]): boolean =>
    (!isLocal(storage) && !added.has(storage)) ||
    [...(users.get(storage) ?? [])].some((user) => !places.includes(user));

  units.forEach(({ writes }, place) => {
    const reads = expressions[place] ? viewsBy(expressions[place], 'read') : [];
    const sources = new Set(reads.map(({ storage }) => lastWriter(storage)));
    for (const { serial } of writes) writers.set(serial, place);
    for (const source of sources) {
      const [earlier, later] = [expressions[source], expressions[place] as Expression];
      const both =
        earlier &&
        withRecomputed(earlier, later, {
          isKept: ({ storage }, access) =>
            lastWriter(storage) < source + Number(access === 'write'),
          isWanted: (storage) => isUsedBeyond(storage, source, place),
          temporary: (bytes) => {
            const storage = temporaries.add(new Storage(later.tensors[0].storage.device, bytes));
            return (added.add(storage), storage);
          },
        });
      if (!both) continue;
      for (const { storage } of later.tensors) users.get(storage)?.delete(place);
      for (const { storage } of both[1].tensors)
        users.set(storage, (users.get(storage) ?? new Set()).add(place));
      [expressions[source], expressions[place]] = both;
      changed.add(source).add(place);
    }
  });
  return units.map((unit, place) => {
    const own = expressions[place];
    const keepsTask = !own || !(changed.has(place) || gains(unit));
    const expression = keepsTask ? own : pruned(own, (storage) => isUsedBeyond(storage, place));
    return { unit, expression, keepsTask };
  });
}
