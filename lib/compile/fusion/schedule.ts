// Gathers tasks into groups, and reorders the rest around them.
import { memberOf } from '../../ir/member';
import { usesByStorage } from '../../memory/uses';
import { Footprint, type StorageTest, type Task, type Touches } from '../passes/task';
import { Group, MAX_MEMBERS } from './group';

/** How many units back a task looks for a group to join. Moving work further would keep memory for longer. */
const WINDOW = 24;

/** One task, or a group of them, with all that they touch. */
export interface Unit extends Touches {
  readonly tasks: readonly Task[];
  readonly group: Group | undefined;
}

function unitOf(tasks: readonly Task[], group: Group | undefined): Unit {
  const [uses, writes] = [tasks.flatMap(({ uses }) => uses), tasks.flatMap(({ writes }) => writes)];
  return { tasks, group, uses, writes, ordered: tasks.some(({ ordered }) => ordered) };
}

/**
 * Joins the unit at `place` to an earlier one, and gives the place of the two. What lies between them
 * and depends on the earlier moves after both, so the later must not depend on any of that.
 */
function joinEarlier(units: Unit[], place: number): number | undefined {
  const unit = units[place];
  if (!unit.group) return undefined;
  const used = new Set(unit.uses);
  for (let other = place - 1; other >= Math.max(place - WINDOW, 0); other--) {
    const earlier = units[other];
    if (earlier.tasks.length + unit.tasks.length > MAX_MEMBERS) continue;
    if (!earlier.group || !earlier.uses.some((storage) => used.has(storage))) continue;
    const [upstream, dependents] = [new Footprint().add(earlier), new Footprint()];
    const [before, after]: Unit[][] = [[], []];
    for (const between of units.slice(other + 1, place)) {
      const depends = upstream.conflictsWith(between);
      if (depends) for (const footprint of [upstream, dependents]) footprint.add(between);
      (depends ? after : before).push(between);
    }
    const group = dependents.conflictsWith(unit) ? undefined : earlier.group.joinedWith(unit.group);
    if (!group) continue;
    const joined = unitOf([...earlier.tasks, ...unit.tasks], group);
    units.splice(other, place - other + 1, ...before, joined, ...after);
    return other + before.length;
  }
  return undefined;
}

/** `describe` says which tasks can join a group. */
export function schedule(
  tasks: readonly Task[],
  describe = (task: Task) => memberOf(task.launches),
): Unit[] {
  const units: Unit[] = [];
  for (const task of tasks) {
    const member = describe(task);
    let place: number | undefined =
      units.push(unitOf([task], member && Group.of([{ task, member }]))) - 1;
    while (place !== undefined) place = joinEarlier(units, place);
  }
  return units;
}

/** Tells which storages a unit must write to memory: all but the local ones that no other uses. */
export function wantedOutside(units: readonly Unit[], isLocal: StorageTest): StorageTest {
  const users = usesByStorage(units);
  return (storage) => users.get(storage)?.length !== 1 || !isLocal(storage);
}
