// Runs a function on fake tensors, and records its ops and all that it read from outside.
import type { Device } from '../backend/device';
import { FlashtraceError } from '../backend/errors';
import { Storage } from '../backend/storage';
import { viewOf } from '../backend/view';
import { untraced, withMode, type Tracer } from '../core/mode';
import type { Arguments, Op } from '../core/registry';
import { temporaries } from '../core/scope';
import { captureSite, userLine } from '../core/site';
import type { Tensor } from '../core/tensor';
import { mapArguments, mapViews, storagesIn, type GraphNode } from './graph';
import { Inputs } from './inputs';

/** A tensor from outside the trace: the argument in this place, or a captured one itself. */
export type Outsider = number | Tensor;

export function resolve(outsider: Outsider, inputs: Inputs): Tensor {
  return typeof outsider === 'number' ? inputs.tensors[outsider] : outsider;
}

/** What a trace has done with an outsider's `grad`. */
export interface GradSlot {
  readonly owner: Outsider;
  /** Set if it was read before it was written: the gradient is then an input. */
  readonly initial?: { readonly signature: string; readonly standIns: readonly Tensor[] };
  current: Tensor | null;
}

export function gradInputs(owner: Tensor): Inputs {
  const grad = owner.storedGrad;
  return new Inputs(grad && !grad.disposed ? [grad] : []);
}

export class Trace implements Tracer {
  readonly nodes: GraphNode[] = [];
  /** The arguments' fakes. */
  readonly standIns: readonly Tensor[];
  /** Real tensors that it used. They are inputs by reference. */
  readonly captured = new Set<Tensor>();
  readonly guards: (() => boolean)[] = [];
  readonly gradSlots = new Map<Tensor, GradSlot>();
  private readonly tensors = new Set<Tensor>();
  private readonly storages = new Set<Storage>();
  /** What a fake storage knows of its trace: no more, or a tensor that escapes would hold it all. */
  readonly token = {};

  /** A backward trace may use the fakes of the forward one, whose token is `parent`. */
  constructor(
    private readonly inputs: Inputs,
    private readonly parent?: object,
  ) {
    this.standIns = inputs.standIns(this.token);
  }

  /** Calls `body` under this trace, and frees the handles that it made. */
  run(body: () => void): void {
    withMode({ tracer: this }, () => temporaries(body));
  }

  allocate(device: Device, bytes: number): Storage {
    const storage = new Storage(device, bytes, { trace: this.token, site: captureSite() });
    this.storages.add(storage);
    return storage;
  }

  accepts({ fake }: Storage): boolean {
    return fake?.trace === this.token || fake?.trace === this.parent;
  }

  made(storage: Storage): boolean {
    return this.storages.has(storage);
  }

  adopt(tensor: Tensor): void {
    this.tensors.add(tensor);
  }

  observe(tensor: Tensor): boolean {
    if (this.tensors.has(tensor)) return false;
    if (!tensor.storage.fake && !tensor.disposed && !this.captured.has(tensor)) {
      this.captured.add(tensor);
      this.guards.push(unchanged(tensor));
    }
    return true;
  }

  leafFor(tensor: Tensor): Tensor {
    return this.standIns[this.inputs.tensors.indexOf(tensor)] ?? tensor;
  }

  hidesHistory(tensor: Tensor): boolean {
    return !this.tensors.has(tensor) && this.real(tensor).origin !== undefined;
  }

  outsider(tensor: Tensor): Outsider {
    const place = this.standIns.indexOf(tensor);
    return place < 0 ? tensor : place;
  }

  record(op: Op, args: Arguments, out: Tensor | readonly Tensor[], device: Device): void {
    const outputs = storagesIn([out]);
    this.nodes.push({
      op,
      device,
      args: mapArguments(args, (view) => viewOf(view)),
      out: mapViews(out, (view) => viewOf(view)) as GraphNode['out'],
      uses: [...storagesIn(Object.values(args)), ...outputs],
      writes: [...storagesIn((op.mutates ?? []).map((name) => args[name])), ...outputs],
    });
  }

  /** An argument that is also captured is one tensor, with one gradient. */
  private real(tensor: Tensor): Tensor {
    return this.inputs.tensors[this.standIns.indexOf(tensor)] ?? tensor;
  }

  gradOf(tensor: Tensor): Tensor | null {
    if (!this.observe(tensor)) return tensor.storedGrad;
    const real = this.real(tensor);
    let slot = this.gradSlots.get(real);
    if (!slot) {
      const inputs = gradInputs(real);
      const initial = untraced(() => ({
        signature: inputs.signature(),
        standIns: inputs.standIns(this.token),
      }));
      slot = { owner: this.outsider(tensor), initial, current: initial.standIns[0] ?? null };
      this.gradSlots.set(real, slot);
    }
    return slot.current;
  }

  setGrad(tensor: Tensor, grad: Tensor | null): void {
    if (!this.observe(tensor)) return tensor.storeGrad(grad);
    const real = this.real(tensor);
    if (grad && real.origin) {
      throw new FlashtraceError(
        'TRACING',
        `backward inside a compiled function reached a ${real.summary()} that was computed outside it. Compute it inside, or detach() it`,
      );
    }
    this.gradSlots.set(real, {
      owner: this.outsider(tensor),
      ...this.gradSlots.get(real),
      current: grad,
    });
  }

  guard(read: () => unknown): void {
    this.guards.push(holdsStill(read));
  }

  hostRead(what: string): never {
    throw new FlashtraceError(
      'GRAPH_BREAK',
      `${what} at ${userLine(captureSite())} waits for the device inside a compiled function, and graph breaks are not built yet. Return the tensor, and read it outside`,
    );
  }
}

// Guards outlive the trace. Made out here, they cannot hold it.
function unchanged(tensor: Tensor): () => boolean {
  const { storage, offset, isLeaf } = tensor;
  const computed = tensor.origin !== undefined;
  return () =>
    !tensor.disposed &&
    tensor.storage === storage &&
    tensor.offset === offset &&
    tensor.isLeaf === isLeaf &&
    (tensor.origin !== undefined) === computed;
}

function holdsStill(read: () => unknown): () => boolean {
  const value = read();
  return () => Object.is(read(), value);
}
