// The tensors that differ from call to call, and the fakes that stand in for them in a trace.
import type { Place } from '../backend/launch';
import type { Storage } from '../backend/storage';
import { BYTES, localShape, viewOf, type View } from '../backend/view';
import { describeSharding } from '../backend/world/mesh';
import { untraced } from '../core/mode';
import { keep } from '../core/scope';
import { spanOf } from '../core/shape';
import { captureSite } from '../core/site';
import { Tensor } from '../core/tensor';

/** Where each fake storage is for one run. A real storage is where it is. */
export class Places extends Map<Storage, Place> {
  of(storage: Storage): Place {
    return this.get(storage) ?? { storage, byteOffset: 0 };
  }

  /** Where a view from the trace is. */
  view({ storage: traced, dtype, offset, shape, strides, sharding }: View): View {
    const { storage, byteOffset } = this.of(traced);
    return { storage, dtype, offset: byteOffset / BYTES[dtype] + offset, shape, strides, sharding };
  }

  /** A real tensor for a view from the trace. */
  tensor(view: View): Tensor {
    return new Tensor(this.view(view));
  }
}

/** The part of each storage that some views reach, in bytes. */
export class Extents {
  private readonly ranges = new Map<Storage, { start: number; end: number }>();

  cover(view: View): void {
    const { storage, dtype, offset, strides } = view;
    const start = offset * BYTES[dtype];
    const end = start + spanOf(localShape(view), strides) * BYTES[dtype];
    const range = this.ranges.get(storage);
    if (!range) return void this.ranges.set(storage, { start, end });
    range.start = Math.min(range.start, start);
    range.end = Math.max(range.end, end);
  }

  startOf(storage: Storage): Place {
    return { storage, byteOffset: this.ranges.get(storage)?.start ?? 0 };
  }

  /** All of a storage that was not covered. */
  bytesOf(storage: Storage): number {
    const range = this.ranges.get(storage);
    return range ? range.end - range.start : storage.bytes;
  }

  /** The view's offset within that part. */
  offsetOf({ storage, dtype, offset }: View): number {
    return offset - (this.ranges.get(storage)?.start ?? 0) / BYTES[dtype];
  }
}

/**
 * One call's tensors. Those that share a storage stay together, at their distances from the first of
 * them. Where that one starts is left to each run, so that slices of a data set share a graph.
 */
export class Inputs {
  private readonly extents = new Extents();
  /** Where each tensor, and each storage, first comes. */
  private readonly firsts = new Map<Tensor | Storage, number>();

  constructor(readonly tensors: readonly Tensor[]) {
    tensors.forEach((tensor, i) => {
      this.extents.cover(tensor);
      if (!this.firsts.has(tensor)) this.firsts.set(tensor, i);
      if (!this.firsts.has(tensor.storage)) this.firsts.set(tensor.storage, i);
    });
  }

  /** The first place of this tensor, or of one on this storage. */
  placeOf(thing: Tensor | Storage): number | undefined {
    return this.firsts.get(thing);
  }

  /** How many elements after the start of the first tensor on its storage it starts. */
  distanceOf(tensor: Tensor): number {
    return this.extents.offsetOf(tensor);
  }

  /** All that a trace can depend on. */
  signature(): string {
    const describe = (tensor: Tensor): string => {
      const history = tensor.origin ? 'computed' : tensor.isLeaf;
      return `${tensor.dtype} ${tensor.device} ${tensor.shape.join()} ${tensor.strides.join()} ${history} ${this.placeOf(tensor)} ${this.placeOf(tensor.storage)} ${this.distanceOf(tensor)}${describeSharding(tensor.sharding)}`;
    };
    return this.tensors.map(describe).join(';');
  }

  /** Fakes with the same layouts and the same sharing. */
  standIns(trace: object): Tensor[] {
    const fake = { trace, site: captureSite() };
    const standIns: Tensor[] = [];
    const earlier = (thing: Tensor | Storage): Tensor | undefined =>
      standIns[this.placeOf(thing) as number];
    for (const real of this.tensors) {
      const storage =
        earlier(real.storage)?.storage ??
        real.storage.standIn(this.extents.bytesOf(real.storage), fake);
      const view = { ...viewOf(real), storage, offset: this.distanceOf(real) };
      const standIn = earlier(real) ?? untraced(() => keep(new Tensor(view)));
      standIn.isLeaf = real.isLeaf || real.origin !== undefined;
      storage.hasLeaf ||= real.storage.hasLeaf;
      standIns.push(standIn);
    }
    return standIns;
  }

  /** Puts these tensors in the place of the stand-ins of an earlier call with the same signature. */
  bind(standIns: readonly Tensor[], places: Places): void {
    this.tensors.forEach(({ storage }, i) =>
      places.set(standIns[i].storage, this.extents.startOf(storage)),
    );
  }
}

/** A tensor from outside the trace: the argument in this place, or a captured one itself. */
export type Outsider = number | Tensor;

export function resolve(outsider: Outsider, inputs: Inputs): Tensor {
  return typeof outsider === 'number' ? inputs.tensors[outsider] : outsider;
}

export function gradInputs(owner: Tensor): Inputs {
  const grad = owner.storedGrad;
  return new Inputs(grad && !grad.disposed ? [grad] : []);
}
