// Memory for what lives only during a run.
import type { Device } from '../../backend/device';
import { pack, type Tenant } from '../../backend/packing';
import { Storage } from '../../backend/storage';
import { overwrites } from '../passes/overwrite';
import type { StorageTest, Task } from '../passes/task';

export interface ArenaPlan {
  readonly offsets: ReadonlyMap<Storage, number>;
  readonly bytes: ReadonlyMap<Device, number>;
}

/** Each storage has its place from its first use to its last. */
export function planArena(tasks: readonly Task[], isTemporary: StorageTest): ArenaPlan {
  const hosts = overwrites(tasks, isTemporary);
  const tenants = new Map<Storage, Tenant>();
  const byDevice = new Map<Device, Tenant[]>();
  tasks.forEach(({ uses }, time) => {
    for (const storage of uses.filter(isTemporary).map((used) => hosts.get(used) ?? used)) {
      const { device, bytes } = storage;
      if (!byDevice.has(device)) byDevice.set(device, []);
      const tenant = tenants.get(storage) ?? { bytes, first: time, last: time, offset: 0 };
      if (!tenants.has(storage)) byDevice.get(device)?.push(tenant);
      tenant.last = time;
      tenants.set(storage, tenant);
    }
  });
  const bytes = new Map([...byDevice].map(([device, list]) => [device, pack(list)]));
  const offsets = new Map([...tenants].map(([storage, { offset }]) => [storage, offset]));
  for (const [guest, host] of hosts) offsets.set(guest, offsets.get(host) ?? 0);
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
