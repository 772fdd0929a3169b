// A stand-in for the key-value store that torchrun runs, with the queries that the rendezvous makes.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { createServer } from 'node:net';

const word = (value) => Buffer.from(BigInt64Array.of(BigInt(value)).buffer);

async function serve(socket, values) {
  const read = async (count) => {
    for (let bytes; ; await once(socket, 'readable'))
      if ((bytes = socket.read(count))) return bytes;
  };
  const number = async () => Number((await read(8)).readBigInt64LE());
  const string = async () => (await read(await number())).toString();
  const queries = {
    1: async () => void values.set(await string(), await string()),
    async 3() {
      const value = values.get(await string());
      return Buffer.concat([word(value.length), Buffer.from(value)]);
    },
    async 4() {
      const [key, amount] = [await string(), await number()];
      return word(values.set(key, (values.get(key) ?? 0) + amount).get(key));
    },
    async 5() {
      assert.equal(await number(), 1);
      return Buffer.of(values.has(await string()) ? 0 : 1);
    },
  };
  assert.equal((await read(5)).toString('hex'), '00cef7853c');
  for (;;) socket.write((await queries[(await read(1))[0]]()) ?? '');
}

export async function torchStore(port, host) {
  const values = new Map();
  const server = createServer((socket) => serve(socket, values).catch(() => socket.destroy()));
  await once(server.listen(port, host), 'listening');
  return server;
}
