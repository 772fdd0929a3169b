// One call of a compiled function. Its ops are checked and given their histories as in eager mode, and
// then only matched with a recording. The kernels wait until the body ends, or the host must see a value.
import { FlashtraceError } from '../../backend/errors';
import type { Storage } from '../../backend/storage';
import { checkConditions } from '../../conditions';
import type { BackwardPass } from '../../core/autograd/backward';
import { isNative } from '../../core/dispatch/kernels';
import type { Signature } from '../../core/dispatch/signature';
import { moveTo, type Scope } from '../../core/lifetime';
import { mode, untraced } from '../../core/mode';
import type { CompiledCall, Tracer as CoreTracer } from '../../core/recorders';
import { allocationSite, captureSite, userLine, type Site } from '../../core/site';
import { Tensor } from '../../core/tensor';
import { typeFor } from '../../core/tensor-type';
import { Graphs, type Graph } from '../graph/graph';
import { nodeOf, type OpCall } from '../graph/node';
import { areAlike, constantsOf, outlineOf, type Constants, type Outline } from '../graph/numbers';
import type { Executable } from '../run/executable';
import { CachedBackward, cachedBackwards, describePass } from './backward-cache';
import { Bindings } from './bindings';
import type { EarlyLaunch } from './early-launch';
import { Key } from './key';
import type { CallResult, Liveness } from './liveness';
import { Entry, type Position, type Recordings } from './recordings';
import { wideningsAt } from './widenings';

/** Where a call first left the recordings: at an op, or at the launch of a graph. */
export interface Divergence {
  readonly expected: Entry | undefined;
  readonly found: Pick<Entry, 'node' | 'line'> | undefined;
}

/** A graph, and what it ran on. */
export type Run = readonly [Graph, Bindings, readonly Constants[]];

/** The compiled function that a tracer works for. */
export interface TracerOwner {
  readonly recordings: Recordings;
  readonly early?: EarlyLaunch;
  /** Whether a backward pass like an earlier one may reuse that one's recording without running its ops. */
  readonly cachesBackward: boolean;
  /** Whether a break is allowed even within a function that has `fullgraph`. */
  readonly alwaysBreaks?: boolean;
  /** Whether the call's graph is kept, to be launched again without the body. */
  isCaptured?: boolean;
  build(graphs: Graphs, outputs: readonly number[], numbers: readonly Constants[]): Graph;
  ran?: (work: Pick<Executable, 'nodes' | 'kernels'>, milliseconds: number, run?: Run) => void;
  broke?: (what: string) => void;
}

/** The scope that holds a body's handles. A backward pass has none, since it frees all that it makes. */
export interface Body {
  readonly scope: Scope;
  readonly liveness: Liveness;
  readonly call: CompiledCall;
  /** Whether the body is checked for conditions on tensors also where it follows a recording. */
  readonly isUnchecked: boolean;
}

const key = new Key();
/** All the ops of a backward pass share one site. */
const lines = new WeakMap<Site, string>();

export class Tracer implements CoreTracer {
  readonly call: CompiledCall | undefined;
  readonly shared = new Map<string, Tensor>();
  readonly settings = new Map<string, unknown>();
  divergence: Divergence | undefined;
  hasBroken = false;
  /** How many of the functions that are running have `fullgraph`. */
  fullgraphDepth = 0;

  private position: Position;
  private bindings = new Bindings(this);
  private numbers: Constants[] = [];
  /** The memory of each leaf's last gradient, which the next one takes so that it keeps its address. */
  private readonly oldGradients = new Map<Tensor, Storage>();

  constructor(
    private readonly owner: TracerOwner,
    private readonly body?: Body,
  ) {
    this.position = owner.recordings.root;
    this.call = body?.call;
  }

  record(signature: Signature, inputs: readonly Tensor[], outputs: readonly Tensor[]): void {
    const { op, device } = signature;
    if (op.custom && !isNative(op, device)) return this.runAtOnce(signature, inputs, outputs);
    const { bindings } = this;
    key.clear();
    for (const input of inputs) key.addPlace(input, bindings);
    for (const { storage } of outputs) key.add(bindings.addFresh(storage));
    const latest = this.position.branches[0] as Entry | undefined;
    if (latest?.signature === signature && !latest.varies && key.equals(latest.places)) {
      this.viewed();
      this.position = latest;
      const { early } = this.owner;
      if (latest === early?.expected?.headEnd) untraced(() => early.start(bindings));
      return;
    }
    const args = signature.argumentsWith(inputs);
    const call = { op, device, args, out: signature.resultOf(outputs) };
    const outline = outlineOf(call);
    const known = this.follow(call, outline);
    if (known) this.viewed();
    const entry = known ?? this.branch(call, signature, outline);
    if (entry.varies) this.numbers.push(constantsOf(call) as Constants);
    entry.signature = signature;
    this.position = entry;
  }

  viewed(): void {
    if (this.body && (this.divergence || this.body.isUnchecked)) this.checkedSite();
  }

  dropsGradient(leaf: Tensor, { storage }: Tensor): void {
    if (
      storage.refCount === 1 &&
      !storage.pendingOps &&
      !storage.fake &&
      !this.oldGradients.has(leaf)
    )
      this.oldGradients.set(leaf, storage.retain());
  }

  get defersGradients(): boolean {
    return !this.owner.isCaptured;
  }

  beforeWidening(tensor: Tensor): Tensor | undefined {
    const { storage: wide, device, shape, strides } = tensor;
    const { bindings } = this;
    const narrow = bindings.isFresh(wide) && wideningsAt(this.position).get(wide.slot);
    if (!narrow) return undefined;
    const storage = bindings.storageFor(narrow.storage);
    if (!bindings.isFresh(storage) || storage.refCount > 0) return undefined;
    return new Tensor({ storage, offset: 0 }, typeFor(device, narrow.dtype, shape, strides), false);
  }

  differentiate(pass: BackwardPass): void {
    const { bindings, position: start } = this;
    const { recordings, cachesBackward } = this.owner;
    const touched = cachesBackward && !mode.tape && describePass(pass, key.clear(), bindings);
    if (!touched) return pass.run();
    const isCurrent = ({ end, revision }: CachedBackward): boolean =>
      !end.pruned && revision === recordings.revision;
    const cached = cachedBackwards.get(start) ?? [];
    const known = cached.find((each) => key.equals(each.tokens) && isCurrent(each));
    if (known) {
      known.replay(pass, touched.sources, bindings);
      this.position = known.end;
      return;
    }

    const tokens = key.copy();
    pass.run();
    const end = this.position;
    if (this.bindings !== bindings || !CachedBackward.covers(end.path(start), touched.slots))
      return;
    cachedBackwards.set(start, [
      new CachedBackward(tokens, recordings.revision, end, pass, touched.sources, bindings),
      ...cached.filter((other) => other.end !== end && isCurrent(other)),
    ]);
  }

  hostRead(what: string): void {
    if (this.fullgraphDepth > 0 && !this.owner.alwaysBreaks) {
      throw new FlashtraceError(
        'GRAPH_BREAK',
        `${what} at ${userLine(captureSite())} breaks the graph of a function compiled with fullgraph. Do it outside that function, or drop fullgraph`,
      );
    }
    this.hasBroken = true;
    this.launch();
    this.owner.broke?.(what);
  }

  /** Call this also if the body throws, since in eager mode its ops so far would have run. */
  finish(callResult?: CallResult): void {
    try {
      this.launch(callResult);
    } finally {
      for (const old of this.oldGradients.values()) old.release();
    }
  }

  /** A user's TypeScript kernel may read or change any state, so it cannot wait for the body to end. */
  private runAtOnce(
    signature: Signature,
    inputs: readonly Tensor[],
    outputs: readonly Tensor[],
  ): void {
    this.viewed();
    this.launch();
    const start = performance.now();
    for (const { storage } of outputs) storage.allocate();
    untraced(() => signature.run(inputs, outputs));
    const { op, device } = signature;
    const call = { op, device, args: signature.argumentsWith(inputs), out: outputs };
    this.owner.ran?.({ nodes: [nodeOf(call)], kernels: [op.name] }, performance.now() - start);
  }

  /** The next entry that matches this call. If only its numbers differ, they become inputs of the graph. */
  private follow(call: OpCall, { text, numbers }: Outline): Entry | undefined {
    const { branches } = this.position;
    for (let i = 0; i < branches.length; i++) {
      const entry = branches[i];
      if (entry.outline.text !== text || !key.equals(entry.places)) continue;
      if (entry.outline.numbers !== numbers) {
        if (!areAlike(constantsOf(entry.node), constantsOf(call))) continue;
        if (!entry.varies) {
          this.divergence ??= { expected: entry, found: this.describe(call) };
          this.owner.recordings.revision += 1;
          entry.varies = true;
        }
      }
      if (i > 0) branches.unshift(...branches.splice(i, 1));
      return entry;
    }
    return undefined;
  }

  private branch(call: OpCall, signature: Signature, outline: Outline): Entry {
    const { position } = this;
    const places = key.copy();
    const { node, line } = this.describe(call);
    const entry = new Entry(position, places, signature, outline, node, line);
    this.divergence ??= { expected: position.branches.at(0), found: entry };
    position.branches.unshift(entry);
    return entry;
  }

  private describe(call: OpCall): Pick<Entry, 'node' | 'line'> {
    const site = this.checkedSite();
    const line = lines.get(site) ?? userLine(site);
    lines.set(site, line);
    return { node: nodeOf(call, this.bindings.placeholderOf), line };
  }

  /**
   * The current call stack, checked for tensors used as conditions. A recording must not keep it, since
   * its frames keep tensors alive.
   */
  private checkedSite(): Site {
    const site = allocationSite();
    if (this.body && !lines.has(site)) checkConditions(site);
    return site;
  }

  private launch(callResult?: CallResult): void {
    const { bindings, numbers, position, owner, body } = this;
    const started = position instanceof Entry ? owner.early?.take() : undefined;
    for (const tensor of this.shared.values()) tensor.dispose();
    this.shared.clear();
    this.position = owner.recordings.root;
    this.bindings = new Bindings(this);
    this.numbers = [];

    const graphs = position instanceof Entry ? this.graphsAt(position, numbers.length) : undefined;
    if (!graphs && callResult?.given && !owner.recordings.hasEmpty) {
      this.divergence = { expected: position.branches.at(0), found: undefined };
      owner.recordings.hasEmpty = true;
    }
    if (body) {
      const { scope, liveness } = body;
      if (graphs) liveness.release(scope, bindings, graphs, callResult);
      for (const member of scope.takeMembers()) moveTo(member, scope.parent?.nearestOpen());
    }
    const outputs = bindings.stillHeld();
    for (const [leaf, old] of this.oldGradients) {
      const next = leaf.storedGrad?.storage;
      if (next && bindings.isFresh(next) && next.bytes === old.bytes && old.id !== 0)
        if (next.device === old.device) next.takeOver(old);
    }
    bindings.release(() => {
      if (!graphs) return;
      try {
        const start = performance.now();
        const slots = outputs.map(({ slot }) => slot).sort((a, b) => a - b);
        const graph = graphs.select(slots, (all) => owner.build(graphs, all, numbers));
        untraced(() => graph.run(bindings, numbers, started === graph));
        owner.early?.note(graph, started);
        // An empty output that no kernel writes has had no memory yet.
        for (const output of outputs) output.allocate();
        owner.ran?.(graph.executable, performance.now() - start, [graph, bindings, numbers]);
      } catch (error) {
        const fake = failureAt(userLine(captureSite()));
        for (const output of outputs) output.fake = fake;
        throw error;
      }
    });
  }

  private graphsAt(end: Entry, varying: number): Graphs {
    if (end.graphs?.varying !== varying) {
      this.divergence ??= { expected: end.branches.at(0), found: undefined };
      end.graphs?.dispose();
      end.graphs = new Graphs(end.path(), varying);
    }
    this.owner.recordings.touch(end);
    return end.graphs;
  }
}

function failureAt(line: string): Storage['fake'] {
  return {
    error: (subject) =>
      new FlashtraceError(
        'TRACING',
        `${subject} has no data, since the graph that was to compute it failed at ${line}`,
      ),
  };
}
