// The 16-bit copies of weights that Adam leaves for a compiled function's next call.
import type { Launch } from '../../backend/kernels/launch';
import { launch } from '../../backend/launch';
import { Storage } from '../../backend/storage';
import type { View } from '../../backend/view';
import type { Places } from '../trace/bindings';

export class WeightCopy {
  /** The weight that it holds: the serial and version of its storage, and its place there. */
  private source = { serial: 0, version: 0, byteOffset: 0 };

  constructor(readonly storage: Storage) {}

  holds({ storage, byteOffset }: NonNullable<Places[number]>, version: number): boolean {
    const { source } = this;
    return (
      source.serial === storage.serial &&
      source.version === version &&
      source.byteOffset === byteOffset
    );
  }

  note({ storage, byteOffset }: NonNullable<Places[number]>, version: number): void {
    this.source = { serial: storage.serial, version, byteOffset };
  }
}

/** One function's copies. All its graphs share them, so that other shapes of input need no more. */
export class CopyPool {
  private readonly copies = new Map<string, WeightCopy[]>();

  /** Gives a function that hands out the copies for one graph, each once. They have no memory yet. */
  dealer(): (like: View) => WeightCopy {
    const dealt = new Map<string, number>();
    return ({ storage: { device, bytes }, dtype }) => {
      const kind = `${device} ${dtype} ${bytes}`;
      const [alike, count] = [this.copies.get(kind) ?? [], dealt.get(kind) ?? 0];
      this.copies.set(kind, alike);
      dealt.set(kind, count + 1);
      return (alike[count] ??= new WeightCopy(new Storage(device, bytes).retain()));
    };
  }
}

/** A cast that a graph leaves out. `launches` fill the copy from the weight in `slot`. */
export interface KeptCast {
  readonly slot: number;
  readonly copy: WeightCopy;
  readonly launches: readonly Launch[];
}

/** Before a run: casts each weight that has changed since Adam wrote its copy. A head has met only some. */
export function refreshCopies(casts: readonly KeptCast[], places: Places): void {
  for (const { slot, copy, launches } of casts) {
    const weight = places[slot];
    if (!weight || copy.holds(weight, weight.version)) continue;
    const own = { storage: copy.storage.allocate(), byteOffset: 0 };
    launch(own.storage.device, launches, (storage) => (storage === own.storage ? own : weight));
    copy.note(weight, weight.version);
  }
}

/** After a run, in which Adam has written every copy. */
export function noteCopies(casts: readonly KeptCast[], places: Places): void {
  for (const { slot, copy } of casts) {
    const weight = places[slot] as NonNullable<Places[number]>;
    copy.note(weight, weight.storage.version);
  }
}
