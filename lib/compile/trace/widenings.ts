// Finds the 16-bit tensors that a recording casts to float32, so that a body can keep one of them in place
// of its cast. The backward pass that made it may not have run, and so has left no handle on it.
import { BYTES, type View } from '../../backend/view';
import { isFloating } from '../../core/dtype';
import { isWhole } from '../passes/task';
import type { Position } from './recordings';

const found = new WeakMap<Position, ReadonlyMap<number, View>>();

/** By the slot of its result: the input of each such cast, if neither has been written again by `end`. */
export function wideningsAt(end: Position): ReadonlyMap<number, View> {
  const known = found.get(end);
  if (known) return known;
  const [widenings, writtenLater] = [new Map<number, View>(), new Set<number>()];
  for (const { node } of end.path().reverse()) {
    const views = node.op.name === 'cast' ? ([node.args.x, node.out] as View[]) : [];
    const isIntact = (view: View): boolean =>
      isFloating(view.dtype) && isWhole(view) && !writtenLater.has(view.storage.slot);
    if (views.length > 0 && views.every(isIntact) && BYTES[views[0].dtype] < BYTES[views[1].dtype])
      widenings.set(views[1].storage.slot, views[0]);
    for (const { slot } of node.writes) writtenLater.add(slot);
  }
  found.set(end, widenings);
  return widenings;
}
