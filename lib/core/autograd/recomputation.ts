import { recomputations } from '../../backend/storage';

/**
 * Runs ops that repeat earlier ones on purpose, to save memory. Their outputs are tagged with a new
 * `recomputation` number, which stops the compiler from merging them with the originals.
 */
export function recomputing<T>(fn: () => T): T {
  const outer = recomputations.current;
  recomputations.current = ++recomputations.count;
  try {
    return fn();
  } finally {
    recomputations.current = outer;
  }
}
