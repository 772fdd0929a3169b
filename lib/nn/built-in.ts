import { badArgument } from '../backend/errors';
import { unwatched } from './calls';
import type { Layer } from './layers';

const forwards = new WeakSet<object>();

/** Called once, as the package loads, with all that `ft.nn` exports. */
export function noteBuiltIn(exports: object): void {
  for (const { prototype } of Object.values(exports) as { prototype?: { forward?: object } }[])
    if (prototype?.forward) forwards.add(unwatched(prototype.forward));
}

/**
 * Whether the `forward` of `layer` is one that `ft.nn` ships, and no program has replaced it. Such a
 * layer's ops depend only on its fields and its input, so `capture` may skip it while those are unchanged.
 */
export function isBuiltIn(layer: Layer): boolean {
  const forward = (layer as { forward?: unknown } | null)?.forward;
  if (typeof forward === 'function') return forwards.has(unwatched(forward));
  throw badArgument('isBuiltIn', 'layer', 'an object with a forward method', layer);
}
