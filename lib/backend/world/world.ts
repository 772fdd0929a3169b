// The processes of a job, and the libraries that join them.
import { createHash } from 'node:crypto';
import { hostname } from 'node:os';
import { runtimeOf, type Device } from '../device';
import { FlashtraceError } from '../errors';
import { rankInfoOf, type RankInfo } from './launcher';
import type { Monitor } from './monitor';
import { hasShim, Mpi } from './mpi';
import { Nccl } from './nccl';
import { rendezvous } from './rendezvous';

export type Engine = 'nccl' | 'mpi';

export interface World {
  readonly rank: number;
  readonly size: number;
  /** Among the ranks of this machine. */
  readonly localRank: number;
  /** Where this rank is to keep its tensors. */
  readonly device: Device;
  /** What carries that device's collectives. A world of one needs nothing. */
  readonly engine: Engine | undefined;
}

export const job: {
  world?: World;
  mpi?: Mpi;
  nccl?: Nccl;
  monitor?: Monitor;
  bucketBytes: number;
  /** The function whose save is under way. The other ranks are waiting in its collectives. */
  saving?: string;
} = {
  bucketBytes: 25 << 20,
};

/** Without a launcher, `init` may be left out. */
export function currentRank(where: string): Pick<RankInfo, 'rank' | 'size'> {
  if (job.saving) {
    throw new FlashtraceError(
      'DISTRIBUTED',
      `${where}: the ranks are still in ${job.saving}(). With several ranks, await it first`,
    );
  }
  const rankInfo = job.world ?? rankInfoOf(process.env);
  if (job.world || rankInfo.size === 1) return rankInfo;
  throw new FlashtraceError(
    'DISTRIBUTED',
    `${where}: this is rank ${rankInfo.rank} of ${rankInfo.size}. Call distributed.init() first`,
  );
}

/** NCCL refuses two ranks on one card. */
function anyCardIsShared(mpi: Mpi, device: Device): boolean {
  const { addon, ordinal } = runtimeOf(device);
  const own = createHash('sha256')
    .update(`${hostname()} ${addon.busId(ordinal)}`)
    .digest();
  const cards = mpi.exchange(own).map((card) => card.join());
  return new Set(cards).size < cards.length;
}

export function joinWorld(
  rankInfo: RankInfo,
  device: Device,
  wanted: Engine | undefined,
  timeout: number,
): World {
  const { rank, size, localRank } = rankInfo;
  const needsMpi = wanted === 'mpi' || (size > 1 && device === 'cpu');
  if (needsMpi && size > 1 && !rankInfo.hasMpi) {
    throw new FlashtraceError(
      'NOT_SUPPORTED',
      `distributed.init: collectives on ${device} would be MPI's, which ${rankInfo.launcher} has not set up. Start the ranks with mpirun, or with srun --mpi=pmix`,
    );
  }
  const prefersMpi = size > 1 && rankInfo.hasMpi && (hasShim() || !process.env.MASTER_ADDR);
  if (needsMpi || prefersMpi) job.mpi ??= new Mpi(rankInfo, timeout);

  const { mpi } = job;
  const choose = (): Engine => (needsMpi || (mpi && anyCardIsShared(mpi, device)) ? 'mpi' : 'nccl');
  const engine = wanted ?? (size > 1 ? choose() : undefined);
  if (engine === 'nccl') {
    job.nccl = new Nccl(device, rankInfo, timeout, (id) =>
      size === 1 ? id : mpi ? mpi.exchange(id)[0] : rendezvous(rankInfo, timeout, id),
    );
  }
  return (job.world = Object.freeze({ rank, size, localRank, device, engine }));
}
