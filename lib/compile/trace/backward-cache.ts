// Most of a step's ops are its backward pass. Built-in derivatives depend only on what the history
// holds. So when a history matches an earlier one, the tracer skips the derivatives' JavaScript and
// jumps to the position in the trie where that earlier pass ended.
import { BYTES, type View } from '../../backend/view';
import type { BackwardPass, BackwardStep } from '../../core/autograd/backward';
import { listOf } from '../../core/dispatch/arguments';
import { exactness, mode } from '../../core/mode';
import { Tensor, type Source } from '../../core/tensor';
import type { TensorType } from '../../core/tensor-type';
import type { Bindings } from './bindings';
import type { Key } from './key';
import type { Entry, Position } from './recordings';

/** The sources that a pass touches, numbered, and the slots of the storages that it starts from. */
interface Touched {
  readonly sources: Map<Source, number>;
  readonly slots: number[];
}

/**
 * Fills `key` with all that the pass depends on. Gives nothing where a derivative is the user's, has
 * effects of its own, or would throw for want of data.
 */
export function describePass(
  { steps, pending, isWanted, isPlain }: BackwardPass,
  key: Key,
  bindings: Bindings,
): Touched | undefined {
  const isKnown = ({ node }: BackwardStep): boolean =>
    node.signature !== undefined && !node.saved.some(({ tensor }) => tensor.storage.fake);
  if (!isPlain || !steps.every(isKnown)) return undefined;
  const [sources, slots] = [new Map<Source, number>(), new Array<number>()];
  const addPlace = (tensor: Tensor): void => {
    key.addPlace(tensor, bindings);
    slots.push(tensor.storage.slot);
  };
  const addSource = (source: Source): void => {
    const known = sources.get(source);
    if (known !== undefined) return key.add(known);
    sources.set(source, sources.size);
    const grad = pending.get(source);
    key.add(isWanted(source));
    key.add(grad?.type);
    if (grad) addPlace(grad);
  };
  key.add(mode.revision);
  key.add(exactness());
  for (const { node, needed } of steps) {
    if (Array.isArray(node.signature)) for (const token of node.signature) key.add(token);
    else key.add(node.signature);
    for (const { tensor } of node.saved) addPlace(tensor);
    for (const origin of node.outputs) addSource(origin);
    for (let i = 0; i < needed.length; i++) {
      key.add(needed[i]);
      addSource(node.inputs[i].source);
    }
  }
  return { sources, slots };
}

/** A gradient that a pass leaves pending, for the source of this number. */
interface Result {
  readonly source: number;
  readonly view: View;
  readonly type: TensorType;
  readonly detached: boolean;
}

export class CachedBackward {
  private readonly results: Result[] = [];
  private readonly slots: number;

  /** Call this once the pass has run, and `end` is where its ops have led. */
  constructor(
    readonly tokens: readonly unknown[],
    readonly revision: number,
    readonly end: Position,
    { pending }: BackwardPass,
    sources: ReadonlyMap<Source, number>,
    bindings: Bindings,
  ) {
    this.slots = bindings.storages.length;
    for (const [target, grad] of pending) {
      const source = sources.get(target);
      if (source === undefined) continue;
      const view = bindings.placeholderOf(grad);
      this.results.push({
        source,
        view,
        type: grad.type,
        detached: grad.historyVersion === undefined,
      });
    }
  }

  /** Whether these ops read only what the history holds, and write only what they make. */
  static covers(path: readonly Entry[], slots: readonly number[]): boolean {
    const held = new Set(slots);
    const made = new Set(path.flatMap(({ node }) => listOf(node.out).map((v) => v.storage.slot)));
    return path.every(
      ({ varies, node }) =>
        !varies &&
        node.writes.every(({ slot }) => made.has(slot)) &&
        node.uses.every(({ slot }) => made.has(slot) || held.has(slot)),
    );
  }

  /** Leaves the gradients and the history as the pass would. */
  replay(pass: BackwardPass, sources: ReadonlyMap<Source, number>, bindings: Bindings): void {
    const { steps, pending, retainGraph } = pass;
    const targets = [...sources.keys()];
    const consumed = targets.map((target) => pending.get(target));
    bindings.extend(this.slots);
    for (const { source, view, type, detached } of this.results) {
      const storage = bindings.storageFor(view.storage);
      const offset = view.offset + bindings.starts[storage.slot] / BYTES[type.dtype];
      const grad = new Tensor({ storage, offset }, type);
      if (detached) grad.historyVersion = undefined;
      pending.set(targets[source], grad);
    }
    consumed.forEach((grad, i) => {
      if (grad && pending.get(targets[i]) === grad) pending.delete(targets[i]);
      grad?.dispose();
    });
    if (!retainGraph) for (const { node } of steps) node.freeSaved();
  }
}

/** The cached passes, by the position in the trie where they start. */
export const cachedBackwards = new WeakMap<Position, readonly CachedBackward[]>();
