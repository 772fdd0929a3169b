// A graph is the ops of a trace, in order, over storages. Views are only layouts on those storages,
// and a mutation is an op that writes one, so order alone keeps the meaning of both.
import { createHash } from 'node:crypto';
import type { Device } from '../../backend/device';
import type { Storage } from '../../backend/storage';
import { isView, viewOf, type View } from '../../backend/view';
import type { Arguments, Op } from '../../core/dispatch/registry';

export interface OpCall {
  readonly op: Op;
  readonly device: Device;
  readonly args: Arguments;
  readonly out: View | readonly View[];
}

/** A call with plain views in place of its tensors. */
export interface GraphNode extends OpCall {
  /** Every storage that it touches, and those of them that it writes. */
  readonly uses: readonly Storage[];
  readonly writes: readonly Storage[];
}

/** Replaces the views in an argument or a result, which may be an array of them. */
export function mapViews(value: unknown, replace: (view: View) => unknown): unknown {
  if (Array.isArray(value)) return value.map((item) => mapViews(item, replace));
  return isView(value) ? replace(value) : value;
}

export function mapArguments(args: Arguments, replace: (view: View) => unknown): Arguments {
  return Object.fromEntries(
    Object.entries(args).map(([name, value]) => [name, mapViews(value, replace)]),
  );
}

/** `replace` gives the view that is kept for each one given. */
export function nodeOf(
  { op, args: givenArgs, out: givenOut, device }: OpCall,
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

/** Dead code elimination: keeps the nodes that an observed storage depends on, and by default the collectives. */
export function withoutDeadNodes<T extends Pick<GraphNode, 'op' | 'uses' | 'writes'>>(
  nodes: readonly T[],
  isObserved: (storage: Storage) => boolean,
  keepsCollectives = true,
): T[] {
  const needed = new Set<Storage>();
  const alive = nodes.toReversed().filter(({ op, writes, uses }) => {
    if (
      !(keepsCollectives ? op.ordered : op.pointToPoint) &&
      !writes.some((storage) => needed.has(storage) || isObserved(storage))
    )
      return false;
    for (const storage of uses) needed.add(storage);
    return true;
  });
  return alive.reverse();
}

/** Equal for graphs that differ only in sizes and numbers. */
export function structureOf(nodes: readonly GraphNode[]): string {
  const numbers = new Map<Storage, number>();
  const name = ({ storage, dtype, shape }: View): string => {
    if (!numbers.has(storage)) numbers.set(storage, numbers.size);
    return `%${numbers.get(storage)}:${dtype}:${shape.length}`;
  };
  const outline = nodes.map(({ op, device, args, out }) => [
    op.name,
    device,
    mapArguments(args, name),
    mapViews(out, name),
  ]);
  const text = JSON.stringify(outline, (_, value: unknown) =>
    typeof value === 'number' ? 0 : value,
  );
  return createHash('sha256').update(text).digest('base64');
}

/** The same node, reading other storages. */
export function renamed(node: GraphNode, replacementOf: (storage: Storage) => Storage): GraphNode {
  const args = mapArguments(node.args, (view) => ({
    ...view,
    storage: replacementOf(view.storage),
  }));
  return { ...node, args, uses: node.uses.map(replacementOf) };
}
