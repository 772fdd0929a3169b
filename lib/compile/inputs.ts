// The tensors that differ from call to call, and the fakes that stand in for them in a trace.
import type { Place } from '../backend/launch';
import type { Storage } from '../backend/storage';
import { BYTES, viewOf, type View } from '../backend/view';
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

  /** A real tensor for a view from the trace. */
  tensor(view: View): Tensor {
    const { storage, byteOffset } = this.of(view.storage);
    return new Tensor({
      ...viewOf(view),
      storage,
      offset: byteOffset / BYTES[view.dtype] + view.offset,
    });
  }
}

/**
 * One call's tensors. Those that share a storage stay together, at their distances from the first of
 * them. Where that one starts is left to each run, so that slices of a data set share a graph.
 */
export class Inputs {
  private readonly starts = new Map<Storage, number>();

  constructor(readonly tensors: readonly Tensor[]) {
    for (const { storage, offset } of tensors)
      this.starts.set(storage, Math.min(offset, this.starts.get(storage) ?? offset));
  }

  private start({ storage }: Tensor): number {
    return this.starts.get(storage) ?? 0;
  }

  /** All that a trace can depend on. */
  signature(): string {
    const { tensors } = this;
    const describe = (tensor: Tensor): string => {
      const sharing = tensors.findIndex(({ storage }) => storage === tensor.storage);
      const history = tensor.origin ? 'computed' : tensor.isLeaf;
      return `${tensor.dtype} ${tensor.device} ${tensor.shape.join()} ${tensor.strides.join()} ${history} ${tensors.indexOf(tensor)} ${sharing} ${tensor.offset - this.start(tensor)}`;
    };
    return tensors.map(describe).join(';');
  }

  /** Fakes with the same layouts and the same sharing. */
  standIns(trace: object): Tensor[] {
    const fake = { trace, site: captureSite() };
    const storages = new Map<Storage, Storage>();
    const made = new Map<Tensor, Tensor>();
    for (const [real, start] of this.starts) {
      const members = this.tensors.filter(({ storage }) => storage === real);
      const ends = members.map(
        ({ offset, shape, strides, dtype }) =>
          (offset - start + spanOf(shape, strides)) * BYTES[dtype],
      );
      storages.set(real, real.standIn(Math.max(...ends), fake));
    }
    return this.tensors.map((real) => {
      const view = {
        ...viewOf(real),
        storage: storages.get(real.storage) as Storage,
        offset: real.offset - this.start(real),
      };
      const standIn = made.get(real) ?? untraced(() => keep(new Tensor(view)));
      standIn.isLeaf = real.isLeaf || real.origin !== undefined;
      standIn.storage.hasLeaf ||= real.storage.hasLeaf;
      made.set(real, standIn);
      return standIn;
    });
  }

  /** Puts these tensors in the place of the stand-ins of an earlier call with the same signature. */
  bind(standIns: readonly Tensor[], places: Places): void {
    this.tensors.forEach((real, i) =>
      places.set(standIns[i].storage, {
        storage: real.storage,
        byteOffset: this.start(real) * BYTES[real.dtype],
      }),
    );
  }
}
