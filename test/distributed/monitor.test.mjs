// The monitor alone, as under torchrun or srun, where no launcher reports a rank's end.
import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { connect } from 'node:net';
import { Monitor } from '../../dist/backend/world/monitor.js';
import { ROOT } from '../support/process.mjs';

describe("the ranks' monitor", () => {
  const address = { host: '127.0.0.1', port: 0, token: 'secret' };
  const children = [];
  afterEach(() => children.splice(0).forEach((child) => child.kill('SIGKILL')));

  /** A rank that is blocked for ever, as in a collective. */
  async function blockedRank(rank, port, collectives = 0) {
    const script = `const { Monitor } = require('./dist/backend/world/monitor.js');
      const monitor = new Monitor(${rank}, 3, ${JSON.stringify({ ...address, port })});
      for (let i = 0; i < ${collectives}; i++) monitor.countCollective();
      require('node:fs').writeSync(1, String(monitor.connectedPort()));
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);`;
    const child = spawn(process.execPath, ['-e', script], { cwd: ROOT });
    children.push(child);
    return { child, port: Number(await once(child.stdout, 'data')) };
  }

  /** This process is rank 2. */
  async function job(counts = [0, 0]) {
    const first = await blockedRank(0, 0, counts[0]);
    const second = await blockedRank(1, first.port, counts[1]);
    const monitor = new Monitor(2, 3, { ...address, port: first.port });
    assert.equal(monitor.connectedPort(), first.port);
    return { monitor, port: first.port, ranks: [first.child, second.child] };
  }

  for (const rank of [0, 1]) {
    it(`names rank ${rank} once it is killed`, async () => {
      const { monitor, ranks } = await job();
      ranks[rank].kill('SIGKILL');
      await once(ranks[rank], 'exit');
      assert.match(monitor.diagnose(), new RegExp(`^Rank ${rank} .*has ended$`));
    });
  }

  it('names the rank that is behind, and takes no word from another job', async () => {
    const { monitor, port, ranks } = await job([2, 1]);
    await once(
      connect(port, address.host)
        .on('error', () => {})
        .resume()
        .end('other 1\nask\n'),
      'close',
    );
    [0, 1].forEach(() => monitor.countCollective());
    const pattern = `^Rank 1 \\(process ${ranks[1].pid} on .*\\) fell behind, having started 1 .* 2$`;
    assert.match(monitor.diagnose(), new RegExp(pattern));
  });

  it('says so where it could not reach rank 0', () => {
    const monitor = new Monitor(1, 2, { ...address, port: -1 });
    assert.equal(monitor.connectedPort(), -1);
    assert.match(monitor.diagnose(), /has no connection to rank 0/);
  });
});
