// Lets an op write its result over an input that nothing reads again. A language model's logits are
// its largest tensor, and their gradient would otherwise double that at the step's peak of memory.
import type { Storage } from '../../backend/storage';
import { sameView, type View } from '../../backend/view';
import { usesByStorage } from '../../memory/uses';
import { isWhole, pointwiseViews, soleLaunch, type StorageTest, type Task } from './task';

/** For the kernels that allow it: the output, and the inputs that it may be. */
function overwritable(task: Task): readonly [View, ...View[]] | undefined {
  const both = soleLaunch(task, 'CrossEntropyAndGradient');
  if (both) return [both.dLogits, both.loss.logits];
  const gradient = soleLaunch(task, 'CrossEntropyBackward');
  return gradient ? [gradient.dLogits, gradient.logits] : pointwiseViews(task);
}

/** Maps each temporary that can reuse an input's memory to the storage that had that memory first. */
export function overwrites(
  tasks: readonly Task[],
  isTemporary: StorageTest,
): Map<Storage, Storage> {
  const uses = usesByStorage(tasks);
  const reused = new Map<Storage, Storage>();
  tasks.forEach((task, place) => {
    const [out, ...inputs] = overwritable(task) ?? [];
    if (!out || !isWhole(out) || !isTemporary(out.storage) || uses.get(out.storage)?.[0] !== place)
      return;
    const lastRead = inputs.find(
      (input) =>
        input.dtype === out.dtype &&
        input.storage !== out.storage &&
        isWhole(input) &&
        isTemporary(input.storage) &&
        uses.get(input.storage)?.at(-1) === place &&
        inputs.every((other) => other.storage !== input.storage || sameView(other, input)),
    );
    if (lastRead) reused.set(out.storage, reused.get(lastRead.storage) ?? lastRead.storage);
  });
  return reused;
}
