// Memory for what lives only during a run.
import type { Device } from '../backend/device';
import { Storage } from '../backend/storage';
import { overwrites } from './passes/overwrite';
import type { StorageTest, Task } from './task';

const ALIGNMENT = 512;

interface Tenant {
  readonly storage: Storage;
  readonly first: number;
  last: number;
  offset: number;
}

export interface ArenaPlan {
  readonly offsets: ReadonlyMap<Storage, number>;
  readonly bytes: ReadonlyMap<Device, number>;
}

/** Largest first, each storage takes the lowest gap that is free from its first use to its last. */
export function planArena(tasks: readonly Task[], isTemporary: StorageTest): ArenaPlan {
  const hosts = overwrites(tasks, isTemporary);
  const tenants = new Map<Storage, Tenant>();
  tasks.forEach(({ uses }, time) => {
    for (const storage of uses.filter(isTemporary).map((used) => hosts.get(used) ?? used)) {
      const tenant = tenants.get(storage) ?? { storage, first: time, last: time, offset: 0 };
      tenant.last = time;
      tenants.set(storage, tenant);
    }
  });

  const placed: Tenant[] = [];
  const bytes = new Map<Device, number>();
  for (const tenant of [...tenants.values()].sort((a, b) => b.storage.bytes - a.storage.bytes)) {
    const { device, bytes: size } = tenant.storage;
    const rivals = placed.filter(
      ({ storage, first, last }) =>
        storage.device === device && first <= tenant.last && tenant.first <= last,
    );
    for (const rival of rivals.sort((a, b) => a.offset - b.offset)) {
      if (tenant.offset + size <= rival.offset) break;
      tenant.offset = Math.max(
        tenant.offset,
        Math.ceil((rival.offset + rival.storage.bytes) / ALIGNMENT) * ALIGNMENT,
      );
    }
    placed.push(tenant);
    bytes.set(device, Math.max(bytes.get(device) ?? 0, tenant.offset + size));
  }
  const offsets = new Map(placed.map(({ storage, offset }) => [storage, offset]));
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
