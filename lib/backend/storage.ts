import { translated } from './addon';
import { runtimeOf, type Device } from './device';

/** Where a storage that has no data came from. */
export interface Fake {
  readonly trace: object;
  /** Set where it was to be real, and the graph that was to fill it has failed. */
  readonly failed?: boolean;
  /** Holds the stack of the call that made it. */
  readonly site: { stack?: unknown };
}

/** Ops that have been recorded and have yet to run. */
export interface Backlog {
  /** Runs them. */
  settle(): void;
}

let serials = 0;

/** See lib/core/era.ts. */
export const eras = { current: 0, count: 0 };

/**
 * A run of device memory. Its last `release` frees it at once. Failing that, the addon holds this
 * object weakly and frees the memory when it wants room and finds the object collected.
 */
export class Storage {
  /** The addon's number for it; 0 while it has no memory. */
  id = 0;
  /** Equal for two storages that may share memory. */
  serial = ++serials;
  era = eras.current;
  holders = 0;
  private mutations = { count: 0 };
  /** Raised by every mutation that autograd records. */
  epoch = 0;
  /** Whether a leaf that requires a gradient lives here. */
  hasLeaf = false;
  /** Set where views of a split tensor show a gathered copy, to which a write would be lost. */
  declare isCopy?: true;
  /** The ops that are still to use it. Its memory stays until they have. */
  backlog: Backlog | undefined;

  constructor(
    readonly device: Device,
    readonly bytes: number,
    public fake?: Fake,
  ) {}

  /** Raised by every mutation. */
  get version(): number {
    return this.mutations.count;
  }

  set version(count: number) {
    this.mutations.count = count;
  }

  /** A fake for part of this storage. A trace may also reach the real one, so the two share a version. */
  standIn(bytes: number, fake: Fake): Storage {
    const standIn = new Storage(this.device, bytes, fake);
    standIn.serial = this.serial;
    standIn.mutations = this.mutations;
    return standIn;
  }

  /** Gives it memory, unless it has some or is on the meta device. */
  allocate(): this {
    if (this.id === 0 && this.device !== 'meta') {
      const { addon, ordinal } = runtimeOf(this.device);
      this.id = addon.allocate(ordinal, this, this.bytes);
    }
    return this;
  }

  retain(): this {
    this.holders += 1;
    return this;
  }

  release(): void {
    this.holders -= 1;
    this.freeIfUnused();
  }

  freeIfUnused(): void {
    if (this.holders > 0 || this.backlog || this.id === 0) return;
    runtimeOf(this.device).addon.release(this.id);
    this.id = 0;
  }

  write(byteOffset: number, from: ArrayBufferView): void {
    const { addon, ordinal } = runtimeOf(this.device);
    addon.write(ordinal, this.id, byteOffset, bytesOf(from));
  }

  read(byteOffset: number, into: ArrayBufferView): void {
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
