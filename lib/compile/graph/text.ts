// An op's arguments as text, for keys and for messages.
import type { View } from '../../backend/view';
import { isPlainObject } from '../../core/checks';
import { valueKeyOf } from '../../core/dispatch/arguments';
import { isView } from './node';

const identities = new WeakMap<object, number>();
let identityCount = 0;

function identityOf(value: object): string {
  if (!identities.has(value)) identities.set(value, ++identityCount);
  return `#${identities.get(value)}`;
}

/** Readable, and equal for two values only if one can stand for the other. */
export function describeLeaf(leaf: unknown): string {
  if (typeof leaf === 'string') return JSON.stringify(leaf);
  if (typeof leaf === 'number') return Object.is(leaf, -0) ? '-0' : String(leaf);
  if (Object(leaf) !== leaf) return String(leaf);
  const object = leaf as object;
  return `${object.constructor?.name} ${valueKeyOf(object) ?? identityOf(object)}`;
}

/** An argument or a result in full, with every size and number. */
export function textOf(value: unknown, describeView: (view: View) => string): string {
  if (isView(value)) return describeView(value);
  const text = (item: unknown): string => textOf(item, describeView);
  if (Array.isArray(value)) return `[${value.map(text).join(', ')}]`;
  if (!isPlainObject(value)) return describeLeaf(value);
  const fields = Object.entries(value).map(([name, item]) => `${name}: ${text(item)}`);
  return `{ ${fields.join(', ')} }`;
}

export function changed(name: string, before: string, now: string): string {
  return `${name} was ${before}, and is now ${now}`;
}
