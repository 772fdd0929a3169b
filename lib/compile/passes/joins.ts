// Makes attention write its results straight into the output of the `cat` that would copy them. The
// gradient of a packed qkv projection then needs no copy.
import { viewOf, type View } from '../../backend/view';
import { viewStrides } from '../../core/shape';
import { isWhole, soleLaunch, taskOf, usesByStorage, type StorageTest, type Task } from './task';

export function withoutJoins(given: readonly Task[], isLocal: StorageTest): Task[] {
  const tasks: (Task | undefined)[] = [...given];
  const uses = usesByStorage(given);
  given.forEach((task, place) => {
    const [part, source] = (task.name === 'cat' && soleLaunch(task, 'Pointwise')?.tensors) || [];
    if (!part || source?.dtype !== part.dtype || !isWhole(source) || !isLocal(source.storage))
      return;
    const { storage } = source;
    const [first, , third] = uses.get(storage) ?? [];
    const writer = tasks[first];
    const launch =
      writer && (soleLaunch(writer, 'AttentionBackward') ?? soleLaunch(writer, 'AttentionForward'));
    const at = launch?.tensors.findIndex((view) => view?.storage === storage) ?? -1;
    if (!launch || at < 0 || third !== undefined) return;

    // The results that are [batch, position, head, dim] may have any strides.
    const result = launch.tensors[at] as View;
    const { shape } = result;
    const strides = shape.length === 4 && isWhole(result) && viewStrides(part, shape);
    if (!strides) return;
    const tensors = launch.tensors.with(at, viewOf(part, { shape, strides }));
    const writes = writer.writes.map((written) => (written === storage ? part.storage : written));
    tasks[first] = taskOf(writer.name, writer.device, [{ ...launch, tensors }], writes);
    tasks[place] = undefined;
  });
  return tasks.filter((task) => task !== undefined);
}
