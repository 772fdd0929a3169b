// The thread behind a Monitor. Every rank's is a client of rank 0's, which is also the server. They send
// lines of text:
//   client  "TOKEN NAME" first, then "ask" after a failure, and "count N" when it is asked
//   server  "welcome", then "count" to ask for that, and "diagnosis TEXT"
import { once } from 'node:events';
import { connect, createServer, type AddressInfo, type Socket } from 'node:net';
import { hostname } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { parentPort, workerData } from 'node:worker_threads';
import { COLLECTIVES_STARTED, PORT, TEXT_LENGTH, type MonitorData } from './monitor';

const { rank, size, host, port, token, words, text } = workerData as MonitorData;

const LONGEST_LINE = 4096;
const POLL_MILLISECONDS = 2000;
const MOST_NAMED = 4;

function onLines(socket: Socket, handle: (word: string, rest: string) => void): void {
  let pending = '';
  socket.setNoDelay().setEncoding('utf8');
  socket.on('error', () => socket.destroy());
  socket.on('data', (data: string) => {
    const lines = (pending + data).split('\n');
    pending = lines.pop() as string;
    if (pending.length > LONGEST_LINE) socket.destroy();
    for (const [word, ...rest] of lines.map((line) => line.split(' ')))
      handle(word, rest.join(' '));
  });
}

interface Peer {
  /** Its rank, process and machine. */
  readonly name: string;
  readonly socket: Socket;
  count?: number;
}

function named(peers: readonly Peer[]): string {
  const names = peers.slice(0, MOST_NAMED).map(({ name }) => name);
  const more = peers.length - names.length;
  return `${peers.length > 1 ? 'Ranks' : 'Rank'} ${names.join(', ')}${more ? ` and ${more} more` : ''}`;
}

/** `ended` is in the order of their ends, and the later ones may have failed because of the first. */
async function diagnosisOf(peers: readonly Peer[], ended: readonly Peer[]): Promise<string> {
  for (const { socket } of peers) socket.write('count\n');
  const silent = (): Peer[] => peers.filter(({ count }) => count === undefined);
  const deadline = performance.now() + POLL_MILLISECONDS;
  while (ended.length === 0 && silent().length > 0 && performance.now() < deadline) await sleep(20);

  if (ended.length > 0) return `${named(ended.slice(0, 1))} has ended`;
  if (silent().length > 0) return `${named(silent())} did not answer`;
  const counts = peers.map(({ count }) => count as number).sort((a, b) => a - b);
  const [least, most] = [counts[0], counts[counts.length - 1]];
  const behind = peers.filter(({ count }) => count === least);
  if (least < most)
    return `${named(behind)} fell behind, having started ${least} collectives where another has started ${most}`;
  return `${peers.length} of the ${size} ranks answer, and each has started ${least} collectives`;
}

/** Gives the port. */
async function serve(): Promise<number> {
  const [peers, ended] = [new Array<Peer>(), new Array<Peer>()];
  let diagnosis: Promise<void> | undefined;
  const tellAll = (found: string): void =>
    peers.forEach(({ socket }) => socket.write(`diagnosis ${found}\n`));
  const server = createServer((socket) => {
    let peer: Peer | undefined;
    onLines(socket, (word, rest) => {
      if (peer && word === 'count') peer.count = Number(rest);
      else if (peer) diagnosis ??= diagnosisOf(peers, ended).then(tellAll);
      else if (word !== token) socket.destroy();
      else {
        peers.push((peer = { name: rest, socket }));
        socket.write('welcome\n');
      }
    });
    socket.on('close', () => peer && ended.push(peer));
  });
  await once(server.listen({ host, port, backlog: size }), 'listening');
  return (server.address() as AddressInfo).port;
}

function publish(place: number, value: number): void {
  Atomics.compareExchange(words, place, 0, value);
  Atomics.notify(words, place);
}

/** The first one stands. */
function conclude(diagnosis: string): void {
  if (Atomics.load(words, TEXT_LENGTH) > 0) return;
  publish(TEXT_LENGTH, new TextEncoder().encodeInto(diagnosis, text).written);
}

async function run(): Promise<void> {
  const address = rank === 0 ? { host: host ?? 'localhost', port: await serve() } : { host, port };
  const socket = connect(address);
  await once(socket, 'connect', { signal: AbortSignal.timeout(10_000) });
  socket.write(`${token} ${rank} (process ${process.pid} on ${hostname()})\n`);
  parentPort?.on('message', () => socket.write('ask\n'));
  onLines(socket, (word, rest) => {
    if (word === 'welcome') publish(PORT, address.port);
    else if (word === 'count') socket.write(`count ${Atomics.load(words, COLLECTIVES_STARTED)}\n`);
    else conclude(rest);
  });
  await new Promise((closed) => socket.on('close', closed));
  if (Atomics.load(words, PORT) === 0) throw new Error('it refused the connection');
  conclude('Rank 0 has ended');
}

// Training needs none of this, so a failure here is reported only with one of a collective.
run().catch((error: Error) => {
  conclude(`Which rank is unknown, since this one has no connection to rank 0 (${error.message})`);
  publish(PORT, -1);
});
