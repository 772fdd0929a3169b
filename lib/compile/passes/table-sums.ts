// Adds an embedding's gradient to the rows that it touches, where the table has another gradient
// already: that of a tied output layer, or of an earlier batch.
import type { Launch } from '../../backend/kernels/launch';
import type { Storage } from '../../backend/storage';
import { viewOf } from '../../backend/view';
import { usesByStorage } from '../../memory/uses';
import {
  isWhole,
  pointwiseViews,
  redirected,
  soleLaunch,
  taskOf,
  type StorageTest,
  type Task,
} from './task';

/** `isLocal` says which storages nothing but these tasks looks at. */
export function withTableSums(given: readonly Task[], isLocal: StorageTest): readonly Task[] {
  if (!given.some((task) => soleLaunch(task, 'ScatterSum'))) return given;
  const tasks: (Task | undefined)[] = [...given];
  const uses = usesByStorage(given);
  given.forEach((task, place) => {
    const scatter = soleLaunch(task, 'ScatterSum');
    if (!scatter || scatter.distinct || !isLocal(scatter.table.storage)) return;
    const { table } = scatter;
    const [, next, other] = uses.get(table.storage) ?? [];
    const sum = next === place + 1 && other === undefined ? tasks[next] : undefined;
    const views = (sum && soleLaunch(sum, 'Pointwise')?.fn === 'add' && pointwiseViews(sum)) || [];
    const [out, ...terms] = views;
    const held = terms.find(({ storage }) => storage !== table.storage);
    const areAlike = views.every(
      (view) =>
        view.dtype === 'float32' && isWhole(view) && view.storage.bytes === table.storage.bytes,
    );
    if (!out || !held || terms.length < 2 || !areAlike || out.storage === table.storage) return;
    if (task.uses.includes(out.storage) || task.uses.includes(held.storage)) return;
    if (held.storage !== out.storage) {
      // What would have been added is made in the result from the start.
      const places = uses.get(held.storage) ?? [];
      if (!isLocal(held.storage) || places.at(-1) !== next || uses.get(out.storage)?.[0] !== next)
        return;
      const swap = (storage: Storage): Storage =>
        storage === held.storage ? out.storage : storage;
      for (const at of places) tasks[at] &&= redirected(tasks[at], swap);
      uses.set(out.storage, [...places, ...(uses.get(out.storage) ?? [])]);
    }
    const launch: Launch = { ...scatter, table: viewOf(out, table), adds: true };
    tasks[place] = undefined;
    tasks[next] = taskOf(`${task.name}+add`, task.device, [launch], [out.storage]);
  });
  return tasks.filter((task) => task !== undefined);
}
