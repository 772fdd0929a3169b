import { translated } from './addon';
import { runtimeOf, type Device } from './device';

/** Marks a storage that has no data, such as a scalar of a mod that is being traced. */
export interface Fake {
  /** The trace of a mod, within which it may be used. */
  readonly trace?: object;
  /** Holds the stack of the call that made it. */
  readonly site?: { stack?: unknown };
  /** What any other use throws. `subject` names the op and its argument. */
  error?(subject: string): Error;
}

/** Ops that have been recorded and have yet to run. */
export interface PendingOps {
  /** Runs them, since `what` needs their results. */
  hostRead(what: string): void;
}

let serials = 0;

/** That of the next storage to be made. */
export const nextSerial = (): number => serials + 1;

/** See lib/core/autograd/recomputation.ts. */
export const recomputations = { current: 0, count: 0 };

/**
 * A run of device memory. Its last `release` frees it at once. Failing that, the addon holds this
 * object weakly and frees the memory when it wants room and finds the object collected.
 */
export class Storage {
  /** The addon's number for it; 0 while it has no memory. */
  id = 0;
  /** Later storages have higher serials. */
  readonly serial = ++serials;
  /** Which recomputation made it, or 0. */
  recomputation = recomputations.current;
  /** How many handles and graphs refer to it. */
  refCount = 0;
  /** Raised by every mutation. */
  version = 0;
  /** Raised by every mutation that autograd records. */
  historyVersion = 0;
  /** Whether a leaf that requires a gradient lives here. */
  hasLeaf = false;
  /** Set for the gathered copy that a view of a sharded tensor refers to, to which a write would be lost. */
  declare isCopy?: true;
  /** The ops that are still to use it. Its memory stays until they have. */
  pendingOps: PendingOps | undefined;
  /** Its number among the storages of those ops, or of a recording. */
  slot = -1;
  /** The object whose collection frees the memory, where another storage had that first. */
  private owner: Storage | undefined;

  constructor(
    readonly device: Device,
    readonly bytes: number,
    public fake?: Fake,
  ) {}

  /** Gives it memory, unless it has some or is on the meta device. */
  allocate(): this {
    if (this.id === 0 && this.device !== 'meta') {
      const { addon, ordinal } = runtimeOf(this.device);
      this.id = addon.allocate(ordinal, this, this.bytes);
    }
    return this;
  }

  /** Takes the memory of a storage of the same size, which nothing will use again. */
  takeOver(spare: Storage): void {
    [this.id, spare.id] = [spare.id, 0];
    this.owner = spare.owner ?? spare;
  }

  retain(): this {
    this.refCount += 1;
    return this;
  }

  release(): void {
    if (--this.refCount > 0 || this.pendingOps || this.id === 0) return;
    runtimeOf(this.device).addon.release(this.id);
    this.id = 0;
  }

  write(byteOffset: number, from: ArrayBufferView): void {
    this.pendingOps?.hostRead('A write from the host');
    const { addon, ordinal } = runtimeOf(this.device);
    addon.write(ordinal, this.id, byteOffset, bytesOf(from));
  }

  read(byteOffset: number, into: ArrayBufferView): void {
    this.pendingOps?.hostRead('A read to the host');
    const { addon, ordinal } = runtimeOf(this.device);
    addon.read(ordinal, this.id, byteOffset, bytesOf(into));
  }

  /** All of it, once the work so far is done. It may be released meanwhile, but not written. */
  async readLater(): Promise<ArrayBuffer> {
    const { addon, ordinal } = runtimeOf(this.device);
    try {
      return await addon.readLater(ordinal, this.id);
    } catch (error) {
      throw translated(error);
    }
  }
}

function bytesOf(view: ArrayBufferView): Uint8Array {
  return new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
}
