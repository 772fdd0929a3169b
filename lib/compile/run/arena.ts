// Memory for what lives only during a run.
import type { Device } from '../../backend/device';
import { Storage } from '../../backend/storage';
import { lend } from '../../memory/lending';
import { pack, type LiveRange } from '../../memory/packing';
import { segmentsOf } from '../passes/optimise';
import { overwrites } from '../passes/overwrite';
import type { StorageTest, Task } from '../passes/task';

/** A smaller result is not worth a search. */
const LEAST_LENT_BYTES = 1 << 20;

export interface ArenaPlan {
  /** In the device's block, or for those that have one in the lender. */
  readonly offsets: ReadonlyMap<Storage, number>;
  readonly lenders: ReadonlyMap<Storage, Storage>;
  readonly bytes: ReadonlyMap<Device, number>;
}

export interface Lifetimes {
  readonly isTemporary: StorageTest;
  /** Whether it outlives a run, but holds nothing before it. */
  readonly isResult: StorageTest;
  /** Whether a temporary may be written before the results have memory. */
  readonly isEarly: StorageTest;
}

type Life = LiveRange & { readonly storage: Storage };

/** Each temporary has its place from its first use to its last. */
export function planArena(tasks: readonly Task[], lifetimes: Lifetimes): ArenaPlan {
  const { isTemporary, isResult, isEarly } = lifetimes;
  const reused = overwrites(tasks, isTemporary);
  const lives = new Map<Storage, Life>();
  tasks.forEach(({ uses }, time) => {
    for (const storage of uses.map((used) => reused.get(used) ?? used)) {
      const life = lives.get(storage) ?? {
        storage,
        bytes: storage.bytes,
        first: time,
        last: time,
        offset: 0,
      };
      life.last = time;
      lives.set(storage, life);
    }
  });

  // A program may find a result elsewhere than the next one does, so a loan lies within one.
  const programs = segmentsOf(tasks).flatMap((segment, number) => segment.map(() => number));
  const mayBorrow = (life: Life, lender: Life): boolean =>
    !isEarly(life.storage) && programs[life.first] === programs[lender.first];
  const [offsets, lenders, bytes] = [
    new Map<Storage, number>(),
    new Map<Storage, Storage>(),
    new Map<Device, number>(),
  ];
  const all = [...lives.values()];
  for (const device of new Set(all.map(({ storage }) => storage.device))) {
    const own = all.filter(({ storage }) => storage.device === device);
    const temporaries = own.filter(({ storage }) => isTemporary(storage));
    const results = own.filter((life) => isResult(life.storage) && life.bytes >= LEAST_LENT_BYTES);
    const loans = lend(temporaries, results, mayBorrow);
    bytes.set(device, pack(temporaries.filter((life) => !loans.has(life))));
    for (const { storage, offset } of temporaries) offsets.set(storage, offset);
    for (const [life, lender] of loans) lenders.set(life.storage, lender.storage);
  }
  for (const [output, input] of reused) {
    offsets.set(output, offsets.get(input) ?? 0);
    if (lenders.has(input)) lenders.set(output, lenders.get(input) as Storage);
  }
  return { offsets, lenders, bytes };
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
