// Running JavaScript's collector on demand, which is how a loop that never awaits gets memory back.
import { setFlagsFromString } from 'node:v8';
import { runInNewContext, runInThisContext } from 'node:vm';
import { FlashtraceError } from './errors';

const { Bun } = globalThis as { Bun?: { gc(synchronous: boolean): void } };

let gc: ((options?: { type: 'minor' }) => void) | undefined;

/** How many full collections have been forced. Each leaves all that survives in the old generation. */
export let fullCollections = 0;

/**
 * When it returns, the addons' weak references to what it collected are empty. Under Bun every
 * collection is full, and a stale word on the stack can keep an unreachable object through one.
 */
export function collect(full: boolean): void {
  if (Bun) return Bun.gc(true);
  if (!gc) {
    setFlagsFromString('--expose-gc');
    gc = runInNewContext('gc') as NonNullable<typeof gc>;
  }
  fullCollections += Number(full);
  if (full) gc();
  else gc({ type: 'minor' });
}

/**
 * V8 optimises hot closures on other threads, and each such job keeps its closure's variables alive through
 * any collection. Only this intrinsic waits for them. Without it a few more objects survive.
 */
export function awaitOptimiser(): void {
  if (Bun) return;
  setFlagsFromString('--allow-natives-syntax');
  try {
    runInThisContext('%FinalizeOptimization()');
  } catch {
    // This V8 has no such intrinsic.
  } finally {
    if (!process.execArgv.includes('--allow-natives-syntax'))
      setFlagsFromString('--no-allow-natives-syntax');
  }
}

/** Deno empties no weak N-API reference amid synchronous code, even in a forced collection. */
export function expectCollector(): void {
  if (!process.versions.deno) return;
  throw new FlashtraceError(
    'NOT_SUPPORTED',
    `flashtrace does not run under Deno (this is ${process.versions.deno}), which cannot free tensors' memory during a loop. Use Node or Bun`,
  );
}
