// Tells when a model's pass would run the same ops as before, so that its kernels can be replayed. The
// package's own layers depend on nothing but their fields. A user's code may depend on anything.
import * as ft from '..';

const ownFunctions = new WeakSet<object>();

/** The prototypes that a program can reach, and so may have changed. */
const reachable = new WeakSet<object>(
  [Object, Array, ...Object.values(ft.nn)].flatMap(
    (exported) => (exported as { prototype?: object }).prototype ?? [],
  ),
);

type Container = Record<string, unknown>;

/** A layer, or what holds layers or settings. Any other object, such as a tensor, counts by its identity. */
const isContainer = (value: unknown): value is Container =>
  typeof value === 'object' &&
  value !== null &&
  ('forward' in value ||
    value instanceof ft.nn.Module ||
    Array.isArray(value) ||
    Object.getPrototypeOf(value) === Object.prototype);

function containersUnder(root: object): Container[] {
  const found = new Set([root as Container]);
  for (const container of found)
    for (const value of Object.values(container)) if (isContainer(value)) found.add(value);
  return [...found];
}

/** With what it inherits, or keeps private, that a pass depends on. */
function contentsOf(container: Container): unknown[] {
  const values = Object.values(container);
  values.push(container.forward, container.run, container.training);
  return values;
}

const functionsIn = (values: readonly unknown[]): object[] =>
  values.filter((value) => typeof value === 'function');

/** For a module that the package has just built. No program can reach a class before its first instance. */
export function asOwn<M extends object>(module: M): M {
  for (const container of containersUnder(module)) {
    const values = Object.values(container);
    let holder = container;
    while (!reachable.has((holder = Object.getPrototypeOf(holder) as Container))) {
      reachable.add(holder);
      for (const name of ['forward', 'run'])
        values.push(Object.getOwnPropertyDescriptor(holder, name)?.value);
    }
    for (const fn of functionsIn(values)) ownFunctions.add(fn);
  }
  return module;
}

const isOwn = (container: Container): boolean =>
  functionsIn(contentsOf(container)).every(
    (fn) =>
      ownFunctions.has(fn) ||
      (fn === container.forward && ft.nn.isBuiltIn(container as unknown as ft.nn.Layer)),
  );

/** The fields of a model and of all that is under it, at one time. */
export class Snapshot {
  /** Whether all of the model's code is the package's own. */
  readonly isOwn: boolean;
  readonly #containers: readonly Container[];
  readonly #contents: readonly unknown[][];

  constructor(model: ft.nn.Module) {
    this.#containers = containersUnder(model);
    this.#contents = this.#containers.map(contentsOf);
    this.isOwn = this.#containers.every(isOwn);
  }

  get isCurrent(): boolean {
    return this.#contents.every((before, place) => {
      const now = contentsOf(this.#containers[place]);
      return now.length === before.length && now.every((value, i) => Object.is(value, before[i]));
    });
  }
}
