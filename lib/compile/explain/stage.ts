import type { Executable } from '../run/executable';

export interface BreakReason {
  readonly reason: string;
  readonly file: string;
  readonly line: number;
}

/** @internal A graph or a break, in the order in which they came. */
export type Stage = Pick<Executable, 'nodes' | 'kernels'> | BreakReason;
