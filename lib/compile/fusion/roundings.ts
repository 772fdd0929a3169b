// Lets a pointwise kernel round its results to float8 itself, so that they need never be stored whole.
import { viewsOf } from '../../backend/kernels/launch';
import type { Storage } from '../../backend/storage';
import { sameShape } from '../../core/shape';
import { crossEntropyGradient } from '../../ir/cross-entropy';
import { BlocksEmitter, canPrecedeRoundings, type Rounding } from '../../ir/emit-blocks';
import { viewsBy, type Expression } from '../../ir/expr';
import { overMatrix } from '../../ir/matrix';
import { usesByStorage } from '../../memory/uses';
import { isWhole, soleLaunch, type StorageTest } from '../passes/task';
import { touchesOf, type Planned } from './expressions';
import { GeneratedKernel, type Kernels } from './kernel';

/** Adds to `kernels`, and leaves the units that it has. `isLocal` says which storages nothing but these units looks at. */
export function addRoundingKernels(
  kernels: Kernels,
  plan: readonly Planned[],
  isLocal: StorageTest,
): void {
  const roundingAt = (place: number): Rounding | undefined =>
    soleLaunch(plan[place].unit.tasks[0], 'ToFloat8Blocks');
  if (!plan.some((_, place) => roundingAt(place))) return;
  const touches = plan.map(touchesOf);
  const uses = usesByStorage(touches);
  const usesAfter = (storage: Storage, place: number): number[] =>
    uses.get(storage)?.filter((later) => later > place) ?? [];

  /** The places of the roundings of what `expression` writes, unless something changes that first. */
  const roundingsOf = (expression: Expression, place: number): number[] =>
    viewsBy(expression, 'write').flatMap((view) => {
      const later = usesAfter(view.storage, place);
      const change = later.find((at) => touches[at].writes.includes(view.storage)) ?? Infinity;
      return later.filter((at) => {
        const x = at < change && roundingAt(at)?.x;
        return x && x.dtype === view.dtype && isWhole(x) && isWhole(view);
      });
    });

  plan.forEach(({ unit, expression: composed }, place) => {
    const loss = soleLaunch(unit.tasks[0], 'CrossEntropyBackward');
    const given = loss ? crossEntropyGradient(loss) : composed;
    if (!given || kernels.has(place) || unit.group?.sums.length) return;
    const places = roundingsOf(given, place);
    const roundings = places.map((at) => roundingAt(at) as Rounding);
    const shape = roundings.at(0)?.x.shape;
    const expression = shape && overMatrix(given, shape);
    if (!expression || !roundings.every(({ x }) => sameShape(x.shape, shape))) return;
    if (!canPrecedeRoundings(expression, roundings)) return;
    const isWanted: StorageTest = (storage) =>
      !isLocal(storage) || usesAfter(storage, place).some((at) => !places.includes(at));
    const written = [
      ...viewsBy(expression, 'write').filter(({ storage }) => isWanted(storage)),
      ...roundings.flatMap((rounding) => viewsOf([rounding]).slice(1)),
    ];
    const names = [place, ...places].flatMap((at) => plan[at].unit.tasks.map(({ name }) => name));
    const code = new BlocksEmitter(expression, roundings, isWanted, isLocal);
    for (const at of places) kernels.set(at, null);
    kernels.set(place, new GeneratedKernel(names.join('+'), code, written));
  });
}
