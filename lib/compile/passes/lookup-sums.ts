// Adds up a few looked-up rows as they are loaded, as when a token collects its experts' results. The sum
// then has the shape of the work around it, and fuses with that.
import type { Launch } from '../../backend/kernels/launch';
import { viewOf } from '../../backend/view';
import { isFloating } from '../../core/dtype';
import { fusible, memberOf, type Member } from '../../ir/member';
import { usesByStorage } from '../../memory/uses';
import { isWhole, joinedTask, soleLaunch, type StorageTest, type Task } from './task';

/** Each term has a load of its own in the kernel. */
const MOST_TERMS = 8;

/** `lookup` and then `sum` as one member, if that sums runs of whole rows. */
function summing(lookup: Member, { kind, x, out, scale }: Launch<'Reduce'>): Member | undefined {
  const [[index], [rows], [count, terms, columns]] = [lookup.reads, lookup.writes, x.shape];
  const isOfRows = x.storage === rows.storage && isWhole(x) && columns === lookup.columns;
  if (kind !== 'sum' || !isOfRows || !isFloating(x.dtype) || terms > MOST_TERMS) return undefined;
  const shape = [count, columns];
  return {
    shape,
    columns,
    isSeveralKernels: true,
    reads: Array.from({ length: terms }, (_, term) =>
      viewOf(index, { shape, strides: [terms, 0], offset: index.offset + term }),
    ),
    writes: [viewOf(out, { shape, strides: [columns, 1] })],
    body: (...indices) => [
      indices
        .flatMap((row) => lookup.body(row))
        .reduce((total, term) => total.add(term))
        .mul(scale),
    ],
  };
}

/** `isLocal` says which storages nothing but these tasks looks at. No later pass may move their tensors. */
export function withLookupSums(given: readonly Task[], isLocal: StorageTest): Task[] {
  const tasks: (Task | undefined)[] = [...given];
  const uses = usesByStorage(given);
  given.slice(1).forEach((task, place) => {
    const [gather, sum] = [soleLaunch(given[place], 'Gather'), soleLaunch(task, 'Reduce')];
    if (!gather || !sum || !isWhole(gather.rows)) return;
    const { storage } = gather.rows;
    const lookup = isLocal(storage) && uses.get(storage)?.length === 2 && memberOf([gather]);
    const member = lookup && summing(lookup, sum);
    if (!member) return;
    tasks[place] = undefined;
    tasks[place + 1] = joinedTask(
      [given[place], task],
      fusible([gather, sum], () => member),
    );
  });
  return tasks.filter((task) => task !== undefined);
}
