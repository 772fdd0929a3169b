// A mod is traced on every eager call, and is often a new closure each time. Reading a stack at each
// op would cost more than the trace, so only what is new is checked.
import { captureSite } from '../core/site';
import type { Callable } from './inspector';
import { checkParameters, sourceOf } from './parameters';
import { checkConditions } from './stack';

/** Closures with one text may have different helpers, so this many of them are checked in full. */
const CLOSURES = 32;

/** The sequences of ops that have passed, as a trie. */
type Paths = Map<string, Paths>;

const byText = new Map<string, { closures: number; readonly paths: Paths }>();
const passed = new WeakSet<Callable>();

let running: { paths: Paths; readonly isNew: boolean } | undefined;

/** Calls a mod, refusing what it does with tensors as if they were numbers. */
export function callChecked<Args extends unknown[]>(
  mod: (...args: Args) => unknown,
  args: Args,
): unknown {
  const text = sourceOf(mod);
  const known = byText.get(text) ?? { closures: 0, paths: new Map<string, Paths>() };
  byText.set(text, known);
  const isNew = known.closures < CLOSURES && !passed.has(mod);
  if (isNew) checkParameters(mod, args);
  const outer = running;
  running = { paths: known.paths, isNew };
  try {
    const result = mod(...args);
    if (isNew) {
      known.closures += 1;
      passed.add(mod);
    }
    return result;
  } finally {
    running = outer;
  }
}

/** For each op that is traced within `callChecked`. */
export function checkModOp(name: string): void {
  if (!running) return;
  const next = running.paths.get(name);
  if (running.isNew || !next) checkConditions(captureSite());
  const paths = next ?? new Map<string, Paths>();
  running.paths.set(name, paths);
  running.paths = paths;
}
