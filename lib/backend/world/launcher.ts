// Which rank this process is, by the variables of whatever started it.
import { badArgument } from '../errors';

export interface RankInfo {
  /** Undefined for a process that was started alone. */
  readonly launcher: string | undefined;
  readonly rank: number;
  readonly size: number;
  /** Among the ranks of this machine. */
  readonly localRank: number;
  /** Whether the launcher lets MPI find the other ranks. */
  readonly hasMpi: boolean;
}

type Variables = Readonly<Record<string, string | undefined>>;

/**
 * The innermost comes first: torchrun and mpirun may themselves run under Slurm. A batch script has
 * SLURM_NTASKS too, but only srun's tasks have the step's count.
 */
const LAUNCHERS = [
  ['torchrun', 'RANK', 'WORLD_SIZE', 'LOCAL_RANK'],
  ['mpirun', 'OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE', 'OMPI_COMM_WORLD_LOCAL_RANK'],
  ['mpirun', 'PMI_RANK', 'PMI_SIZE', 'MPI_LOCALRANKID'],
  ['srun', 'SLURM_PROCID', 'SLURM_STEP_NUM_TASKS', 'SLURM_LOCALID'],
] as const;

export function wholeVariable(env: Variables, name: string, low: number, high: number): number {
  const value = /^\d+$/.test(env[name] ?? '') ? Number(env[name]) : NaN;
  if (value >= low && value <= high) return value;
  const expected = `a whole number from ${low} to ${high}`;
  throw badArgument('distributed.init', `the variable ${name}`, expected, env[name]);
}

export function rankInfoOf(env: Variables): RankInfo {
  const found = LAUNCHERS.find(([, rank, size]) => env[rank] && env[size]);
  if (!found) return { launcher: undefined, rank: 0, size: 1, localRank: 0, hasMpi: false };
  const [launcher, rankName, sizeName, localName] = found;
  const size = wholeVariable(env, sizeName, 1, 2 ** 20);
  const rank = wholeVariable(env, rankName, 0, size - 1);
  const local = [localName, 'SLURM_LOCALID'].find((name) => env[name]);
  return {
    launcher,
    rank,
    size,
    localRank: local ? wholeVariable(env, local, 0, size - 1) : rank,
    hasMpi: launcher === 'mpirun' || (launcher === 'srun' && env.PMIX_RANK !== undefined),
  };
}
