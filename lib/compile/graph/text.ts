// An op's arguments as text, for keys and for messages.
import { isView, type View } from '../../backend/view';
import { isPlainObject } from '../../core/checks';
import { describeLeaf } from '../../core/dispatch/arguments';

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
