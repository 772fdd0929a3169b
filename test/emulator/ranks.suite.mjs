// Jobs of several processes, each with an emulated GPU of its own, over the stand-in for RCCL.
import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { scratchFolder } from '../support/folder.mjs';
import { freePort } from '../support/ports.mjs';
import { ROOT } from '../support/process.mjs';
import { assertClose, WITHIN_1E_5 } from '../support/ranks.mjs';

describe('several emulated GPUs', () => {
  const at = scratchFolder();
  const children = [];
  afterEach(() => children.splice(0).forEach((child) => child.kill('SIGKILL')));

  /** Gives a promise of each rank's output. */
  async function start(size, job, { device = 'hip', timeout = 300, env: more } = {}) {
    const shared = {
      ...process.env,
      ...{ EMULATED_DEVICES: size, WORLD_SIZE: size, TMPDIR: at(), FLASHTRACE_TIMEOUT: timeout },
      ...{ MASTER_ADDR: '127.0.0.1', MASTER_PORT: await freePort(), FLASHTRACE_THREADS: 1 },
      FLASHTRACE_RCCL: join(ROOT, 'build-emulator', 'amd', 'libemulated-amd.so'),
    };
    return Array.from({ length: size }, async (_, rank) => {
      const env = { ...shared, ...more, RANK: rank, LOCAL_RANK: rank };
      const child = spawn(process.execPath, ['test/emulator/rank.mjs', job, device], {
        cwd: ROOT,
        env,
      });
      children.push(child);
      const [stdout, stderr] = await Promise.all([child.stdout, child.stderr].map(text));
      return { stdout, stderr };
    });
  }

  async function resultsOf(ranks) {
    return (await Promise.all(ranks)).map(({ stdout, stderr }) => {
      assert.ok(stdout, stderr);
      return JSON.parse(stdout);
    });
  }

  it("give one process's losses over 200 steps while addresses move, and a ring's gradients", async () => {
    const [alone] = await resultsOf(await start(1, 'training', { device: 'cpu' }));
    const [losses, gradients] = alone.result;
    assert.ok(losses[199] < losses[0] / 4);
    (await resultsOf(await start(4, 'training'))).forEach(({ world, result }, rank) => {
      assert.deepEqual([world.device, world.engine], [`hip:${rank}`, 'nccl']);
      assertClose(result[0], losses, 'a loss', WITHIN_1E_5);
      assertClose(result[1], gradients);
    });
  });

  it('ask about no event while a graph is being captured', async () => {
    const ranks = await start(2, 'capturing', { env: { EMULATED_CAPTURE_MS: 300 } });
    for (const { result } of await resultsOf(ranks))
      assert.deepEqual(result, new Array(5).fill(92));
  });

  for (const [job, title, pattern] of [
    [
      'killed',
      'name a rank that was killed',
      /after 10 s of waiting for a collective.* Rank 1 .* has ended/,
    ],
    [
      'unconnected',
      'time out while connecting',
      /after 10 s of connecting to the other ranks.* Rank 1 .* fell behind/,
    ],
    [
      'mismatched',
      'fail on calls that differ',
      /calls an all-reduce .* another calls an all-gather/,
    ],
  ]) {
    it(title, async () => {
      const [first] = await start(2, job, { timeout: 10 });
      assert.match((await first).stderr, pattern);
    });
  }
});
