import { ENUMS } from '../kernels/enums';

export const COLLECTIVES = ENUMS.CollectiveKind;

export type CollectiveName = (typeof COLLECTIVES)[number];

/** Ranks of the world, in the order of their parts. */
export type Ranks = readonly number[];

/** One call of a collective, without its data. */
export interface Collective {
  readonly kind: CollectiveName;
  readonly ranks: Ranks;
  /** For `sendRecv`: the ranks of the world that this one sends to, and receives from. */
  readonly to?: number;
  readonly from?: number;
  /** Whether it runs beside later work, until the next `wait`. */
  readonly overlaps?: boolean;
}

/** The places of `to` and `from` in the group. */
export function peersOf({ ranks, to = ranks[0], from = ranks[0] }: Collective): [number, number] {
  return [ranks.indexOf(to), ranks.indexOf(from)];
}

/** An engine's number for each group, which `form` makes at first use. */
export function groupNumbers(form: (ranks: Ranks) => number): (ranks: Ranks) => number {
  const numbers = new Map<string, number>();
  return (ranks) => {
    const key = ranks.join();
    if (!numbers.has(key)) numbers.set(key, form(ranks));
    return numbers.get(key) as number;
  };
}
