// How a function with a graph break runs. Its tensors, histories and gradients are eager mode's own,
// and only the kernels wait: until the host must see a value, or the body ends.
import type { Device } from '../backend/device';
import { Storage, type Backlog } from '../backend/storage';
import { untraced, type Tracer } from '../core/mode';
import type { Arguments, Op } from '../core/registry';
import { captureSite } from '../core/site';
import type { Tensor } from '../core/tensor';
import { expectBreakAllowed } from './breaks';
import type { Recording } from './executable';
import type { GraphNode } from './graph';
import { nodeOf } from './node';

export interface SegmentRunner {
  /** Runs the ops on the storages that they name, and fills those of their own that are `wanted`. */
  run(segment: Recording, wanted: ReadonlySet<Storage>): void;
  /** Called once the ops before a break have run. */
  broke(what: string): void;
}

export class LazyTracer implements Tracer, Backlog {
  readonly lazy = true;
  private nodes: GraphNode[] = [];
  /** The storages that have no memory yet. */
  private fresh = new Set<Storage>();

  constructor(private readonly runner: SegmentRunner) {}

  allocate(device: Device, bytes: number): Storage {
    return this.own(new Storage(device, bytes));
  }

  /** Takes on a storage that an op of the current segment fills. */
  own(storage: Storage): Storage {
    storage.backlog = this;
    this.fresh.add(storage);
    return storage;
  }

  record(op: Op, args: Arguments, out: Tensor | readonly Tensor[], device: Device): void {
    this.defer(nodeOf(op, args, out, device));
  }

  defer(node: GraphNode): void {
    for (const storage of node.uses) storage.backlog ??= this;
    this.nodes.push(node);
  }

  hostRead(what: string): void {
    expectBreakAllowed(what);
    this.settle();
    this.runner.broke(what);
  }

  settle(): void {
    const { nodes, fresh } = this;
    if (nodes.length === 0 && fresh.size === 0) return;
    this.nodes = [];
    this.fresh = new Set();
    const live = new Set([...fresh].filter(({ holders }) => holders > 0));
    const storages = [...new Set([...fresh, ...nodes.flatMap(({ uses }) => uses)])];
    const versions = storages.map(({ version }) => version);
    try {
      const segment = { nodes, made: (storage: Storage) => fresh.has(storage) };
      if (nodes.length > 0) untraced(() => this.runner.run(segment, live));
      for (const storage of live) storage.allocate();
    } catch (error) {
      const fake = { trace: {}, site: captureSite(), failed: true };
      for (const storage of live) storage.fake = fake;
      throw error;
    } finally {
      storages.forEach((storage, i) => {
        // Each mutation was counted when it was recorded, and histories have been saved since.
        storage.version = versions[i];
        if (storage.backlog === this) storage.backlog = undefined;
        storage.freeIfUnused();
      });
    }
  }

  made(storage: Storage): boolean {
    return this.fresh.has(storage);
  }

  /** True only in a backward pass that began before the function's first break. */
  hidesHistory(source: Tensor): boolean {
    return source.origin !== undefined;
  }

  // The rest is as in eager mode: nothing is fake, nothing is from outside, and nothing goes stale.

  accepts(): boolean {
    return false;
  }

  adopt(): void {}

  observe(): boolean {
    return false;
  }

  leafFor(tensor: Tensor): Tensor {
    return tensor;
  }

  gradOf({ storedGrad }: Tensor): Tensor | null {
    return storedGrad?.disposed ? null : storedGrad;
  }

  setGrad(tensor: Tensor, grad: Tensor | null): void {
    tensor.storeGrad(grad);
  }

  guard(): void {}
}
