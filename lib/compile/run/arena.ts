// Memory for what lives only during a run.
import type { Device } from '../../backend/device';
import { Storage } from '../../backend/storage';
import { pack, type LiveRange } from '../../memory/packing';
import { overwrites } from '../passes/overwrite';
import type { StorageTest, Task } from '../passes/task';

export interface ArenaPlan {
  readonly offsets: ReadonlyMap<Storage, number>;
  readonly bytes: ReadonlyMap<Device, number>;
}

/** Each storage has its place from its first use to its last. */
export function planArena(tasks: readonly Task[], isTemporary: StorageTest): ArenaPlan {
  const reused = overwrites(tasks, isTemporary);
  const ranges = new Map<Storage, LiveRange>();
  const byDevice = new Map<Device, LiveRange[]>();
  tasks.forEach(({ uses }, time) => {
    for (const storage of uses.filter(isTemporary).map((used) => reused.get(used) ?? used)) {
      const { device, bytes } = storage;
      if (!byDevice.has(device)) byDevice.set(device, []);
      const range = ranges.get(storage) ?? { bytes, first: time, last: time, offset: 0 };
      if (!ranges.has(storage)) byDevice.get(device)?.push(range);
      range.last = time;
      ranges.set(storage, range);
    }
  });
  const bytes = new Map([...byDevice].map(([device, list]) => [device, pack(list)]));
  const offsets = new Map([...ranges].map(([storage, { offset }]) => [storage, offset]));
  for (const [output, input] of reused) offsets.set(output, offsets.get(input) ?? 0);
  return { offsets, bytes };
}

/** One block on each device, shared by all of a compiled function's plans, and as large as the largest. */
export class Arenas {
  private readonly blocks = new Map<Device, Storage>();

  get(device: Device, bytes: number): Storage {
    let block = this.blocks.get(device);
    if (!block || block.bytes < bytes) {
      block?.release();
      this.blocks.delete(device);
      block = new Storage(device, bytes).allocate().retain();
      this.blocks.set(device, block);
    }
    return block;
  }
}
