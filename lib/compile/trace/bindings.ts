// The storages of one run of a graph. A recording knows them only by slot: their number in the order
// in which the body met them. So a variable that is bound to another tensor needs no new recording.
import type { Place } from '../../backend/launch';
import { Storage, type PendingOps } from '../../backend/storage';
import { BYTES, viewOf, type View } from '../../backend/view';

/** Where each of a graph's storages is for one run, by slot, and its version before that run. */
export type Places = readonly ((Place & { readonly version: number }) | undefined)[];

export class Bindings {
  /** A temporary that the body never saw has a slot and no storage. */
  readonly storages: (Storage | undefined)[] = [];
  /** The storages that these ops make, which have no memory yet. */
  readonly fresh: Storage[] = [];
  /**
   * For each slot, the byte at which the first view of it starts. Offsets are counted from there, so
   * that slices of a data set share a recording.
   */
  readonly starts: number[] = [];

  /** For each slot, the version that its storage had before these ops. */
  readonly versions: number[] = [];

  private sentinel: object = {};

  constructor(private readonly pendingOps: PendingOps) {}

  slotOf({ storage, offset, dtype }: View): number {
    if (storage.pendingOps === this.pendingOps) return storage.slot;
    storage.pendingOps?.hostRead('Another compiled function');
    return this.bind(storage, this.storages.length, offset * BYTES[dtype]);
  }

  /** In elements. The view's storage must have a slot. */
  offsetOf({ storage, offset, dtype }: View): number {
    const start = this.starts[storage.slot];
    return start === 0 ? offset : offset - start / BYTES[dtype];
  }

  addFresh(storage: Storage, slot = this.storages.length): number {
    this.fresh.push(storage);
    return this.bind(storage, slot, 0);
  }

  /** The storage in a placeholder's slot, which is made if the body never saw it. */
  storageFor({ device, bytes, slot }: Storage): Storage {
    if (!this.storages[slot]) this.addFresh(new Storage(device, bytes), slot);
    return this.storages[slot] as Storage;
  }

  isFresh(storage: Storage): boolean {
    return storage.pendingOps === this.pendingOps && storage.id === 0;
  }

  /**
   * An object that was allocated before these ops. If a minor collection frees it, none of their handles
   * has moved to V8's old generation, where only a full collection would find it dead.
   */
  takeSentinel(): object {
    const { sentinel } = this;
    this.sentinel = this;
    return sentinel;
  }

  /** The fresh storages that some tensor still refers to. */
  stillHeld(): Storage[] {
    return this.fresh.filter(({ refCount }) => refCount > 0);
  }

  /** Adds slots that have no storage, until there are `count`. */
  extend(count: number): void {
    while (this.storages.length < count) this.starts[this.storages.push(undefined) - 1] = 0;
  }

  /** The view as a recording keeps it: on a storage that has the slot's number, and no memory. */
  readonly placeholderOf = (view: View): View => {
    const { device, bytes, recomputation, slot } = view.storage;
    const storage = Object.assign(new Storage(device, bytes), { recomputation, slot });
    return { ...viewOf(view, { offset: this.offsetOf(view) }), storage };
  };

  /** Marks the storages as no longer pending, calls `run`, and then frees those that nothing holds. */
  release(run: () => void): void {
    for (const storage of this.storages) if (storage) storage.retain().pendingOps = undefined;
    try {
      run();
    } finally {
      for (const storage of this.storages) storage?.release();
    }
  }

  private bind(storage: Storage, slot: number, start: number): number {
    storage.pendingOps = this.pendingOps;
    this.storages[slot] = storage;
    this.starts[slot] = start;
    this.versions[slot] = storage.version;
    return (storage.slot = slot);
  }
}
