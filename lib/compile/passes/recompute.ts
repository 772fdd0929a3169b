// Computes an activation again in the backward pass, where that costs only a write: its derivative's
// kernel reads the same input. A GPT then keeps a fifth less between the passes.
import { Storage } from '../../backend/storage';
import { sameView, type View } from '../../backend/view';
import { usesByStorage } from '../../memory/uses';
import { isWhole, pointwiseViews, redirected, type StorageTest, type Task } from './task';
import type { Temporaries } from './temporaries';

/** In tasks: how near the activation's later uses must be to its derivative, and how long it must have been unused. */
const NEAR = 6;
const LONG = 16;

function readsAll(task: Task, inputs: readonly View[]): boolean {
  const read = pointwiseViews(task)?.slice(1) ?? [];
  return inputs.every((input) => read.some((view) => sameView(view, input)));
}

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

export function withRecomputation(
  given: readonly Task[],
  temporaries: Temporaries,
  isLocal: StorageTest,
): Task[] {
  const tasks = [...given];
  const uses = usesByStorage(tasks);
  const changes = nextChanges(given);
  const repeats = new Map<number, Task[]>();
  given.forEach((task, place) => {
    const [out, ...inputs] = pointwiseViews(task) ?? [];
    if (!out) return;
    const places = uses.get(out.storage) ?? [];
    if (inputs.length === 0 || places[0] !== place || !isWhole(out)) return;
    const resumed = places.findLastIndex((at, i) => at - places[i - 1] >= LONG);
    if (resumed < 0 || !isLocal(out.storage)) return;
    const late = places.slice(resumed);

    const near = Array.from({ length: 2 * NEAR + 1 }, (_, i) => late[0] - NEAR + i);
    const derivative = near.find((at) => at in tasks && readsAll(tasks[at], inputs));
    // A derivative that reads the result too would gain nothing.
    if (derivative === undefined || late.includes(derivative)) return;
    if (changes[place] <= late[late.length - 1]) return;

    const again = temporaries.add(new Storage(task.device, out.storage.bytes));
    const swap = (storage: Storage): Storage => (storage === out.storage ? again : storage);
    for (const at of late) tasks[at] = redirected(tasks[at], swap);
    repeats.set(late[0], [...(repeats.get(late[0]) ?? []), redirected(task, swap)]);
  });
  return tasks.flatMap((task, place) => [...(repeats.get(place) ?? []), task]);
}
