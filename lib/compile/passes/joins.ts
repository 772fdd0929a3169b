// Makes attention write its results straight into the output of the `cat` that would copy them. The
// gradient of a packed qkv projection then needs no copy.
import { mapViews, viewsOf } from '../../backend/kernels/launch';
import { viewOf } from '../../backend/view';
import { viewStrides } from '../../core/shape';
import { usesByStorage } from '../../memory/uses';
import { isWhole, pointwiseViews, soleLaunch, taskOf, type StorageTest, type Task } from './task';

export function withoutJoins(given: readonly Task[], isLocal: StorageTest): Task[] {
  const tasks: (Task | undefined)[] = [...given];
  const uses = usesByStorage(given);
  given.forEach((task, place) => {
    const [part, source] = (task.name === 'cat' && pointwiseViews(task)) || [];
    if (!part || source?.dtype !== part.dtype || !isWhole(source) || !isLocal(source.storage))
      return;
    const { storage } = source;
    const [first, , third] = uses.get(storage) ?? [];
    const writer = tasks[first];
    const launch =
      writer && (soleLaunch(writer, 'AttentionBackward') ?? soleLaunch(writer, 'AttentionForward'));
    const result = launch && viewsOf([launch]).find((view) => view.storage === storage);
    if (!result || third !== undefined) return;

    // The results that are [batch, position, head, dim] may have any strides.
    const { shape } = result;
    const strides = shape.length === 4 && isWhole(result) && viewStrides(part, shape);
    if (!strides) return;
    const moved = mapViews(launch, (view) =>
      view === result ? viewOf(part, { shape, strides }) : view,
    );
    const writes = writer.writes.map((written) => (written === storage ? part.storage : written));
    tasks[first] = taskOf(writer.name, writer.device, [moved], writes);
    tasks[place] = undefined;
  });
  return tasks.filter((task) => task !== undefined);
}
