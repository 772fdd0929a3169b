// Lets a pointwise kernel round its results to float8 itself, so that they need never be stored whole.
import { viewsOf } from '../../backend/kernels/launch';
import { Storage } from '../../backend/storage';
import { sameShape } from '../../core/shape';
import { crossEntropyGradient } from '../../ir/cross-entropy';
import { BlocksEmitter, canPrecedeRoundings, type Rounding } from '../../ir/emit-blocks';
import { reducesRow, viewsBy, type Expression } from '../../ir/expr';
import { overMatrix } from '../../ir/matrix';
import { pruned, withRecomputed } from '../../ir/recompute';
import { read, traceElements, write } from '../../ir/trace';
import { usesByStorage } from '../../memory/uses';
import { isWhole, soleLaunch, type StorageTest } from '../passes/task';
import type { Temporaries } from '../passes/temporaries';
import { touchesOf, type Planned } from './expressions';
import { GeneratedKernel, rowKernel, type Kernels } from './kernel';

/**
 * A tile of a rounding does not hold whole rows. So work along rows, such as a norm, is cut in two where
 * that moves fewer bytes: its statistics, and a pointwise rest that gives the matrices to be rounded.
 */
function cutAfterStatistics(
  whole: Expression,
  roundings: readonly Rounding[],
  temporaries: Temporaries,
  isWanted: StorageTest,
): [statistics: Expression, rest: Expression] | undefined {
  const stored = viewsBy(whole, 'write');
  const results = stored.filter(({ storage }) => roundings.some(({ x }) => x.storage === storage));
  const copying = traceElements(whole.shape, () => results.forEach((x) => write(x, read(x))));
  const cut = withRecomputed(whole, copying, {
    isKept: ({ storage: { serial } }, access) =>
      access === 'write' || !stored.some(({ storage }) => storage.serial === serial),
    isWanted,
    temporary: (bytes) => temporaries.add(new Storage(results[0].storage.device, bytes)),
  });
  if (!cut) return undefined;
  const [statistics, rest] = cut;
  const isRead: StorageTest = (wanted) =>
    viewsBy(rest, 'read').some(({ storage }) => storage === wanted);
  const isResult: StorageTest = (wanted) => results.some(({ storage }) => storage === wanted);
  return [
    pruned(statistics, (storage) => isRead(storage) || (isWanted(storage) && !isResult(storage))),
    rest,
  ];
}

/** Adds to `kernels`, and leaves the units that it has. `isLocal` says which storages nothing but these units looks at. */
export function addRoundingKernels(
  kernels: Kernels,
  plan: readonly Planned[],
  temporaries: Temporaries,
  isLocal: StorageTest,
  specialised: boolean,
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
    if (!shape || !roundings.every(({ x }) => sameShape(x.shape, shape))) return;
    const isWanted: StorageTest = (storage) =>
      !isLocal(storage) || usesAfter(storage, place).some((at) => !places.includes(at));
    const needsRows = unit.group && given.steps.some(reducesRow);
    const [statistics, rest = given] =
      (needsRows && cutAfterStatistics(given, roundings, temporaries, isWanted)) || [];
    const expression = overMatrix(rest, shape);
    if (!expression || !canPrecedeRoundings(expression, roundings)) return;
    const written = [
      ...viewsBy(expression, 'write').filter(({ storage }) => isWanted(storage)),
      ...roundings.flatMap((rounding) => viewsOf([rounding]).slice(1)),
    ];
    const names = [place, ...places].flatMap((at) => plan[at].unit.tasks.map(({ name }) => name));
    const code = new BlocksEmitter(expression, roundings, isWanted, isLocal);
    for (const at of places) kernels.set(at, null);
    const before = statistics && unit.group ? [rowKernel(unit.group, statistics, specialised)] : [];
    kernels.set(place, [...before, new GeneratedKernel(names.join('+'), code, written)]);
  });
}
