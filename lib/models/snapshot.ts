// Tells when a model's pass would run the same ops as before, so that its kernels can be replayed. The
// package's own layers depend on nothing but their fields. A user's code may depend on anything.
import * as ft from '..';

const ownFunctions = new WeakSet<object>();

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
  values.push(container.forward, container.training);
  return values;
}

const functionsIn = (containers: readonly Container[]): object[] =>
  containers
    .flatMap((container) => [...Object.values(container), container.forward])
    .filter((value) => typeof value === 'function');

/** For a module that the package has just built. */
export function asOwn<M extends object>(module: M): M {
  for (const fn of functionsIn(containersUnder(module))) ownFunctions.add(fn);
  return module;
}

/** The fields of a model and of all that is under it, at one time. */
export class Snapshot {
  /** Whether all of the model's code is the package's own. */
  readonly isOwn: boolean;
  readonly #containers: readonly Container[];
  readonly #contents: readonly unknown[][];

  constructor(model: ft.nn.Module) {
    this.#containers = containersUnder(model);
    this.#contents = this.#containers.map(contentsOf);
    this.isOwn = functionsIn(this.#containers).every((fn) => ownFunctions.has(fn));
  }

  get isCurrent(): boolean {
    return this.#contents.every((before, place) => {
      const now = contentsOf(this.#containers[place]);
      return now.length === before.length && now.every((value, i) => Object.is(value, before[i]));
    });
  }
}
