// Makes matrix products whose results are only added together one sum, for Hopper's own kernel: the
// gradient of an input that several Linears share, or a Linear and its low-rank adapter.
import type { Launch } from '../../backend/kernels/launch';
import { Storage } from '../../backend/storage';
import { sameView, viewOf, type View } from '../../backend/view';
import { countOf, sameShape } from '../../core/shape';
import { areAlike, operandsOf, sumOf, type Hopper, type ProductSum } from '../../ir/product';
import { usesByStorage } from '../../memory/uses';
import { isWhole, pointwiseViews, soleLaunch, taskOf, type StorageTest, type Task } from './task';
import type { Temporaries } from './temporaries';

/** In tasks. A product that moves further would keep its operands in memory for too long. */
export const FURTHEST_MOVE = 48;

/** A sum, and the whole tensor that it fills. */
export interface Summing {
  readonly sum: ProductSum;
  readonly out: View;
}

/** It has no launches, since its kernel is written once its epilogue is known. */
type SumTask = Task & { readonly summing: Summing };

export const isSumTask = (task: Task): task is SumTask => 'summing' in task;

export function sumTask(name: string, summing: Summing): Task {
  const { storage } = summing.out;
  const uses = [...operandsOf(summing.sum).map((view) => view.storage), storage];
  const task: SumTask = {
    name,
    device: storage.device,
    launches: [],
    summing,
    uses,
    writes: [storage],
  };
  return task;
}

/** For a task that is a sum, or one product that could be. With a `chip`, such a product must fill that. */
export function summingOf(task: Task, chip?: Hopper): Summing | undefined {
  if (isSumTask(task)) return task.summing;
  const launch = soleLaunch(task, 'Matmul');
  const sum = launch && isWhole(launch.out) ? sumOf(launch) : undefined;
  return launch && sum && (!chip || chip.isFilledBy(sum)) ? { sum, out: launch.out } : undefined;
}

/** A sum that the tasks at `places` compute, in order. Its `out` may be float32. */
interface Found extends Summing {
  readonly places: readonly number[];
  /** Each operand's serial, and the place of the product that read it. */
  readonly reads: readonly (readonly [serial: number, place: number])[];
}

class Finder {
  /** Those of several terms, by the place of their last task. */
  readonly sums = new Map<number, Found>();
  private readonly uses: Map<Storage, number[]>;
  private readonly latest = new Map<Storage, Found>();
  /** By serial, the place of the last writer so far. */
  private readonly writers = new Map<number, number>();

  constructor(
    tasks: readonly Task[],
    private readonly isLocal: StorageTest,
    private readonly chip: Hopper,
  ) {
    this.uses = usesByStorage(tasks);
    tasks.forEach((task, place) => {
      const found = this.product(task, place) ?? this.continued(task, place);
      for (const { serial } of task.writes) this.writers.set(serial, place);
      if (found) this.latest.set(found.out.storage, found);
    });
  }

  private product(task: Task, place: number): Found | undefined {
    const summing = summingOf(task, this.chip);
    if (!summing) return undefined;
    const reads = operandsOf(summing.sum).map(({ storage }) => [storage.serial, place] as const);
    return { ...summing, places: [place], reads };
  }

  /** A cast of a sum to float32, or two sums added. A float16 sum could overflow where its casts' would not. */
  private continued(task: Task, place: number): Found | undefined {
    const [launch, [out, ...inputs] = []] = [soleLaunch(task, 'Pointwise'), pointwiseViews(task)];
    if (!launch || !out || !isWhole(out)) return undefined;
    const [first, second] = inputs.map((input) => this.taken(input, out, place));
    if (launch.fn === 'copy' && first?.out.dtype === 'bfloat16' && out.dtype === 'float32')
      return { ...first, out, places: [...first.places, place] };
    if (launch.fn !== 'add' || !first || !second || first === second) return undefined;
    const [a, b] = [first.sum, second.sum];
    const keepsType = inputs.every(({ dtype }) => dtype === out.dtype);
    if (!keepsType || !areAlike(a, b) || (a.bias && b.bias)) return undefined;
    const sum = { ...a, terms: [...a.terms, ...b.terms], bias: a.bias ?? b.bias };
    if (this.chip.ownTimeOf({ sums: [sum] }) >= this.chip.libraryTimeOf(sum)) return undefined;
    const places = [...first.places, ...second.places, place].sort((x, y) => x - y);
    const found = { sum, out, places, reads: [...first.reads, ...second.reads] };
    for (const earlier of places) this.sums.delete(earlier);
    this.sums.set(place, found);
    return found;
  }

  /** The sum that `input` is, if only the task at `place` wants it, and it could be computed there. */
  private taken(input: View, out: View, place: number): Found | undefined {
    const [found, uses] = [this.latest.get(input.storage), this.uses.get(input.storage) ?? []];
    if (found?.out.dtype !== input.dtype || !isWhole(input) || !sameShape(input.shape, out.shape))
      return undefined;
    const isSpent = sameView(input, out) || (this.isLocal(input.storage) && uses.at(-1) === place);
    const isNext = uses[uses.indexOf(place) - 1] === found.places.at(-1);
    const isIntact = found.reads.every(
      ([serial, at]) => (this.writers.get(serial) ?? -1) < at && serial !== out.storage.serial,
    );
    return isSpent && isNext && isIntact && place - found.places[0] <= FURTHEST_MOVE
      ? found
      : undefined;
  }
}

/** `isLocal` says which storages nothing but these tasks looks at. */
export function withProductSums(
  given: readonly Task[],
  temporaries: Temporaries,
  isLocal: StorageTest,
  chip: Hopper,
): Task[] {
  const replacements = new Map<number, Task[]>();
  for (const [last, { sum, out: wanted, places }] of new Finder(given, isLocal, chip).sums) {
    const [{ device }, { shape, dtype }] = [given[last], wanted];
    const storage =
      dtype === sum.dtype
        ? wanted.storage
        : temporaries.add(new Storage(device, 2 * countOf(shape)));
    const out = { ...viewOf(wanted), storage, dtype: sum.dtype };
    const names = places.map((place) => given[place].name).filter((name) => name !== 'cast');
    const task = sumTask(names.join('+'), { sum, out });
    const cast: Launch = {
      kernel: 'Pointwise',
      fn: 'copy',
      exact: false,
      out: wanted,
      inputs: [out],
    };
    for (const place of places) replacements.set(place, []);
    replacements.set(
      last,
      dtype === sum.dtype ? [task] : [task, taskOf('cast', device, [cast], [wanted.storage])],
    );
  }
  return given.flatMap((task, place) => replacements.get(place) ?? task);
}
