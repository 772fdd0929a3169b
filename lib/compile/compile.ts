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
 * each call, and its kernels are gathered into one fused graph, which is built once and then reused.
 * Reading a tensor's values in the body ends one graph and starts another.
 */
export function compile<T extends Compilable>(target: T, options?: CompileOptions): Compiled<T> {
  const read = {
    ...readOptions('compile', options, {
      fullgraph: KINDS.boolean,
      dynamic: KINDS.boolean,
      verify: KINDS.boolean,
    }),
  };
  const given: Compilable = target;
  return (
    isModule(given) ? compileModule(given, read) : compileFunction(given, read)
  ) as Compiled<T>;
}
