// An optimizer's state has each parameter's tensors under an index, as `0.step`, and gives the index
// of each name, as `parameterIndex.head.weight`. Loading goes by the names.
import { badArgument, describe, FlashtraceError } from '../backend/errors';
import { expect, expectShape, expectTensor, KINDS } from '../core/checks';
import type { Tensor } from '../core/tensor';
import { namesOf } from '../nn/names';
import type { StateDict } from '../nn/state';
import { full } from '../ops/creation';

export const INDEX_PREFIX = 'parameterIndex.';

/** Of one parameter: several if it is tied, and none if no module has listed it. */
export type Names = readonly string[];

/** Where two models use one name, the second is `weight#2`. */
export function distinctNames(parameters: readonly Tensor[]): Names[] {
  const uses = new Map<string, number>();
  return parameters.map((parameter) =>
    namesOf(parameter).map((name) => {
      const count = (uses.get(name) ?? 0) + 1;
      uses.set(name, count);
      return count > 1 ? `${name}#${count}` : name;
    }),
  );
}

export function indexByName(names: readonly Names[]): [string, number][] {
  return names.flatMap((aliases, i) => aliases.map((name): [string, number] => [name, i]));
}

export function indexEntries(names: readonly Names[]): [string, Tensor][] {
  return indexByName(names).map(([name, i]) => [
    INDEX_PREFIX + name,
    full([], i, { dtype: 'int32' }),
  ]);
}

export function readIndexEntries(state: StateDict): [string, number][] {
  return Object.keys(state)
    .filter((key) => key.startsWith(INDEX_PREFIX))
    .map((key) => {
      expectShape('loadStateDict', key, expectTensor('loadStateDict', key, state[key]), []);
      const index = expect('loadStateDict', key, state[key].item(), KINDS.size);
      return [key.slice(INDEX_PREFIX.length), index];
    });
}

/** Whether one name is a suffix of the other, as `weight` is of `head.weight`. */
function areNested(first: string, second: string): boolean {
  const [a, b] = [first, second].map((name) => `.${name.replace(/#\d+$/, '')}`);
  return a.endsWith(b) || b.endsWith(a);
}

/** The saved index of each parameter. Those with no matching name are matched in order. */
export function matchByName(saved: ReadonlyMap<string, number>, names: readonly Names[]): number[] {
  const free = new Set(names.keys());
  const matched = names.map((aliases) => {
    const index = aliases.map((name) => saved.get(name)).find((i) => i !== undefined);
    if (index === undefined || free.delete(index)) return index;
    const expected = `that of an optimizer with these ${names.length} parameters`;
    throw badArgument('loadStateDict', 'state', expected, [...saved.keys()]);
  });
  const savedNames = names.map((): string[] => []);
  for (const [name, index] of saved) savedNames.at(index)?.push(name);
  const rest = free.values();
  return matched.map((known, i) => {
    if (known !== undefined) return known;
    const index = rest.next().value as number;
    const [theirs, ours] = [savedNames[index], names[i]];
    if (!theirs.length || !ours.length || theirs.some((a) => ours.some((b) => areNested(a, b))))
      return index;
    throw new FlashtraceError(
      'INVALID_ARGUMENT',
      `loadStateDict: the state has nothing for the parameter ${describe(ours.at(-1))}, and has ${describe(theirs.at(-1))} in its place. If that was renamed, rename its key under ${INDEX_PREFIX} too`,
    );
  });
}

/** The state with no names, and with what was under `order[i]` under `i`. */
export function renumbered(state: StateDict, order: readonly number[]): StateDict {
  const places = new Map(order.map((saved, i) => [String(saved), String(i)]));
  return Object.fromEntries(
    Object.entries(state)
      .filter(([key]) => !key.startsWith(INDEX_PREFIX))
      .map(([key, value]) => [key.replace(/^\d+(?=\.)/, (i) => places.get(i) ?? i), value]),
  );
}
