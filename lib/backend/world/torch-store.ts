// The rendezvous under torchrun, through the key-value store that it runs on MASTER_PORT. Every rank can
// reach that already, and it belongs to one job. The wire format is that of PyTorch 2.2 and later.
import { once } from 'node:events';
import { connect, type Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { absentRanks, RETRY_MILLISECONDS, type Rendezvous, type Outcome } from './tcp-rendezvous';

const [VALIDATE, SET, GET, ADD, CHECK] = [0, 1, 3, 4, 5];
const MAGIC = 0x3c85f7ce;

const word = (value: number): Buffer => Buffer.from(BigInt64Array.of(BigInt(value)).buffer);
const string = (text: string): Buffer[] => [word(Buffer.byteLength(text)), Buffer.from(text)];

class Store {
  constructor(
    private readonly socket: Socket,
    private readonly prefix: string,
    private readonly signal: AbortSignal,
  ) {
    this.send(VALIDATE, Buffer.from(Uint32Array.of(MAGIC).buffer));
  }

  set(key: string, value: string): void {
    this.send(SET, ...string(this.prefix + key), ...string(value));
  }

  async has(key: string): Promise<boolean> {
    this.send(CHECK, word(1), ...string(this.prefix + key));
    return (await this.read(1))[0] === 0;
  }

  async get(key: string): Promise<string> {
    this.send(GET, ...string(this.prefix + key));
    return (await this.read(Number((await this.read(8)).readBigInt64LE()))).toString();
  }

  async add(key: string, amount: number): Promise<number> {
    this.send(ADD, ...string(this.prefix + key), word(amount));
    return Number((await this.read(8)).readBigInt64LE());
  }

  private send(query: number, ...parts: Buffer[]): void {
    this.socket.write(Buffer.concat([Buffer.of(query), ...parts]));
  }

  private async read(count: number): Promise<Buffer> {
    for (;;) {
      const bytes = this.socket.read(count) as Buffer | null;
      if (bytes?.length === count) return bytes;
      if (bytes || this.socket.readableEnded) throw new Error('it closed the connection');
      await once(this.socket, 'readable', { signal: this.signal });
    }
  }
}

/** For a store that stops answering. */
const GRACE_SECONDS = 5;

export async function exchangeThroughStore(request: Rendezvous): Promise<Outcome> {
  const { host, port, rank, size, timeout, id, job } = request;
  const deadline = performance.now() + 1000 * timeout;
  const signal = AbortSignal.timeout(Math.ceil(1000 * (timeout + GRACE_SECONDS)));
  try {
    const socket = connect({ host, port, noDelay: true });
    await once(socket, 'connect', { signal });
    const store = new Store(socket, `/flashtrace/${job}/`, signal);
    if (rank === 0) store.set('id', id);
    store.set(`rank/${rank}`, 'arrived');
    for (
      let count = await store.add('count', 1);
      count < size;
      count = await store.add('count', 0)
    ) {
      if (performance.now() > deadline) {
        const arrived = new Set<number>();
        for (let each = 0; each < size; each++)
          if (await store.has(`rank/${each}`)) arrived.add(each);
        if (arrived.size < size) return absentRanks(request, arrived);
      }
      await sleep(RETRY_MILLISECONDS);
    }
    return { id: await store.get('id') };
  } catch (error) {
    return { failure: `torchrun's store gave no answer (${(error as Error).message})` };
  }
}
