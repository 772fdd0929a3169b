// Without MPI, how NCCL's id gets from rank 0 to the others. Nothing else travels this way.
import { spawnSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { join } from 'node:path';
import { badArgument, FlashtraceError } from '../errors';
import { wholeVariable, type RankInfo } from './launcher';
import type { Rendezvous, Outcome } from './tcp-rendezvous';

/** Each is the same for all ranks of a job. A restart keeps torchrun's store, and so counts as a new job. */
const JOB_VARIABLES = [
  'TORCHELASTIC_RUN_ID',
  'TORCHELASTIC_RESTART_COUNT',
  'SLURM_JOB_ID',
  'SLURM_STEP_ID',
  'FLASHTRACE_JOB',
];

/** Gives every rank the `id` that rank 0 passed, once all have come. */
export function rendezvous(
  { rank, size }: Pick<RankInfo, 'rank' | 'size'>,
  timeout: number,
  id: Uint8Array,
): Uint8Array {
  const { env } = process;
  const host = env.MASTER_ADDR;
  if (!host) {
    const expected = 'the address of rank 0, since there is no MPI';
    throw badArgument('distributed.init', 'the variable MASTER_ADDR', expected, host);
  }
  const port = wholeVariable({ MASTER_PORT: '29500', ...env }, 'MASTER_PORT', 1, 65535);
  const names = JSON.stringify(JOB_VARIABLES.map((name) => env[name]));
  const request: Rendezvous = {
    ...{ host, port, rank, size, timeout, id: Buffer.from(id).toString('hex') },
    job: createHash('sha256').update(names).digest('hex').slice(0, 16),
    hasStore: env.TORCHELASTIC_USE_AGENT_STORE === 'True',
  };

  // Node's sockets are asynchronous and `init` is not, so another process does the waiting.
  const { stdout, stderr, status, error } = spawnSync(
    process.execPath,
    [join(__dirname, 'rendezvous-process.js')],
    { input: JSON.stringify(request), encoding: 'utf8', env: { ...env, NODE_OPTIONS: '' } },
  );
  const outcome: Outcome =
    status === 0 ? (JSON.parse(stdout) as Outcome) : { failure: error?.message ?? stderr };
  if ('id' in outcome) return Buffer.from(outcome.id, 'hex');
  const message = `the rendezvous on ${host}:${port} failed: ${outcome.failure}`;
  throw new FlashtraceError('DISTRIBUTED', message);
}
