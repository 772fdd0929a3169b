import { KINDS, readOptions } from '../core/checks';
import { expectSyncFunction } from '../core/mode';
import { Compiler } from './compiler';
import type { AnyFunction, Compilable, Compiled, CompileOptions } from './types';

const compilers = new WeakMap<AnyFunction, Compiler>();

/** @internal */
export function compilerOf(fn: AnyFunction): Compiler | undefined {
  return compilers.get(fn);
}

export function isModule(target: Compilable): target is { forward: AnyFunction } {
  return typeof target === 'object' && typeof target?.forward === 'function';
}

function compileFunction(fn: AnyFunction, options: CompileOptions): Compiled<AnyFunction> {
  expectSyncFunction('compile', fn);
  const compiler = new Compiler(fn, options);
  function compiled(this: unknown, ...args: unknown[]): unknown {
    return compiler.call(this, args);
  }
  compilers.set(compiled, compiler);
  return Object.defineProperties(compiled, {
    name: { value: fn.name },
    stats: { get: () => ({ ...compiler.stats }), enumerable: true },
    retraceReasons: { get: () => [...compiler.reasons.list], enumerable: true },
  }) as unknown as Compiled<AnyFunction>;
}

/** The same module, but for `forward` and what that reports. */
function compileModule(module: { forward: AnyFunction }, options: CompileOptions): object {
  const forward = compileFunction(module.forward.bind(module), options);
  const proxy: object = new Proxy(module, {
    get(target, name) {
      if (name === 'forward') return forward;
      if (name === 'stats' || name === 'retraceReasons') return forward[name];
      const member: unknown = Reflect.get(target, name);
      if (typeof member !== 'function' || name === 'constructor' || Object.hasOwn(target, name))
        return member;
      // Private fields belong to the module itself.
      return (...args: unknown[]): unknown => {
        const result: unknown = Reflect.apply(member, target, args);
        return result === target ? proxy : result;
      };
    },
    set: (target, name, value) => Reflect.set(target, name, value),
  });
  return proxy;
}

/**
 * Makes a function, or a module's `forward`, faster without changing what it does. The body runs on
 * every call, and its kernels are gathered into one fused graph, which is built once and reused.
 * For a module it returns a proxy, which shares the module's parameters and state.
 *
 * - The body must be synchronous. Its arguments and results may be any values, and no later call
 *   overwrites a result. If it throws, the ops before the throw have run.
 * - `backward` may be called in the body or on its results, and is compiled either way. A compiled
 *   function that is called inside another is inlined.
 * - Random draws match eager mode's. Other results may differ by rounding, unless
 *   `setDeterministic` is on.
 * - Reading a tensor's values breaks the graph in two. So do `synchronize`, moving a module,
 *   loading or saving a state, `setDeterministic`, `setBatchInvariant`, and setting the seed after
 *   a draw. Transfers between devices do not, and `console.log` prints only a tensor's type.
 * - A call is traced again if its ops or their tensors' shapes, strides, dtypes or devices differ
 *   from those of the 128 most recent traces. Autocast, the attention path, and which tensors share
 *   memory count too.
 * - It warns once: after 8 traces for one set of argument shapes, after 8 that had been made before
 *   and dropped, or with `dynamic: false` after any 8. `retraceReasons` keeps the last 32 reasons.
 * - An op that fails as it runs, such as a lookup out of range, throws at the next break or when a
 *   result is read. The tensors of its graph must not be used after that.
 */
export function compile<T extends Compilable>(target: T, options?: CompileOptions): Compiled<T> {
  const read = {
    ...readOptions('compile', options, {
      fullgraph: KINDS.boolean,
      dynamic: KINDS.boolean,
      verify: KINDS.boolean,
      memoryBudget: KINDS.size,
    }),
  };
  const given: Compilable = target;
  return (
    isModule(given) ? compileModule(given, read) : compileFunction(given, read)
  ) as Compiled<T>;
}
