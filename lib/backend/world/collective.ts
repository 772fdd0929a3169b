/** In the order of `Collective::Kind` in native/common/collective.h. */
export const COLLECTIVES = [
  'allReduce',
  'allGather',
  'reduceScatter',
  'allToAll',
  'allReduceStart',
  'allReduceWait',
] as const;

export type CollectiveName = (typeof COLLECTIVES)[number];

/** Ranks of the world, in the order of their parts. */
export type Ranks = readonly number[];

/** An engine's number for each group, which `form` makes at first use. */
export function groupNumbers(form: (ranks: Ranks) => number): (ranks: Ranks) => number {
  const numbers = new Map<string, number>();
  return (ranks) => {
    const key = ranks.join();
    if (!numbers.has(key)) numbers.set(key, form(ranks));
    return numbers.get(key) as number;
  };
}
