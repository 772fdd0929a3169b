// The rendezvous where rank 0 listens. Each other rank sends it the line "RANK of SIZE in JOB", and gets
// the Outcome back.
import { lookup } from 'node:dns/promises';
import { connect, createServer, isIP, type Socket } from 'node:net';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';

export interface Rendezvous {
  readonly host: string;
  readonly port: number;
  readonly rank: number;
  readonly size: number;
  /** In seconds. */
  readonly timeout: number;
  readonly id: string;
  /** Tells this job's ranks from another's. */
  readonly job: string;
  readonly hasStore: boolean;
}

export type Outcome = { readonly id: string } | { readonly failure: string };

const LONGEST_LINE = 64;
export const RETRY_MILLISECONDS = 100;

export function absentRanks({ size, timeout }: Rendezvous, arrived: ReadonlySet<number>): Outcome {
  const absent = [...Array(size).keys()].filter((rank) => !arrived.has(rank));
  const names = absent.slice(0, 8).join(', ') + (absent.length > 8 ? ' and more' : '');
  return { failure: `rank ${names} did not arrive within ${timeout} s` };
}

/**
 * Debian and Ubuntu resolve a machine's own name to 127.0.1.1, where no other machine can reach it. Rank 0
 * then listens on every address, since it cannot know which one the others resolve the name to.
 */
async function addressFor(host: string): Promise<string | undefined> {
  if (isIP(host) || host === 'localhost') return host;
  const { address } = await lookup(host).catch(() => ({ address: host }));
  return address.startsWith('127.') || address === '::1' ? undefined : address;
}

export async function listenForRanks(request: Rendezvous): Promise<Outcome> {
  const { port, size, timeout, id, job } = request;
  const host = await addressFor(request.host);
  const clients = new Map<number, Socket>();
  const outcome = await new Promise<Outcome>((resolve) => {
    const answer = (socket: Socket, line: string): void => {
      const [, given, world, clientJob] = /^(\d+) of (\d+) in (\w+)\n$/.exec(line) ?? [];
      const rank = Number(given);
      if (clientJob !== job || !(+world === size && rank > 0 && rank < size) || clients.has(rank)) {
        const failure =
          clientJob && clientJob !== job
            ? 'another job is using this port. Give each job its own MASTER_PORT'
            : `rank 0 of ${size} does not expect ${JSON.stringify(line.split(/ in |\n/)[0])}`;
        return void socket.end(JSON.stringify({ failure }));
      }
      clients.set(rank, socket);
      socket.on('close', () => clients.delete(rank));
      if (clients.size === size - 1) resolve({ id });
    };
    const server = createServer((socket) => {
      let heard = '';
      socket.on('error', () => socket.destroy());
      socket.on('data', function listen(bytes) {
        heard += bytes.toString('latin1', 0, LONGEST_LINE);
        if (heard.includes('\n') || heard.length >= LONGEST_LINE)
          answer(socket.off('data', listen), heard);
      });
    });
    server.on('error', ({ message }) => resolve({ failure: message }));
    server.listen({ host, port, backlog: size });
    setTimeout(
      () => resolve(absentRanks(request, new Set([0, ...clients.keys()]))),
      timeout * 1000,
    );
  });
  const tell = (client: Socket): Promise<void> =>
    new Promise((told) => client.end(JSON.stringify(outcome), told));
  await Promise.all([...clients.values()].map(tell));
  return outcome;
}

export async function connectToRank0({
  host,
  port,
  rank,
  size,
  timeout,
  job,
}: Rendezvous): Promise<Outcome> {
  const signal = AbortSignal.timeout(Math.ceil(timeout * 1000));
  let obstacle = 'not all ranks came';
  while (!signal.aborted) {
    try {
      const socket = connect({ host, port, signal });
      socket.write(`${rank} of ${size} in ${job}\n`);
      const reply = JSON.parse(await text(socket)) as Partial<Record<'id' | 'failure', unknown>>;
      if (typeof reply.id === 'string') return { id: reply.id };
      return { failure: String(reply.failure) };
    } catch (error) {
      // Rank 0 may yet have to start.
      obstacle = signal.aborted ? 'not all ranks came' : (error as Error).message;
      await sleep(RETRY_MILLISECONDS);
    }
  }
  return { failure: `rank 0 gave no answer within ${timeout} s (${obstacle})` };
}
