// On Hopper, lets grouped products look up their rows themselves. A mixture of experts then never stores a
// copy of each token for each of its experts.
import type { Launch } from '../../backend/kernels/launch';
import { BYTES, viewOf, type View } from '../../backend/view';
import { countOf, sameShape } from '../../core/shape';
import type { Hopper } from '../../ir/product';
import { usesByStorage } from '../../memory/uses';
import { Footprint, isWhole, soleLaunch, taskOf, type StorageTest, type Task } from './task';

/** Within the limit of native/binding/decode.cc, which counts the rows' padding too. */
const MOST_TABLE_ELEMENTS = 2 ** 33;

/** The same product on the table, if it reads the looked-up rows as the rows that it groups. */
function lookingUp(
  product: Launch<'GroupedMatmul'>,
  { table, rows, indices: [index] }: Launch<'Gather'>,
): Launch<'GroupedMatmul'> | undefined {
  const [count, [length, width]] = [countOf(index.shape), table.shape];
  const isAlongDepth = product.out.shape.length === 3;
  const asTable = (operand: View, isTransposed: boolean): View | undefined => {
    const ordered = (pair: number[]): number[] => (isTransposed ? pair.toReversed() : pair);
    const strides = ordered([width, 1]);
    const isRows =
      operand.storage === rows.storage &&
      operand.dtype === rows.dtype &&
      sameShape(operand.shape, [1, ...ordered([count, width])]) &&
      sameShape(operand.strides.slice(1), strides);
    const shape = [1, ...ordered([length, width])];
    return isRows ? viewOf(table, { shape, strides: [0, ...strides] }) : undefined;
  };
  const { a, b, bias, out, rowsOfA, rowsOfB } = product;
  const operands = [a, b, bias, out].filter((view) => view?.storage === rows.storage);
  if (rowsOfA || rowsOfB || operands.length > 1) return undefined;
  const [left, right] = [asTable(a, isAlongDepth), isAlongDepth ? asTable(b, false) : undefined];
  if (left) return { ...product, a: left, rowsOfA: index };
  return right && { ...product, b: right, rowsOfB: index };
}

/** The table lasts as long as its rows would have, so it must be no larger. */
function suits({ table, rows, indices }: Launch<'Gather'>): boolean {
  const elements = countOf(table.shape);
  const isMatrix = indices.length === 1 && table.shape.length === 2 && table.shape[1] % 8 === 0;
  const fits = elements > 0 && elements <= Math.min(countOf(rows.shape), MOST_TABLE_ELEMENTS);
  return isMatrix && fits && BYTES[table.dtype] === 2 && isWhole(rows);
}

/** `isLocal` says which storages nothing but these tasks looks at. */
export function withGroupedLookups(
  given: readonly Task[],
  isLocal: StorageTest,
  chip: Hopper,
): Task[] {
  const tasks: (Task | undefined)[] = [...given];
  const uses = usesByStorage(given);
  given.forEach((task, place) => {
    const gather = soleLaunch(task, 'Gather');
    if (!gather || !suits(gather) || !isLocal(gather.rows.storage)) return;
    const [first, ...readers] = uses.get(gather.rows.storage) ?? [];
    const products = readers.flatMap((at) => {
      const product = soleLaunch(tasks[at] ?? given[at], 'GroupedMatmul');
      return (product && lookingUp(product, gather)) ?? [];
    });
    // A lookup takes the widest tiles, which a small product would not fill.
    const isLarge = ({ out: { shape } }: Launch<'GroupedMatmul'>): boolean =>
      chip.isFilledBy({ shape: [countOf(shape.slice(0, -1)), shape[shape.length - 1]] });
    if (first !== place || products.length < readers.length || !products.every(isLarge)) return;
    const sources = new Footprint().add({ uses: task.uses, writes: [] });
    const between = given.slice(place + 1, (readers.at(-1) ?? place) + 1);
    if (between.some((other) => sources.conflictsWith(other))) return;
    tasks[place] = undefined;
    readers.forEach((at, i) => {
      const { name, device, writes } = given[at];
      tasks[at] = taskOf(`${task.name}+${name}`, device, [products[i]], writes);
    });
  });
  return tasks.filter((task) => task !== undefined);
}
