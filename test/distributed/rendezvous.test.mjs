import assert from 'node:assert/strict';
import { execFile } from 'node:child_process';
import { connect } from 'node:net';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import { freePort } from '../support/ports.mjs';
import { ROOT } from '../support/process.mjs';
import { torchStore } from '../support/torch-store.mjs';

describe('the rendezvous', () => {
  const host = '127.0.0.1';
  let port;
  beforeEach(async () => {
    port = await freePort();
  });

  /** What a rank ends with: the id, or the message of its error. */
  async function meet(rank, size, timeout, variables = {}) {
    const source = `try {
      const { rendezvous } = require('./dist/backend/world/rendezvous');
      console.log(rendezvous({ rank: ${rank}, size: ${size} }, ${timeout}, Uint8Array.of(7, ${rank})).join());
    } catch (error) { console.log(error.code, error.message); }`;
    const env = { ...process.env, MASTER_ADDR: host, MASTER_PORT: String(port), ...variables };
    return (await promisify(execFile)(process.execPath, ['-e', source], { cwd: ROOT, env })).stdout;
  }

  const ask = (address, line) => text(connect(port, address).end(line));

  it("gives every rank rank 0's id, listens on its one address, and outlasts strangers", async () => {
    const early = [meet(1, 3, 60), meet(0, 3, 60)];
    let reply;
    while (!(reply = await ask(host, 'GET / HTTP/1.1\n').catch(() => undefined))) await sleep(50);
    assert.match(reply, /does not expect/);
    if (process.platform === 'linux')
      await assert.rejects(ask('127.0.0.2', ''), { code: 'ECONNREFUSED' });
    assert.match(await meet(2, 4, 60), /^DISTRIBUTED .* rank 0 of 3 does not expect "2 of 4"/);
    assert.deepEqual(await Promise.all([...early, meet(2, 3, 60)]), Array(3).fill('7,0\n'));
  });

  it('names the ranks that never arrive', async () => {
    assert.match(await meet(0, 3, 0.2), /^DISTRIBUTED .* rank 1, 2 did not arrive within 0.2 s/);
    assert.match(await meet(1, 3, 0.2), /^DISTRIBUTED .* rank 0 gave no answer within 0.2 s/);
  });

  it('turns away a rank of another job', async () => {
    const [mine, other] = ['41', '42'].map((id) => ({ SLURM_JOB_ID: id }));
    const first = meet(0, 2, 60, mine);
    assert.match(await meet(1, 2, 60, other), /^DISTRIBUTED .* another job is using this port/);
    assert.deepEqual(await Promise.all([first, meet(1, 2, 60, mine)]), ['7,0\n', '7,0\n']);
  });

  it("is reached at another address where rank 0's name resolves to loopback", async function () {
    if (process.platform !== 'linux') return this.skip();
    // The resolver takes this name for 127.0.1.1, as it takes a Debian machine's own.
    const ranks = [meet(0, 2, 20, { MASTER_ADDR: '127.257' }), meet(1, 2, 20)];
    assert.deepEqual(await Promise.all(ranks), ['7,0\n', '7,0\n']);
  });

  describe('under torchrun', () => {
    const TORCHRUN = { TORCHELASTIC_USE_AGENT_STORE: 'True', TORCHELASTIC_RESTART_COUNT: '0' };

    it('goes through its store, afresh after a restart, and names a rank that is absent', async () => {
      const store = await torchStore(port, host);
      try {
        const all = await Promise.all([2, 0, 1].map((rank) => meet(rank, 3, 60, TORCHRUN)));
        assert.deepEqual(all, Array(3).fill('7,0\n'));
        const restarted = { ...TORCHRUN, TORCHELASTIC_RESTART_COUNT: '1' };
        assert.match(await meet(1, 3, 0.2, restarted), /rank 0, 2 did not arrive within 0.2 s/);
      } finally {
        store.close();
      }
      assert.match(
        await meet(0, 3, 1, TORCHRUN),
        /^DISTRIBUTED .* torchrun's store gave no answer/,
      );
    });

    const { FLASHTRACE_PYTHON } = process.env;
    (FLASHTRACE_PYTHON ? it : it.skip)('serves two real jobs on neighbouring ports', async () => {
      const source = `const { RANK } = process.env;
        const { rendezvous } = require('./dist/backend/world/rendezvous');
        console.log(rendezvous({ rank: +RANK, size: 3 }, 60, Uint8Array.of(process.argv[1], RANK)).join());`;
      const job = async (number) => {
        const flags = ['--nproc-per-node=3', `--master-port=${port + number}`, '--no-python'];
        const args = [
          '-m',
          'torch.distributed.run',
          ...flags,
          process.execPath,
          '-e',
          source,
          number,
        ];
        return (await promisify(execFile)(FLASHTRACE_PYTHON, args, { cwd: ROOT })).stdout;
      };
      assert.deepEqual(await Promise.all([0, 1].map(job)), ['0,0\n'.repeat(3), '1,0\n'.repeat(3)]);
    });
  });
});
