// Members that can run as one kernel: over one shape, and where one reads what another wrote, each
// thread reads only what it wrote itself.
import { sameView, viewOf, type Shape, type View } from '../../backend/view';
import { countOf, repeatsElements, viewStrides } from '../../core/shape';
import { RANK } from '../../ir/emit-rows';
import { type Task } from '../passes/task';
import type { Member, Sum } from './member';

/** Each load holds eight registers, and a kernel's parameters may take 4 KB. */
const MAX_LOADS = 12;
export const MAX_MEMBERS = 40;
/** A kernel counts its rows, and a grid its blocks, in 31 bits. */
const MAX_ROWS = 2 ** 31;

/** A task and its member. The member's views are over the group's shape. */
export interface Part {
  readonly task: Task;
  readonly member: Member;
}

function reshaped(member: Member, shape: Shape, strides: (view: View) => Shape): Member {
  const seen = (view: View): View => viewOf(view, { shape, strides: strides(view) });
  return { ...member, shape, reads: member.reads.map(seen), writes: member.writes.map(seen) };
}

/** The shape whose dims can be merged into those of each of `shapes`, which have one count. */
function commonRefinement(shapes: readonly Shape[]): Shape | undefined {
  const cuts = new Set([1]);
  for (const shape of shapes)
    shape.reduceRight((inner, size) => (cuts.add(inner * size), inner * size), 1);
  const sorted = [...cuts].sort((a, b) => b - a);
  const sizes = sorted.slice(1).map((cut, i) => sorted[i] / cut);
  return sizes.every(Number.isInteger) ? sizes : undefined;
}

/** Merges the adjacent dims that are contiguous in every view, but keeps the `columns` apart from the rows. */
function coarsest(shape: Shape, views: readonly View[], columns?: number): Shape {
  const merged: number[] = [];
  shape.forEach((size, dim) => {
    const merges =
      dim > 0 &&
      countOf(shape.slice(dim)) !== columns &&
      views.every(({ strides }) => strides[dim - 1] === strides[dim] * size);
    merged.push(merges ? (merged.pop() ?? 1) * size : size);
  });
  return merged;
}

/** Whether each thread sees what it would have seen with the members run one after another. */
function isRaceFree(parts: readonly Part[]): boolean {
  const written = new Map<number, View>();
  const loads: View[] = [];
  for (const { member } of parts) {
    for (const view of member.reads) {
      const write = written.get(view.storage.serial);
      if (write && !sameView(write, view)) return false;
      if (!write && !loads.some((load) => sameView(load, view))) loads.push(view);
    }
    for (const view of member.writes) {
      const { serial } = view.storage;
      const earlier = loads.filter(({ storage }) => storage.serial === serial);
      // One thread of a row could store the element before another has loaded it.
      if (earlier.some((load) => !sameView(load, view) || repeatsElements(load))) return false;
      if (!sameView(written.get(serial) ?? view, view)) return false;
      written.set(serial, view);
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
    const refined = given.map(({ member }) =>
      reshaped(member, fine, (view) => viewStrides(view, fine) as Shape),
    );
    const views = refined.flatMap(({ reads, writes }) => [...reads, ...writes]);
    const coarse = coarsest(fine, views, columns);
    const shape = coarse.length > 0 ? coarse : [1];
    const parts = given.map(({ task }, i) => ({
      task,
      member: reshaped(refined[i], shape, (view) => viewStrides(view, shape) as Shape),
    }));
    const group = new Group(parts, shape);
    const fits =
      shape.length <= RANK &&
      group.rows < MAX_ROWS &&
      group.columns < MAX_ROWS * 256 &&
      (columns ?? group.columns) === group.columns;
    return fits && isRaceFree(parts) ? group : undefined;
  }

  /** This group and then a `later` one as one, if they share data and can be one kernel. */
  joinedWith(later: Group): Group | undefined {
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
      member: reshaped(member, [...member.shape, columns], ({ strides }) => [...strides, 0]),
    }));
  }

  /** Work that merely has the same size stays apart, so that other sizes give the same groups. */
  private sharesDataAcross(split: number): boolean {
    const [before, after] = [this.parts.slice(0, split), this.parts.slice(split)];
    const offered = before.flatMap(({ member: { reads, writes } }) => [
      ...writes,
      ...reads.filter((view) => !repeatsElements(view)),
    ]);
    return after.some(({ member }) =>
      member.reads.some((read) => offered.some((view) => sameView(view, read))),
    );
  }
}
