// Without MPI, how NCCL's id gets from rank 0 to the others. Nothing else travels this way.
import { spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { badArgument, FlashtraceError } from '../errors';
import { wholeVariable, type Seat } from './launcher';
import type { Meeting, Outcome } from './meeting';

/** Gives every rank the `id` that rank 0 passed, once all have come. */
export function rendezvous(
  { rank, size }: Pick<Seat, 'rank' | 'size'>,
  timeout: number,
  id: Uint8Array,
): Uint8Array {
  const { env } = process;
  const host = env.MASTER_ADDR;
  if (!host) {
    const expected = 'the address of rank 0, since there is no MPI';
    throw badArgument('distributed.init', 'the variable MASTER_ADDR', expected, host);
  }
  // torchrun's own store listens on MASTER_PORT.
  const skipped = env.TORCHELASTIC_USE_AGENT_STORE === 'True' ? 1 : 0;
  const port = wholeVariable({ MASTER_PORT: '29500', ...env }, 'MASTER_PORT', 1, 65534) + skipped;
  const meeting: Meeting = { host, port, rank, size, timeout, id: Buffer.from(id).toString('hex') };

  // Node's sockets are asynchronous and `init` is not, so another process does the waiting.
  const { stdout, stderr, status, error } = spawnSync(
    process.execPath,
    [join(__dirname, 'meeting.js')],
    { input: JSON.stringify(meeting), encoding: 'utf8', env: { ...env, NODE_OPTIONS: '' } },
  );
  const outcome: Outcome =
    status === 0 ? (JSON.parse(stdout) as Outcome) : { failure: error?.message ?? stderr };
  if ('id' in outcome) return Buffer.from(outcome.id, 'hex');
  const message = `the rendezvous on ${host}:${port} failed: ${outcome.failure}`;
  throw new FlashtraceError('DISTRIBUTED', message);
}
