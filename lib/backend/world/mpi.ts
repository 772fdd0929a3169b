// Collectives on host memory, through the shim of native/mpi.
import { existsSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { isMainThread } from 'node:worker_threads';
import { distributedErrors, ROOT, translating } from '../addon';
import { FlashtraceError } from '../errors';
import { whyAbsent } from '../omitted';
import { DTYPES, type DType } from '../view';
import { markArrival } from './arrivals';
import { COLLECTIVES, groupNumbers, peersOf, type Collective } from './collective';
import type { RankInfo } from './launcher';

interface Shim {
  /** Every later wait has the same timeout. */
  init(timeoutSeconds: number): { rank: number; size: number };
  group(ranks: Int32Array): number;
  /** Gives a ticket for `wait`, and holds both arrays until then. */
  start(
    kind: number,
    group: number,
    ranks: number,
    dtype: number,
    source: Uint8Array,
    target: Uint8Array,
    to: number,
    from: number,
  ): number;
  wait(ticket: number): void;
  finalize(): void;
}

const FILE = join(ROOT, 'build-mpi', 'flashtrace_mpi.node');

export const SHIM_REMEDY = `With your MPI's mpicc on the PATH, run "npm run build:mpi" in ${ROOT}`;

export function hasShim(): boolean {
  return existsSync(FILE);
}

function loadShim(): Shim {
  if (!isMainThread)
    throw new FlashtraceError(
      'NOT_SUPPORTED',
      'distributed.init: MPI runs only on the main thread',
    );
  // Open MPI and UCX would rewrite the code of munmap and madvise, which V8's threads may be inside.
  process.env.OMPI_MCA_memory ??= '^patcher';
  process.env.UCX_MEM_EVENTS ??= 'no';
  try {
    if (!hasShim()) throw new Error(whyAbsent('mpi'));
    return translating<Shim>(createRequire(__filename)(FILE) as object);
  } catch (cause) {
    const message = `the MPI shim did not load: ${(cause as Error).message}. ${SHIM_REMEDY}`;
    throw new FlashtraceError('MISSING_ADDON', message, { cause });
  }
}

export class Mpi {
  private readonly shim = loadShim();
  private readonly groupOf = groupNumbers((ranks) => this.shim.group(Int32Array.from(ranks)));

  constructor(
    private readonly rankInfo: RankInfo,
    timeout: number,
  ) {
    distributedErrors.explain = markArrival(rankInfo);
    const { rank, size } = this.shim.init(timeout);
    if (rank !== rankInfo.rank || size !== rankInfo.size) {
      throw new FlashtraceError(
        'DISTRIBUTED',
        `${rankInfo.launcher} started rank ${rankInfo.rank} of ${rankInfo.size}, but MPI sees rank ${rank} of ${size}: the shim was built against another MPI. ${SHIM_REMEDY}`,
      );
    }
    // A rank that fails leaves without a word, and the launcher then ends the others.
    process.once('exit', (code) => code === 0 && this.finalize());
  }

  /** Gives the function that waits for the result, of `bytes` bytes. Sums take float32 or int32. */
  start(collective: Collective, dtype: DType, source: Uint8Array, bytes: number): () => Uint8Array {
    const { kind, ranks } = collective;
    const target = new Uint8Array(bytes);
    const ticket = this.shim.start(
      COLLECTIVES.indexOf(kind),
      this.groupOf(ranks),
      ranks.length,
      DTYPES.indexOf(dtype),
      source,
      target,
      ...peersOf(collective),
    );
    return () => (this.shim.wait(ticket), target);
  }

  /** What each rank of the world passed. All must pass as many bytes. */
  exchange(own: Uint8Array): Uint8Array[] {
    const ranks = Array.from({ length: this.rankInfo.size }, (_, rank) => rank);
    const all = this.start({ kind: 'allGather', ranks }, 'bool', own, own.length * ranks.length)();
    return ranks.map((rank) => all.subarray(rank * own.length, (rank + 1) * own.length));
  }

  private finalize(): void {
    try {
      this.shim.finalize();
    } catch (error) {
      console.error(`flashtrace: ${(error as Error).message}`);
      process.exitCode = 1;
    }
  }
}
