// An op's call as a graph keeps it, and as text.
import type { Device } from '../backend/device';
import { Storage } from '../backend/storage';
import { viewOf, type View } from '../backend/view';
import type { Arguments, Op } from '../core/registry';
import { mapViews, type GraphNode } from './graph';
import { describeLeaf, entriesOf } from './tree';

/** `replace` gives the view that is kept for each one given. */
export function nodeOf(
  op: Op,
  givenArgs: Arguments,
  givenOut: GraphNode['out'],
  device: Device,
  replace: (view: View) => View = viewOf,
): GraphNode {
  const uses: Storage[] = [];
  const writes: Storage[] = [];
  const kept = (value: unknown, written = false): unknown =>
    mapViews(value, (given) => {
      const view = replace(given);
      uses.push(view.storage);
      if (written) writes.push(view.storage);
      return view;
    });
  const args: Record<string, unknown> = {};
  for (const name in givenArgs) args[name] = kept(givenArgs[name], op.mutates?.includes(name));
  const out = kept(givenOut, true) as GraphNode['out'];
  return { op, device, args, out, uses, writes };
}

/** An argument or a result in full, with every size and number. */
export function textOf(value: unknown, describeView: (view: View) => string): string {
  if (typeof value !== 'object') return describeLeaf(value);
  if ((value as Partial<View> | null)?.storage instanceof Storage)
    return describeView(value as View);
  if (Array.isArray(value))
    return `[${value.map((item) => textOf(item, describeView)).join(', ')}]`;
  const fields = entriesOf(value)?.map(([name, item]) => `${name}: ${textOf(item, describeView)}`);
  return fields ? `{ ${fields.join(', ')} }` : describeLeaf(value);
}
