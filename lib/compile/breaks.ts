// Where a graph may break.
import { FlashtraceError } from '../backend/errors';
import { captureSite, userLine } from '../core/site';

/** `'explained'` allows breaks even within a function that has `fullgraph`. */
export type BreakPolicy = 'allowed' | 'forbidden' | 'explained';

let policy: BreakPolicy = 'allowed';

export function withBreaks<T>(wanted: BreakPolicy, fn: () => T): T {
  const outer = policy;
  policy = wanted;
  try {
    return fn();
  } finally {
    policy = outer;
  }
}

/** For a function with `fullgraph` that is inlined into another. */
export function withoutBreaks<T>(fn: () => T): T {
  return policy === 'explained' ? fn() : withBreaks('forbidden', fn);
}

function refuse(what: string, why: string): never {
  throw new FlashtraceError('GRAPH_BREAK', `${what} at ${userLine(captureSite())} ${why}`);
}

export function expectBreakAllowed(what: string): void {
  if (policy !== 'forbidden') return;
  refuse(
    what,
    'breaks the graph of a function compiled with fullgraph. Return the tensor and read it outside, or drop fullgraph',
  );
}

export function refuseBreakInBackward(what: string): never {
  refuse(
    what,
    "breaks the graph of a compiled function's backward pass, which must be whole. Call backward inside that function",
  );
}
