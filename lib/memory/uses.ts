import type { Storage } from '../backend/storage';

/** The places in `tasks` at which each storage is used, in order. */
export function usesByStorage(
  tasks: readonly { readonly uses: readonly Storage[] }[],
): Map<Storage, number[]> {
  const places = new Map<Storage, number[]>();
  tasks.forEach(({ uses }, place) => {
    for (const storage of uses) {
      const list = places.get(storage) ?? [];
      if (list.at(-1) !== place) list.push(place);
      places.set(storage, list);
    }
  });
  return places;
}

/** The places in `tasks` at which each storage is written, in order. */
export function writesByStorage(
  tasks: readonly { readonly writes: readonly Storage[] }[],
): Map<Storage, number[]> {
  return usesByStorage(tasks.map(({ writes }) => ({ uses: writes })));
}
