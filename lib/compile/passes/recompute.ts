// Computes an activation again in the backward pass, where that costs only a write: its derivative's
// kernel reads the same inputs. That covers GELU, SwiGLU and the norms, a quarter of what a
// transformer keeps between the passes.
import type { Launch } from '../../backend/kernels/launch';
import { Storage } from '../../backend/storage';
import type { View } from '../../backend/view';
import { newView, repeatsElements } from '../../core/shape';
import { perRow } from '../../ir/member';
import { usesByStorage } from '../../memory/uses';
import { pointwise } from '../../ops/shared/elementwise';
import {
  isWhole,
  pointwiseViews,
  redirected,
  soleLaunch,
  taskOf,
  type StorageTest,
  type Task,
} from './task';
import type { Temporaries } from './temporaries';

/** In tasks that leave it unused. After fewer, the repeat might be fused with the first run. */
const LONG = 48;
/** In tasks: where the derivative may be, from the activation's next use. */
const [BEFORE, AFTER] = [6, 24];
/** Of the ops that are repeated for one activation, such as a norm and its cast. */
const LONGEST_CHAIN = 2;

/** For each task, the place of the next that writes anything that it uses. */
function nextChanges(tasks: readonly Task[]): number[] {
  const next = new Map<number, number>();
  const changes = tasks.toReversed().map(({ uses, writes }, i) => {
    const places = uses.map(({ serial }) => next.get(serial) ?? Infinity);
    for (const { serial } of writes) next.set(serial, tasks.length - 1 - i);
    return places.reduce((a, b) => Math.min(a, b), Infinity);
  });
  return changes.reverse();
}

/** The result and then the inputs of its size, of a task that is cheap to repeat. */
function wholeViews(task: Task): readonly [View, ...View[]] | undefined {
  const norm = soleLaunch(task, 'Norm');
  const [out, ...inputs] = norm ? [norm.out, norm.x] : (pointwiseViews(task) ?? []);
  return out && [out, ...inputs.filter((input) => !repeatsElements(input))];
}

/** What a derivative's kernel loads anyway. */
function wholeReads(task: Task): readonly View[] {
  const norm = soleLaunch(task, 'NormBackward');
  return norm ? [norm.x] : (wholeViews(task)?.slice(1) ?? []);
}

/** A norm's result from its statistics, as pointwise tasks. */
function normalising(norm: Launch<'Norm'>, temporaries: Temporaries): Task[] {
  const { x, mean, rstd, weight, bias, out } = norm;
  const { device } = x.storage;
  const all = [
    ['sub', perRow(mean, x.shape)],
    ['mul', perRow(rstd, x.shape)],
    ['mul', weight],
    ['add', bias],
  ] as const;
  let value = x;
  return all
    .filter(([, operand]) => operand)
    .map(([fn, operand], i, { length }) => {
      const result = i === length - 1 ? out : newView(device, x.shape, 'float32');
      if (result !== out) temporaries.add(result.storage);
      const launch = pointwise(fn, 'float32', result, [value, operand as View]);
      value = result;
      return taskOf(fn, device, [launch], [result.storage]);
    });
}

class Repeater {
  /** At each place, the tasks that were added there and then the given one. */
  readonly tasks: Task[][];
  private readonly uses: Map<Storage, number[]>;
  private readonly changes: number[];

  constructor(
    private readonly given: readonly Task[],
    private readonly temporaries: Temporaries,
    private readonly isLocal: StorageTest,
  ) {
    this.tasks = given.map((task) => [task]);
    this.uses = usesByStorage(given);
    this.changes = nextChanges(given);
    // Backwards, since a task that is repeated is a late use of its own inputs.
    for (let place = given.length - 1; place >= 0; place--) this.repeat(place);
  }

  private repeat(place: number): void {
    const [out] = wholeViews(this.given[place]) ?? [];
    const places = (out && this.uses.get(out.storage)) ?? [];
    const resumed = places.findLastIndex((at, i) => at - places[i - 1] >= LONG);
    if (resumed < 0) return;
    const late = places.slice(resumed);
    const [first] = late;
    // A derivative that reads the result too would gain nothing.
    const near = this.given
      .slice(Math.max(first - BEFORE, places[resumed - 1] + 1), first + AFTER + 1)
      .filter(({ uses }) => !uses.includes(out?.storage as Storage));
    const atHand = new Set(near.flatMap(wholeReads).map(({ storage }) => storage));
    const chain = this.chainFor(place, atHand, late[late.length - 1]);
    if (!chain || chain.length > LONGEST_CHAIN) return;

    const again = new Map(
      chain.map((task) => {
        const [{ storage }] = wholeViews(task) as [View];
        return [storage, this.temporaries.add(new Storage(task.device, storage.bytes))];
      }),
    );
    const swap = (storage: Storage): Storage => again.get(storage) ?? storage;
    const swapResult = (storage: Storage): Storage =>
      storage === out?.storage ? swap(storage) : storage;
    for (const at of late)
      this.tasks[at] = this.tasks[at].map((task) => redirected(task, swapResult));
    const repeats = chain.flatMap((task) => {
      const moved = redirected(task, swap);
      const norm = soleLaunch(moved, 'Norm');
      return norm ? normalising(norm, this.temporaries) : moved;
    });
    this.tasks[first].unshift(...repeats);
    for (const storage of repeats.flatMap(({ uses }) => uses)) {
      const all = new Set(this.uses.get(storage)).add(first);
      this.uses.set(
        storage,
        [...all].sort((a, b) => a - b),
      );
    }
  }

  /** The tasks that give the result at `place` from what is at hand, and would do so until `last`. */
  private chainFor(
    place: number,
    atHand: ReadonlySet<Storage>,
    last: number,
    depth = 1,
  ): Task[] | undefined {
    const task = this.given[place];
    const [out, ...inputs] = wholeViews(task) ?? [];
    if (!out || inputs.length === 0 || depth > LONGEST_CHAIN) return undefined;
    const isOwn = this.isLocal(out.storage) && this.uses.get(out.storage)?.[0] === place;
    if (!isOwn || !isWhole(out) || this.changes[place] <= last) return undefined;
    const missing = new Set(
      inputs.map(({ storage }) => storage).filter((each) => !atHand.has(each)),
    );
    const chains = [...missing].map((storage) => {
      const source = this.uses.get(storage)?.[0] as number;
      const isResult = wholeViews(this.given[source])?.[0].storage === storage && source < place;
      return isResult ? this.chainFor(source, atHand, last, depth + 1) : undefined;
    });
    return chains.every((chain) => chain !== undefined) ? [...chains.flat(), task] : undefined;
  }
}

/** `isLocal` says which storages nothing but these tasks looks at. */
export function withRecomputation(
  given: readonly Task[],
  temporaries: Temporaries,
  isLocal: StorageTest,
): Task[] {
  return new Repeater(given, temporaries, isLocal).tasks.flat();
}
