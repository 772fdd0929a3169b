// MPI's start waits for every rank, and cannot say which has not come. So each leaves a mark in the folder
// that Open MPI makes for the job on each machine, and removes with it.
import { existsSync, writeFileSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import type { RankInfo } from './launcher';

/** Gives a function that names this machine's ranks that have left no mark, if it knows of any. */
export function markArrival({ localRank, size }: RankInfo): () => string | undefined {
  const { PMIX_SERVER_TMPDIR: folder, PMIX_NAMESPACE: job } = process.env;
  const count = Number(process.env.OMPI_COMM_WORLD_LOCAL_SIZE);
  if (!folder || !job || !count) return () => undefined;
  const markOf = (rank: number): string =>
    join(folder, `flashtrace-${encodeURIComponent(job)}-${rank}`);
  try {
    writeFileSync(markOf(localRank), '', { flag: 'wx' });
  } catch {
    return () => undefined;
  }
  return () => {
    const absent = [...Array(count).keys()].filter((rank) => !existsSync(markOf(rank))).join(', ');
    if (!absent) return undefined;
    const name = count === size ? `Rank ${absent}` : `Local rank ${absent} on ${hostname()}`;
    return `${name} has not called distributed.init`;
  };
}
