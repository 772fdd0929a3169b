import { badArgument } from '../backend/errors';
import { currentScope, moveTo, runInScope, Scope } from './lifetime';
import { Tensor } from './tensor';

/** The tensors in a value, through arrays, maps, sets and objects' fields. */
export function tensorsIn(root: unknown): Tensor[] {
  if (root instanceof Tensor) return [root];
  const found: Tensor[] = [];
  if (typeof root !== 'object') return found;
  const reached = new Set([root]);
  for (const value of reached) {
    if (value instanceof Tensor) found.push(value);
    else if (typeof value === 'object' && value !== null && !ArrayBuffer.isView(value)) {
      const children: Iterable<unknown> =
        value instanceof Map || value instanceof Set ? value.values() : Object.values(value);
      for (const child of children) if (typeof child === 'object') reached.add(child);
    }
  }
  return found;
}

function scoped<T>(fn: () => T, followsAwait: boolean): T {
  const scope = new Scope(currentScope(), followsAwait);
  const succeed = <R>(result: R): R => (scope.close(tensorsIn(result)), result);
  const fail = (error: unknown): never => {
    scope.close([]);
    throw error;
  };
  let result: T;
  try {
    result = runInScope(scope, followsAwait, fn);
  } catch (error) {
    return fail(error);
  }
  return followsAwait && result instanceof Promise
    ? (result.then(succeed, fail) as T)
    : succeed(result);
}

/**
 * Runs `fn`, which may be async, and then frees the tensors that it made. It spares the result,
 * parameters, buffers, gradients, optimizer state and anything passed to `keep`. Until then it
 * frees only unreachable ones, and only once it has 512 MiB, so put it inside a loop and not around one.
 *
 * Scopes are optional. Without them the garbage collector frees tensors, and a loop's peak memory
 * is within twice its peak under `scope`, plus 256 MiB.
 */
export function scope<T>(fn: () => T): T {
  if (typeof fn !== 'function') throw badArgument('scope', 'fn', 'a function', fn);
  return scoped(fn, true);
}

/** `scope` for the library's own, synchronous code. */
export function temporaries<T>(fn: () => T): T {
  return scoped(fn, false);
}

/** Exempts a tensor from every enclosing `scope`. */
export function keep<T extends Tensor>(tensor: T): T {
  if (!(tensor instanceof Tensor)) throw badArgument('keep', 'tensor', 'a tensor', tensor);
  moveTo(tensor, undefined);
  return tensor;
}
