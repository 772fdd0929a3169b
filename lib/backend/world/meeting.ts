// One rank's side of the rendezvous, as a program: it reads a Meeting and prints an Outcome.
// Each rank sends rank 0 the line "RANK of SIZE", and gets the Outcome back.
import { readFileSync } from 'node:fs';
import { connect, createServer, type Socket } from 'node:net';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';

export interface Meeting {
  readonly host: string;
  readonly port: number;
  readonly rank: number;
  readonly size: number;
  /** In seconds. */
  readonly timeout: number;
  readonly id: string;
}

export type Outcome = { readonly id: string } | { readonly failure: string };

const LONGEST_GREETING = 32;
const RETRY_MILLISECONDS = 100;

async function receive({ host, port, size, timeout, id }: Meeting): Promise<Outcome> {
  const guests = new Map<number, Socket>();
  const outcome = await new Promise<Outcome>((resolve) => {
    const greet = (socket: Socket, greeting: string): void => {
      const [, rank, world] = (/^(\d+) of (\d+)\n$/.exec(greeting) ?? []).map(Number);
      if (!(world === size && rank > 0 && rank < size) || guests.has(rank)) {
        const failure = `rank 0 of ${size} does not expect ${JSON.stringify(greeting.trim())}`;
        return void socket.end(JSON.stringify({ failure }));
      }
      guests.set(rank, socket);
      socket.on('close', () => guests.delete(rank));
      if (guests.size === size - 1) resolve({ id });
    };
    const server = createServer((socket) => {
      let heard = '';
      socket.on('error', () => socket.destroy());
      socket.on('data', function listen(bytes) {
        heard += bytes.toString('latin1', 0, LONGEST_GREETING);
        if (heard.includes('\n') || heard.length >= LONGEST_GREETING)
          greet(socket.off('data', listen), heard);
      });
    });
    server.on('error', ({ message }) => resolve({ failure: message }));
    server.listen({ host, port, backlog: size });
    setTimeout(() => {
      const absent = [...Array(size).keys()].filter((rank) => rank > 0 && !guests.has(rank));
      const names = absent.slice(0, 8).join(', ') + (absent.length > 8 ? ' and more' : '');
      resolve({ failure: `rank ${names} did not arrive within ${timeout} s` });
    }, timeout * 1000);
  });
  const tell = (guest: Socket): Promise<void> =>
    new Promise((told) => guest.end(JSON.stringify(outcome), told));
  await Promise.all([...guests.values()].map(tell));
  return outcome;
}

async function visit({ host, port, rank, size, timeout }: Meeting): Promise<Outcome> {
  const signal = AbortSignal.timeout(Math.ceil(timeout * 1000));
  let obstacle = 'not all ranks came';
  while (!signal.aborted) {
    try {
      const socket = connect({ host, port, signal });
      socket.write(`${rank} of ${size}\n`);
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

const meeting = JSON.parse(readFileSync(0, 'utf8')) as Meeting;
void (meeting.rank === 0 ? receive : visit)(meeting).then((outcome) =>
  process.stdout.write(JSON.stringify(outcome), () => process.exit()),
);
