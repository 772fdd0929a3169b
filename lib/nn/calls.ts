// Which modules' methods are running. That is the only sign of a layer that no field leads to.
import { isModule, type AnyModule } from './members';

export interface Call {
  readonly module: AnyModule;
  readonly args: readonly unknown[];
}

/** Outermost first. */
export const calls: Call[] = [];

type Method = (...args: unknown[]) => unknown;

const TRACKING: ProxyHandler<Method> = {
  apply(method, module: unknown, args: unknown[]) {
    if (!isModule(module)) return method.apply(module, args);
    calls.push({ module, args });
    try {
      return method.apply(module, args);
    } finally {
      calls.pop();
    }
  },
};

const watched = new WeakSet<object>();
const originals = new WeakMap<object, object>();

/** A method as it was before it was watched. */
export const unwatched = (method: object): object => originals.get(method) ?? method;

/** A proxy keeps the method's name, length and properties. */
export function watchMethod(holder: object, name: string): void {
  const method: unknown = Object.getOwnPropertyDescriptor(holder, name)?.value;
  if (typeof method !== 'function' || originals.has(method)) return;
  const value = new Proxy(method as Method, TRACKING);
  originals.set(value, method);
  Reflect.defineProperty(holder, name, { value });
}

/** The methods of a class and its ancestors, up to `base`. */
export function watchMethods(prototype: object, base: object): void {
  if (prototype === base || watched.has(prototype)) return;
  watched.add(prototype);
  for (const name of Object.getOwnPropertyNames(prototype))
    if (name !== 'constructor') watchMethod(prototype, name);
  watchMethods(Object.getPrototypeOf(prototype) as object, base);
}
