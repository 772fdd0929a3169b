// The graphs of one recording. Its ops are always the same, but which of their results outlive a run
// is up to JavaScript, and each choice has its own fusion and its own memory plan.
import { createHash } from 'node:crypto';
import { Storage } from '../../backend/storage';
import { BYTES, viewOf, type View } from '../../backend/view';
import { listOf } from '../../core/dispatch/arguments';
import { sameShape, spanOf } from '../../core/shape';
import { Executable, type BuildSettings } from '../run/executable';
import type { Bindings, Places } from '../trace/bindings';
import { mapViews, nodeOf, structureOf, withoutDeadNodes, type GraphNode } from './node';
import { NumberInputs, type Constants } from './numbers';
import { textOf } from './text';

/** Past this many for one recording, they are replaced by one graph that writes all of their outputs. */
const MAX_GRAPHS = 8;

/** A shorter recording has no head. That of a training step ends about a third into its forward pass. */
const [LONG_RECORDING, HEAD_SHARE] = [256, 1 / 8];

export interface RecordedOp {
  readonly node: GraphNode;
  /** Whether its numbers are inputs of the graph. */
  readonly varies: boolean;
  /** The user's line that called it. */
  readonly line: string;
}

/** The bytes of a storage that a graph reaches, counted from its first view. */
type Extent = { readonly storage: Storage; start: number; end: number };

function extentsOf(path: readonly RecordedOp[]): Map<number, Extent> {
  const extents = new Map<number, Extent>();
  const cover = ({ storage, dtype, offset, shape, strides }: View): void => {
    const start = offset * BYTES[dtype];
    const end = start + spanOf(shape, strides) * BYTES[dtype];
    const extent = extents.get(storage.slot) ?? { storage, start, end };
    extent.start = Math.min(extent.start, start);
    extent.end = Math.max(extent.end, end);
    extents.set(storage.slot, extent);
  };
  for (const { node } of path) mapViews([Object.values(node.args), node.out], cover);
  return extents;
}

/** It is built on placeholders, so it holds no tensor's memory and serves any call's storages. */
export class Graph {
  readonly executable: Executable;
  /** Equal for graphs that differ only in sizes and numbers. */
  readonly structure: string;
  /** The op after which the head can run. */
  readonly headEnd: RecordedOp | undefined;
  isDisposed = false;
  /** The slots that a run binds, and the graph's part of each. */
  private readonly bound: { slot: number; start: number; end: number }[] = [];
  private readonly numbers: NumberInputs;

  /** `outputs` are the slots, in order, of the results that outlive a run. */
  constructor(
    path: readonly RecordedOp[],
    readonly outputs: readonly number[],
    numbers: readonly Constants[],
    settings: BuildSettings,
  ) {
    const made = new Set(path.flatMap(({ node }) => listOf(node.out).map((v) => v.storage.slot)));
    const wanted = new Set(outputs);
    const extents = extentsOf(path);
    const placeholders: Storage[] = [];
    for (const [slot, { storage, start, end }] of extents) {
      const { device, recomputation } = storage;
      placeholders[slot] = Object.assign(new Storage(device, end - start), { recomputation, slot });
      if (wanted.has(slot) || !made.has(slot)) this.bound.push({ slot, start, end });
    }
    const place = (view: View): View => {
      const { slot } = view.storage;
      const offset = view.offset - (extents.get(slot) as Extent).start / BYTES[view.dtype];
      return { ...viewOf(view, { offset }), storage: placeholders[slot] };
    };
    const isTemporary = ({ slot }: Storage): boolean => made.has(slot) && !wanted.has(slot);
    const isObserved = (storage: Storage): boolean => !isTemporary(storage);

    this.numbers = new NumberInputs(numbers);
    const plain = path.map(({ node }) => nodeOf(node, place));
    // Taken before repeated ops are merged, since two ops may be equal only at some sizes.
    this.structure = structureOf(withoutDeadNodes(plain, isObserved));
    const nodes = plain.map((node, i) => (path[i].varies ? this.numbers.readBy(node) : node));
    const results = outputs.map((slot) => placeholders[slot]);
    this.headEnd =
      path.length < LONG_RECORDING ? undefined : path[Math.floor(path.length * HEAD_SHARE)];
    const lastHeadSlot = Math.max(-1, ...(this.headEnd?.node.uses ?? []).map(({ slot }) => slot));
    this.executable = new Executable(
      withoutDeadNodes(nodes, isObserved),
      { isTemporary, results, lastHeadSlot },
      settings,
    );
  }

  run(bindings: Bindings, numbers: readonly Constants[], hasRunHead: boolean): void {
    this.numbers.during(numbers, () => this.executable.run(this.placesIn(bindings), +hasRunHead));
  }

  /** Gives false, and runs nothing, if it has none or the storages met so far are too small for it. */
  runHead(bindings: Bindings): boolean {
    const { storages, starts } = bindings;
    const lacks = ({ slot, start, end }: (typeof this.bound)[number]): boolean =>
      starts[slot] + start < 0 || starts[slot] + end > (storages[slot]?.bytes ?? Infinity);
    if (!this.executable.hasHead || this.bound.some(lacks)) return false;
    this.executable.run(this.placesIn(bindings), 0, 1);
    return true;
  }

  private placesIn({ storages, starts, versions }: Bindings): Places {
    const places = new Array<Places[number]>(storages.length);
    for (const { slot, start } of this.bound) {
      const storage = storages[slot];
      if (storage)
        places[slot] = { storage, byteOffset: starts[slot] + start, version: versions[slot] };
    }
    return places;
  }

  dispose(): void {
    this.isDisposed = true;
    this.executable.dispose();
  }
}

function isSubset(part: readonly number[], whole: readonly number[]): boolean {
  const members = new Set(whole);
  return part.every((slot) => members.has(slot));
}

export class Graphs {
  /** Tells this recording from the others, also after it has been dropped. */
  readonly digest: string;
  private readonly graphs: Graph[] = [];
  private merged = false;

  /** `varying` is how many of the entries vary. */
  constructor(
    readonly path: readonly RecordedOp[],
    readonly varying: number,
  ) {
    const hash = createHash('sha256');
    const name = ({ storage, shape }: View): string => `${storage.slot} ${shape.join()}`;
    for (const { node } of path) hash.update(node.op.name + textOf(node.args, name));
    this.digest = hash.digest('base64');
  }

  /** The graph that writes these slots. `build` makes one, for the slots that it is given. */
  select(outputs: readonly number[], build: (outputs: readonly number[]) => Graph): Graph {
    const serves = this.merged ? isSubset : sameShape;
    let graph = this.graphs.find((each) => serves(outputs, each.outputs));
    if (!graph) {
      this.merged ||= this.graphs.length === MAX_GRAPHS;
      const replaced = this.merged ? this.graphs : [];
      const all = new Set([outputs, ...replaced.map((each) => each.outputs)].flat());
      graph = build([...all].sort((a, b) => a - b));
      for (const old of replaced.splice(0)) old.dispose();
      this.graphs.push(graph);
    }
    return graph;
  }

  dispose(): void {
    for (const graph of this.graphs) graph.dispose();
  }
}
