// Which storages a call's results and arguments lead to.
import type { Storage } from '../../backend/storage';
import { Tensor } from '../../core/tensor';

const MAX_OBJECTS = 64;

/** No getter is called, since the eager function would call none. */
function childrenOf(value: object): Iterable<unknown> {
  if (Array.isArray(value)) return value as unknown[];
  if (value instanceof Map || value instanceof Set) return value.values();
  const names = Object.keys(value).slice(0, MAX_OBJECTS);
  return names.map((name): unknown => Object.getOwnPropertyDescriptor(value, name)?.value);
}

/** The storages that `roots` lead to. Undefined where that takes more than a short search. */
export function storagesIn(...queue: unknown[]): Set<Storage> | undefined {
  const found = new Set<Storage>();
  for (const value of queue) {
    if (value instanceof Tensor) found.add(value.storage);
    else if (typeof value === 'object' && value !== null && !ArrayBuffer.isView(value)) {
      for (const child of childrenOf(value)) if (queue.push(child) > MAX_OBJECTS) return undefined;
    }
  }
  return found;
}
