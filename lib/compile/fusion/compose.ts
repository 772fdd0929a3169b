// A group as one expression, which is its members' bodies in turn.
import type { Storage } from '../../backend/storage';
import { sameView, type View } from '../../backend/view';
import type { Expression } from '../../ir/expr';
import { accumulate } from '../../ir/rows';
import { read, rounded, traceElements, write, type Scalar } from '../../ir/trace';
import { type StorageTest } from '../passes/task';
import type { Group } from './group';

/**
 * It stores only what `isWanted` elsewhere. Every load comes first, so that all are in flight at once,
 * and every store last.
 */
export function compose({ shape, parts }: Group, isWanted: StorageTest): Expression {
  const members = parts.map(({ member }) => member);
  const stored = members
    .flatMap(({ writes }) => writes.filter(({ storage }) => isWanted(storage)))
    .filter((view, i, all) => all.findIndex((other) => sameView(other, view)) === i);

  return traceElements(shape, () => {
    const known: { view: View; value: Scalar }[] = [];
    const valueOf = (view: View): Scalar | undefined =>
      known.findLast((entry) => sameView(entry.view, view))?.value;

    const written = new Set<Storage>();
    for (const { reads, writes } of members) {
      for (const view of reads)
        if (!written.has(view.storage) && !valueOf(view)) known.push({ view, value: read(view) });
      for (const { storage } of writes) written.add(storage);
    }
    for (const { reads, writes, sums = [], body } of members) {
      const results = body(...(reads.map(valueOf) as Scalar[]));
      writes.forEach((view, i) => known.push({ view, value: rounded(view.dtype, results[i]) }));
      sums.forEach(({ of }, i) => accumulate(of, results[writes.length + i]));
    }
    for (const view of stored) write(view, valueOf(view) as Scalar);
  });
}
