// JavaScript drops a surplus argument without a word. lib/index.ts passes the whole public API
// through here, which makes one an error.
import { badArgument, FlashtraceError } from '../../backend/errors';
import { isPlainObject } from '../checks';
import { mode } from '../mode';
import { parameterCount } from './parameter-count';

type Callable = (this: unknown, ...args: unknown[]) => unknown;
type Class = abstract new (...args: never[]) => unknown;

/** Whether `args` ends in an element, its key and its collection, as `map` and `forEach` pass them. */
function isFromIteration(args: readonly unknown[]): boolean {
  const [element, key, collection] = args.slice(-3);
  if (collection instanceof Set) return element === key && collection.has(key);
  if (collection instanceof Map)
    return collection.has(key) && Object.is(collection.get(key), element);
  const isList = Array.isArray(collection) || ArrayBuffer.isView(collection);
  return isList && typeof key === 'number' && Object.is((collection as unknown[])[key], element);
}

/** Drops the extra arguments that a caller such as `map` adds, and throws for any others past `most`. */
export function withoutSurplus(where: string, most: number, args: unknown[]): unknown[] {
  // `reduce` puts its total before the three.
  if (args.length - 2 <= Math.min(Math.max(most, 1), 2) && isFromIteration(args))
    return args.slice(0, -2);
  // A function of one tensor, such as `relu`, can be a score mod, and is then given four positions.
  if (mode.mod && most === 1 && args.length === 5) return args.slice(0, 1);
  // `JSON.stringify` passes a key.
  if (where === 'toJSON' && args.length === 1 && typeof args[0] === 'string') return [];
  const surplus = args.findIndex((arg, place) => place >= most && arg !== undefined);
  if (surplus < 0) return args;
  const takes = most === 0 ? 'no arguments' : `at most ${most}`;
  const areSizes = args.length > 1 && args.every((arg) => typeof arg === 'number');
  const expected = `left out, since it takes ${takes}${areSizes ? ' (a shape is one array)' : ''}`;
  throw badArgument(where, `argument ${surplus + 1}`, expected, args[surplus]);
}

function checkedFunction(where: string, fn: Callable): Callable {
  const most = parameterCount(fn);
  if (most === Infinity) return fn;
  // An async function reports this error as it does its others.
  const withSurplus =
    fn.constructor.name === 'AsyncFunction'
      ? async (self: unknown, args: unknown[]) =>
          await fn.apply(self, withoutSurplus(where, most, args))
      : (self: unknown, args: unknown[]) => fn.apply(self, withoutSurplus(where, most, args));
  // With `arguments` passed straight on, V8 inlines this and allocates nothing.
  /* eslint-disable prefer-rest-params */
  function checked(this: unknown): unknown {
    if (arguments.length > most) return withSurplus(this, Array.from(arguments));
    return fn.apply(this, arguments as unknown as unknown[]);
  }
  /* eslint-enable prefer-rest-params */
  return Object.defineProperties(checked, Object.getOwnPropertyDescriptors(fn));
}

function isClass(value: unknown): value is Class {
  return typeof value === 'function' && /^class\b/.test(Function.prototype.toString.call(value));
}

const withCheckedMethods = new WeakSet<Class>();

/** Checks the methods of a class and of those that it extends, static ones too. */
export function checkMethods(type: Class): void {
  if (!isClass(type) || withCheckedMethods.has(type)) return;
  withCheckedMethods.add(type);
  for (const holder of [type, type.prototype] as object[]) {
    for (const [name, { value }] of Object.entries(Object.getOwnPropertyDescriptors(holder))) {
      if (typeof value !== 'function' || name === 'constructor') continue;
      Object.defineProperty(holder, name, { value: checkedFunction(name, value as Callable) });
    }
  }
  checkMethods(Object.getPrototypeOf(type) as Class);
}

/** It shares its prototype with `type`, so `instanceof` and `extends` do not tell the two apart. */
function checkedClass(where: string, type: Class): Class {
  checkMethods(type);
  const most = parameterCount(type);
  const checked = new Proxy(type, {
    construct: (_, args: unknown[], subclass): object =>
      Reflect.construct(
        type,
        args.length > most ? withoutSurplus(where, most, args) : args,
        subclass === checked ? type : subclass,
      ) as object,
    apply() {
      throw new FlashtraceError('INVALID_ARGUMENT', `${where} is a class: call it with new`);
    },
    // A proxy has no source of its own to print.
    get: (_, name, receiver): unknown =>
      name === 'toString' && receiver === checked
        ? () => type.toString()
        : Reflect.get(type, name, receiver),
  });
  Object.defineProperty(type.prototype, 'constructor', { value: checked });
  return checked;
}

/**
 * A copy of a module's exports, and of the namespaces in it, whose functions, constructors and
 * methods refuse surplus arguments. The values in `kept` stay as they are.
 */
export function checkedExports(exports: object, kept: readonly unknown[]): object {
  const copies = new Map<unknown, unknown>(kept.map((value) => [value, value]));
  const copyOf = (name: string, value: unknown): unknown => {
    if (isClass(value)) return checkedClass(name, value);
    if (typeof value === 'function') return checkedFunction(name, value as Callable);
    return isPlainObject(value) && '__esModule' in value ? namespace(value) : value;
  };
  const namespace = (members: object): object => {
    const copy = Object.defineProperty({}, '__esModule', { value: true });
    for (const [name, value] of Object.entries(members)) {
      if (!copies.has(value)) copies.set(value, copyOf(name, value));
      Object.defineProperty(copy, name, { value: copies.get(value), enumerable: true });
    }
    return copy;
  };
  return namespace(exports);
}
