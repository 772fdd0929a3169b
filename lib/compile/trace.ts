// Runs a function on fake tensors, and records its ops and all that it read from outside.
import type { Device } from '../backend/device';
import { Storage } from '../backend/storage';
import { checkConditions } from '../conditions';
import { currentScope, type Scope } from '../core/lifetime';
import { withMode, type Tracer } from '../core/mode';
import type { Arguments, Op } from '../core/registry';
import { temporaries } from '../core/scope';
import { allocationSite, captureSite, type Site } from '../core/site';
import type { Tensor } from '../core/tensor';
import type { GraphNode } from './graph';
import { holdsStill, unchanged, type Guard } from './guards';
import { gradInputs, type Inputs, type Outsider } from './inputs';
import { nodeOf } from './node';

/** What a trace has done with an outsider's `grad`. */
export interface GradSlot {
  readonly owner: Outsider;
  /** Set if it was read before it was written: the gradient's stand-in, if there is a gradient. */
  readonly initial?: readonly Tensor[];
  current: Tensor | null;
}

/** What only `verify` needs. */
export class Details {
  readonly sites = new Map<GraphNode, Site>();
  readonly constants = new Map<Storage, ArrayLike<number>>();
}

interface TraceOptions {
  /** Throws, or ends the trace and lets the host read. */
  readonly onBreak: (what: string) => void;
  /** A backward trace may use the fakes of the forward one, which has this token. */
  readonly parent?: object;
  readonly details?: Details;
}

export class Trace implements Tracer {
  readonly nodes: GraphNode[] = [];
  /** The arguments' fakes. */
  readonly standIns: readonly Tensor[];
  /** Real tensors that it used. They are inputs by reference. */
  readonly captured = new Set<Tensor>();
  readonly guards: Guard[] = [];
  readonly gradSlots = new Map<Tensor, GradSlot>();
  /** The handles and the storages that it made. */
  readonly tensors = new Set<Tensor>();
  readonly storages = new Set<Storage>();
  /** Outsiders that the body disposed of. */
  readonly spared: Tensor[] = [];
  /** What a fake storage knows of its trace: no more, or a tensor that escapes would hold it all. */
  readonly token = {};
  /** What frees its handles. */
  scope: Scope | undefined;
  private readonly places: ReadonlyMap<Tensor, number | undefined>;

  constructor(
    readonly inputs: Inputs,
    private readonly options: TraceOptions,
  ) {
    this.standIns = inputs.standIns(this.token);
    this.places = new Map(
      inputs.tensors.map((real, i) => [this.standIns[i], inputs.placeOf(real)]),
    );
  }

  /** Calls `body` under this trace, and frees the handles that it made. */
  run(body: () => void): void {
    withMode({ tracer: this }, () =>
      temporaries(() => {
        this.scope = currentScope();
        body();
      }),
    );
  }

  allocate(device: Device, bytes: number): Storage {
    const storage = new Storage(device, bytes, { trace: this.token, site: allocationSite() });
    this.storages.add(storage);
    return storage;
  }

  accepts({ fake }: Storage): boolean {
    return fake?.trace === this.token || fake?.trace === this.options.parent;
  }

  made(storage: Storage): boolean {
    return this.storages.has(storage);
  }

  adopt(tensor: Tensor): void {
    this.tensors.add(tensor);
    checkConditions(allocationSite());
  }

  observe(tensor: Tensor): boolean {
    if (this.tensors.has(tensor)) return false;
    if (!tensor.storage.fake && !tensor.disposed && !this.captured.has(tensor)) {
      this.captured.add(tensor);
      this.guards.push(unchanged(tensor));
    }
    return true;
  }

  spare(tensor: Tensor): void {
    this.spared.push(tensor);
  }

  constant(storage: Storage, values: ArrayLike<number>): void {
    this.options.details?.constants.set(storage, Array.from(values));
  }

  leafFor(tensor: Tensor): Tensor {
    const place = this.inputs.placeOf(tensor);
    return place === undefined ? tensor : this.standIns[place];
  }

  hidesHistory(tensor: Tensor): boolean {
    return !this.tensors.has(tensor) && this.real(tensor).origin !== undefined;
  }

  outsider(tensor: Tensor): Outsider {
    return this.places.get(tensor) ?? tensor;
  }

  record(op: Op, args: Arguments, out: Tensor | readonly Tensor[], device: Device): void {
    const node = nodeOf(op, args, out, device);
    this.nodes.push(node);
    this.options.details?.sites.set(node, captureSite());
  }

  /** An argument that is also captured is one tensor, with one gradient. */
  private real(tensor: Tensor): Tensor {
    const place = this.places.get(tensor);
    return place === undefined ? tensor : this.inputs.tensors[place];
  }

  gradOf(tensor: Tensor): Tensor | null {
    if (!this.observe(tensor)) return tensor.storedGrad;
    const real = this.real(tensor);
    let slot = this.gradSlots.get(real);
    if (!slot) {
      const initial = gradInputs(real).standIns(this.token);
      slot = { owner: this.outsider(tensor), initial, current: initial[0] ?? null };
      this.gradSlots.set(real, slot);
    }
    return slot.current;
  }

  setGrad(tensor: Tensor, grad: Tensor | null): void {
    if (!this.observe(tensor)) return tensor.storeGrad(grad);
    const real = this.real(tensor);
    const slot = this.gradSlots.get(real);
    const old = slot?.current;
    if (old && !old.exposed && this.tensors.has(old)) old.dispose();
    this.gradSlots.set(real, { owner: this.outsider(tensor), ...slot, current: grad });
  }

  guard(read: () => unknown, name = 'a setting'): void {
    this.guards.push(holdsStill(read, name));
  }

  hostRead(what: string): void {
    this.options.onBreak(what);
  }
}
