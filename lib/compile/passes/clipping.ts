// Lets Adam scale the gradients as it reads them, so that clipping needs no pass of its own to do so.
import type { Launch } from '../../backend/kernels/launch';
import { sameView, type View } from '../../backend/view';
import { usesByStorage } from '../../memory/uses';
import { soleLaunch, taskOf, type Task } from './task';

const storagesOf = (views: readonly View[]): View['storage'][] => views.map((x) => x.storage);

export function withClippingInAdam(given: readonly Task[]): readonly Task[] {
  if (!given.some((task) => soleLaunch(task, 'ScaleAll'))) return given;
  const tasks: (Task | undefined)[] = [...given];
  const uses = usesByStorage(given);
  given.forEach((task, place) => {
    const scaling = soleLaunch(task, 'ScaleAll');
    if (!scaling) return;
    const { factor } = scaling;
    const left = new Map(scaling.tensors.map((view) => [view.storage, view]));
    const nextUse = ({ storage }: View): number | undefined =>
      uses.get(storage)?.find((later) => later > place);
    if (left.size < scaling.tensors.length || nextUse(factor) !== undefined) return;
    for (const next of new Set(scaling.tensors.flatMap((view) => nextUse(view) ?? []))) {
      const adam = soleLaunch(given[next], 'Adam');
      if (!adam || adam.skip) continue;
      const grads = adam.tensors.map(({ grad }) => grad);
      const isScaled = (grad: View): boolean => {
        const scaled = left.get(grad.storage);
        return !!scaled && sameView(scaled, grad) && nextUse(grad) === next;
      };
      // A gradient that two weights share, or that Adam also writes, would be scaled twice or late.
      const all = [...storagesOf(grads), ...new Set(given[next].writes)];
      if (!grads.every(isScaled) || new Set(all).size < all.length) continue;
      const launch: Launch = { ...adam, gradScale: factor };
      const writes = [...given[next].writes, ...storagesOf(grads)];
      tasks[next] = taskOf(`${task.name}+${given[next].name}`, task.device, [launch], writes);
      for (const { storage } of grads) left.delete(storage);
    }
    const tensors = [...left.values()];
    tasks[place] =
      tensors.length > 0
        ? taskOf(task.name, task.device, [{ ...scaling, tensors }], storagesOf(tensors))
        : undefined;
  });
  return tasks.filter((task) => task !== undefined);
}
