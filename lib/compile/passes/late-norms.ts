// On Hopper, applies an RMS norm's factor for each row after the products that read the norm. What is left
// of the norm needs no whole row, so it can join the epilogue of the product before it.
import { Storage } from '../../backend/storage';
import { BYTES, viewOf, type View } from '../../backend/view';
import { countOf, sameShape } from '../../core/shape';
import type { Hopper } from '../../ir/product';
import { usesByStorage } from '../../memory/uses';
import { pointwise } from '../../ops/shared/elementwise';
import { summingOf, sumTask, type Summing } from './product-sums';
import { isWhole, pointwiseViews, soleLaunch, taskOf } from './task';
import type { StorageTest, Task } from './task';
import type { Temporaries } from './temporaries';

class Splitter {
  readonly tasks: Task[][];
  private readonly uses: Map<Storage, number[]>;

  constructor(
    private readonly given: readonly Task[],
    private readonly temporaries: Temporaries,
    private readonly isLocal: StorageTest,
    private readonly chip: Hopper,
  ) {
    this.tasks = given.map((task) => [task]);
    this.uses = usesByStorage(given);
    given.forEach((_, place) => this.split(place));
  }

  /** The places of the tasks that read what the one at `place` fills, if nothing else can. */
  private readersOf(view: View, place: number): number[] {
    const [first, ...readers] = this.uses.get(view.storage) ?? [];
    return first === place && this.isLocal(view.storage) && isWhole(view) ? readers : [];
  }

  private lastUseOf({ storage }: View, before: number): number | undefined {
    return this.uses.get(storage)?.findLast((place) => place < before);
  }

  /** Whether `x` is a product and a residual, and that product is long enough to hide moving them. */
  private followsProduct(x: View, place: number): boolean {
    const { given, chip } = this;
    const adding = this.lastUseOf(x, place);
    if (adding === undefined || soleLaunch(given[adding], 'Pointwise')?.fn !== 'add') return false;
    return (pointwiseViews(given[adding]) ?? []).slice(1).some((term) => {
      const source = this.lastUseOf(term, adding);
      const sum = source === undefined ? undefined : summingOf(given[source], chip)?.sum;
      if (!sum || countOf(sum.shape) !== countOf(x.shape)) return false;
      const moved = [x, x, term];
      const apart = chip.timeToMove(countOf(x.shape) * (2 * BYTES[x.dtype] + 4));
      return chip.ownTimeOf({ sums: [sum], moved }) < chip.timeAlone(sum) + apart;
    });
  }

  /** The task as a product whose rows are those of `normed`. */
  private productOf(place: number, normed: View): Summing | undefined {
    const summing = summingOf(this.given[place]);
    if (summing?.sum.terms.length !== 1) return undefined;
    const [{ left, right }] = summing.sum.terms;
    const columns = normed.shape[normed.shape.length - 1];
    const hasRows = isWhole(left.view) && !left.across && left.view.shape[1] === columns;
    const others = [right.view, summing.sum.bias, summing.out];
    const isOnlyLeft = others.every((view) => view?.storage !== normed.storage);
    return hasRows && isOnlyLeft && left.view.dtype === normed.dtype ? summing : undefined;
  }

  private split(place: number): void {
    const task = this.given[place];
    const norm = soleLaunch(task, 'Norm');
    if (!norm || norm.mean || norm.bias || !this.followsProduct(norm.x, place)) return;
    const [next, ...others] = this.readersOf(norm.out, place);
    const isCast = others.length === 0 && this.given[next]?.name === 'cast';
    const [normed, input] = (isCast && pointwiseViews(this.given[next])) || [norm.out, norm.out];
    // A float16 row could overflow before it is normalised.
    if (normed.dtype !== 'bfloat16' || !isWhole(input) || !sameShape(normed.shape, norm.x.shape))
      return;
    const readers = this.readersOf(normed, isCast ? next : place);
    const products = readers.flatMap((reader) => this.productOf(reader, normed) ?? []);
    if (products.length === 0 || products.length < readers.length) return;
    const [, reused] = this.uses.get(norm.rstd.storage) ?? [];
    if (reused <= readers[readers.length - 1]) return;
    if (!this.chip.isFilledBy(...products.map(({ sum }) => sum))) return;

    const { device } = task;
    const unused = this.temporaries.add(new Storage(device, norm.out.storage.bytes));
    const measuring = { ...norm, out: { ...viewOf(norm.out), storage: unused } };
    const gaining = norm.weight
      ? pointwise('mul', 'float32', normed, [norm.x, norm.weight])
      : pointwise('copy', 'float32', normed, [norm.x]);
    if (isCast) this.tasks[next] = [];
    this.tasks[place] = [
      taskOf(task.name, device, [measuring], [unused, norm.rstd.storage]),
      taskOf(norm.weight ? 'mul' : 'cast', device, [gaining], [normed.storage]),
    ];
    products.forEach(({ sum, out }, i) => {
      const scaled = { sum: { ...sum, scales: norm.rstd }, out };
      this.tasks[readers[i]] = [sumTask(this.given[readers[i]].name, scaled)];
    });
  }
}

/** `isLocal` says which storages nothing but these tasks looks at. */
export function withLateNorms(
  given: readonly Task[],
  temporaries: Temporaries,
  isLocal: StorageTest,
  chip: Hopper,
): Task[] {
  return new Splitter(given, temporaries, isLocal, chip).tasks.flat();
}
