// Arguments and results: tensors, nested in arrays and plain objects among other values.
import { badArgument, describe } from '../backend/errors';
import { isPlainObject } from '../core/checks';
import { Tensor } from '../core/tensor';

const MAX_DEPTH = 32;
const TENSOR = Symbol('tensor');

function mapLeaves(value: unknown, replace: (leaf: unknown) => unknown, depth = 0): unknown {
  if (depth > MAX_DEPTH)
    throw badArgument(
      'compile',
      'arguments and results',
      `nested at most ${MAX_DEPTH} deep, with no cycle`,
      value,
    );
  if (Array.isArray(value)) return value.map((item) => mapLeaves(item, replace, depth + 1));
  if (!isPlainObject(value)) return replace(value);
  return Object.fromEntries(
    Object.entries(value).map(([name, item]) => [name, mapLeaves(item, replace, depth + 1)]),
  );
}

/** The entries of an array or a plain object. */
export function entriesOf(value: unknown): [string, unknown][] | undefined {
  return Array.isArray(value) || isPlainObject(value) ? Object.entries(value) : undefined;
}

/** Each leaf and each empty container, under a name such as `args[0].mask`. */
export function namedLeaves(value: unknown, name: string): [string, unknown][] {
  const entries = entriesOf(value);
  if (!entries?.length) return [[name, value]];
  return entries.flatMap(([key, item]) =>
    namedLeaves(item, Array.isArray(value) ? `${name}[${key}]` : `${name}.${key}`),
  );
}

/** A value with its tensors taken out. */
export class Skeleton {
  private readonly bones: unknown;

  /** Appends the tensors to `tensors`. */
  constructor(value: unknown, tensors: Tensor[]) {
    this.bones = mapLeaves(value, (leaf) =>
      leaf instanceof Tensor ? (tensors.push(leaf), TENSOR) : leaf,
    );
  }

  filled(tensors: readonly Tensor[]): unknown {
    let next = 0;
    return mapLeaves(this.bones, (leaf) => (leaf === TENSOR ? tensors[next++] : leaf));
  }

  /** Equal where the primitives are equal and the other objects are the same ones. */
  key(): string {
    return JSON.stringify(mapLeaves(this.bones, leafKey));
  }
}

const identities = new WeakMap<object, number>();
let identityCount = 0;

export function identityOf(value: unknown): string {
  if (Object(value) !== value)
    return `${typeof value} ${Object.is(value, -0) ? '-0' : String(value)}`;
  if (!identities.has(value as object)) identities.set(value as object, ++identityCount);
  return `#${identities.get(value as object)}`;
}

/** An immutable object with this method is keyed by what that gives, and not by its identity. */
export const VALUE_KEY = Symbol('value key');

function keyOf(leaf: unknown): string {
  return (leaf as { [VALUE_KEY]?: () => string } | undefined)?.[VALUE_KEY]?.() ?? identityOf(leaf);
}

/** Readable, and equal for two leaves only if one can stand for the other. */
export function describeLeaf(leaf: unknown): string {
  if (typeof leaf === 'string') return JSON.stringify(leaf);
  if (typeof leaf === 'number') return Object.is(leaf, -0) ? '-0' : String(leaf);
  if (Object(leaf) !== leaf || entriesOf(leaf)?.length === 0) return describe(leaf);
  return `${(leaf as object).constructor?.name} ${keyOf(leaf)}`;
}

function leafKey(leaf: unknown): string {
  // Their contents could change behind an unchanged identity, and a stale graph would run.
  if (ArrayBuffer.isView(leaf) || leaf instanceof Map || leaf instanceof Set) {
    throw badArgument(
      'compile',
      'an argument',
      'a tensor, an array or a plain object (use tensor() for data)',
      leaf,
    );
  }
  return keyOf(leaf);
}
