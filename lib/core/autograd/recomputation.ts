import { eras } from '../../backend/storage';

/**
 * Runs ops that repeat earlier ones on purpose, to save memory. The storages that they make are of
 * a new era, and the compiler merges repeated ops only within one.
 */
export function recomputing<T>(fn: () => T): T {
  const outer = eras.current;
  eras.current = ++eras.count;
  try {
    return fn();
  } finally {
    eras.current = outer;
  }
}
