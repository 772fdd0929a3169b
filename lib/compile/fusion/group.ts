// Members that can run as one kernel: over one shape, and where one reads what another wrote, each
// thread reads only what it wrote itself.
import { sameView, viewOf, type Shape, type View } from '../../backend/view';
import { countOf, keepsElementsApart, repeatsElements, sameShape } from '../../core/shape';
import { MAX_COLUMNS } from '../../ir/emit-rows';
import { swapped, type Member } from '../../ir/member';
import type { Sum } from '../../ir/rows';
import { coarsest, commonRefinement, fitsKernel, MAX_LOADS, seenAs } from '../../ir/shapes';
import type { Task } from '../passes/task';

export const MAX_MEMBERS = 40;
/** A grid's last dim has 16 bits. */
const MOST_BATCHED_COLUMNS = 2 ** 26;
/** In a batch, where another sum is over all rows, and so has a partial one for each batch. */
const LEAST_MIXED_ROWS = 64;

/** A task and its member. The member's views are over the group's shape. */
export interface Part {
  readonly task: Task;
  readonly member: Member;
}

function reshaped(member: Member, shape: Shape, see = seenAs): Member {
  return { ...swapped(member, (view) => see(view, shape)), shape };
}

/** Whether two views of one storage are alike but share no element, as the parts of a `cat` are. */
const areApart = (a: View, b: View): boolean =>
  a.storage === b.storage &&
  sameShape(a.strides, b.strides) &&
  keepsElementsApart([2, ...a.shape], [Math.abs(a.offset - b.offset), ...a.strides]);

/** As against a gain or a value for each row, which are too small to be worth sharing. */
const isMatrix = ({ strides }: View): boolean =>
  strides.at(-1) !== 0 && strides.slice(0, -1).some(Boolean);

/** Whether each thread sees what it would have seen with the members run one after another. */
function isRaceFree(parts: readonly Part[]): boolean {
  const [loads, stores]: View[][] = [[], []];
  const within = (views: View[], { storage }: View): View[] =>
    views.filter((view) => view.storage.serial === storage.serial);
  for (const { member } of parts) {
    for (const view of member.reads) {
      const written = within(stores, view);
      if (written.some((store) => !sameView(store, view))) return false;
      if (written.length === 0 && !loads.some((load) => sameView(load, view))) loads.push(view);
    }
    for (const view of member.writes) {
      // One thread of a row could store the element before another has loaded it.
      if (within(loads, view).some((load) => !sameView(load, view) || repeatsElements(load)))
        return false;
      if (within(stores, view).some((store) => !sameView(store, view) && !areApart(store, view)))
        return false;
      stores.push(view);
    }
  }
  // A sum is whole only after the kernel, and dropout's state is read outside of the members' views.
  const unseen = parts.flatMap(({ task, member: { reads, writes } }) =>
    task.uses
      .filter((used) => ![...reads, ...writes].some(({ storage }) => storage === used))
      .map(({ serial }) => ({ serial, task })),
  );
  const isTouched = ({ serial, task }: (typeof unseen)[number]): boolean =>
    parts.some(
      (other) => other.task !== task && other.task.uses.some((used) => used.serial === serial),
    ) && parts.some((part) => part.task.writes.some((used) => used.serial === serial));
  return loads.length <= MAX_LOADS && !unseen.some(isTouched);
}

export class Group {
  readonly rows: number;
  readonly columns: number;
  readonly sums: readonly Sum[];

  private constructor(
    readonly parts: readonly Part[],
    readonly shape: Shape,
  ) {
    this.rows = countOf(shape.slice(0, -1));
    this.columns = shape[shape.length - 1];
    this.sums = parts.flatMap(({ member }) => member.sums ?? []);
  }

  get name(): string {
    return this.parts.map(({ task }) => task.name).join('+');
  }

  /** Undefined where the parts, which have one count of elements, cannot be one kernel. */
  static of(given: readonly Part[]): Group | undefined {
    const [columns, other] = new Set(given.flatMap(({ member }) => member.columns ?? []));
    const fine = commonRefinement(given.map(({ member }) => member.shape));
    if (!fine || other !== undefined) return undefined;
    const refined = given.map(({ member }) => reshaped(member, fine));
    const views = refined.flatMap(({ reads, writes }) => [...reads, ...writes]);
    const shape = coarsest(fine, views, columns);
    const parts = given.map(({ task }, i) => ({ task, member: reshaped(refined[i], shape) }));
    const group = new Group(parts, shape);
    const fits = fitsKernel(shape) && (columns ?? group.columns) === group.columns;
    return fits && group.canSum() && isRaceFree(parts) ? group : undefined;
  }

  /** A thread keeps the sums of its own columns, and a block takes rows of only one batch. */
  private canSum(): boolean {
    const counts = new Set(this.sums.map(({ batches }) => batches));
    const isMixed = counts.delete(1) && counts.size > 0;
    const [batches = 1, other] = counts;
    const hasPasses =
      this.columns > MAX_COLUMNS && this.parts.some(({ member }) => member.reducesRows);
    if (hasPasses && this.sums.some(({ of }) => of === 'columns')) return false;
    if (batches > 1 && this.columns > MOST_BATCHED_COLUMNS) return false;
    return other === undefined && !(isMixed && this.rows < batches * LEAST_MIXED_ROWS);
  }

  /** This group and then a `later` one as one, if they share data and can be one kernel. */
  joinedWith(later: Group): Group | undefined {
    if (this.parts[0].member.isSparse) return undefined;
    const [first, second] = [this.spreadOver(later), later.spreadOver(this)];
    if (countOf(first[0].member.shape) !== countOf(second[0].member.shape)) return undefined;
    const joined = Group.of([...first, ...second]);
    return joined?.sharesDataAcross(first.length) ? joined : undefined;
  }

  /** Its parts, as work on each row of `other` if it has an element for each. */
  private spreadOver({ parts, rows, columns }: Group): readonly Part[] {
    const isPerRow =
      countOf(this.shape) === rows &&
      parts.some(({ member }) => member.reducesRows) &&
      this.parts.every(({ member }) => !member.columns && !member.positional && !member.sums);
    if (!isPerRow) return this.parts;
    return this.parts.map(({ task, member }) => ({
      task,
      member: reshaped(member, [...member.shape, columns], (view, shape) =>
        viewOf(view, { shape, strides: [...view.strides, 0] }),
      ),
    }));
  }

  /** Work that merely has the same size stays apart, so that other sizes give the same groups. */
  private sharesDataAcross(split: number): boolean {
    const [before, after] = [this.parts.slice(0, split), this.parts.slice(split)];
    const offered = before.flatMap(({ member: { reads, writes } }) => [
      ...writes,
      ...reads.filter((view) => !repeatsElements(view) || isMatrix(view)),
    ]);
    return after.some(({ member }) =>
      member.reads.some((read) => offered.some((view) => sameView(view, read))),
    );
  }
}
