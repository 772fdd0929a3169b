import assert from 'node:assert/strict';
import { MAIN, succeeds } from '../cli/support.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { copyModel, fixture, readJson } from '../support/models.mjs';
import { runNode } from '../support/process.mjs';
import { assertClose, mpirun, onRanks, withMpi } from '../support/ranks.mjs';
import { tune } from './jobs/finetune.mjs';

const lossesOf = ({ losses, heldOutLosses }) => [
  ...losses,
  ...heldOutLosses.map(({ loss }) => loss),
];

withMpi('under a launcher', () => {
  const at = scratchFolder();

  it('flashtrace test checks the collectives and sharded steps, and reports once', () => {
    const { status, stdout, stderr } = mpirun(3, [MAIN, 'test', '--device', 'cpu']);
    assert.equal(status, 0, stdout + stderr);
    for (const line of [/^3 ranks from mpirun, through MPI$/gm, /^ +rank 2: .*cpu/gm, /GB\/s/g])
      assert.equal(stdout.match(line)?.length, 1, stdout);
    assert.match(stdout, /ring attention +ok\n[^]*10 passed, 0 failed/);
  });

  it('flashtrace test names a rank whose collectives give wrong values', () => {
    const planted = ['--require', './test/distributed/jobs/wrong-sends.cjs'];
    const { status, stdout } = mpirun(2, [...planted, MAIN, 'test', '--device', 'cpu']);
    assert.equal(status, 1, stdout);
    assert.match(stdout, /^sendRecv +FAILED\n +rank 1: float32 element \d+ is 0, and not 1\n\w/m);
    assert.match(stdout, /ring attention +FAILED[^]*8 passed, 2 failed/);
  });

  it('finetune has the losses of one process, and stops all ranks for one of them', async () => {
    const ranks = onRanks(3, 'finetune.onAllRanks', at('out'));
    const alone = await tune('experts');
    for (const { experts, dpo } of ranks) {
      assertClose(lossesOf(experts), lossesOf(alone));
      assert.deepEqual([dpo.stopped, dpo.losses.length], [true, 2]);
    }
    assertClose(lossesOf(await tune('dpo', { output: at('out') })), lossesOf(await tune('dpo')));
  });

  it('flashtrace finetune reports once, and writes an adapter that loads', () => {
    const model = copyModel('llama-3', at('model'));
    const flags = '--lora 2 --steps 4 --lr 0.01 --device cpu'.split(' ');
    const command = (to) => [
      MAIN,
      'finetune',
      model,
      fixture('lora', 'chats.jsonl'),
      at(to),
      ...flags,
    ];
    const { status, stdout, stderr } = mpirun(2, command('ranks'));
    assert.equal(status, 0, stderr);
    for (const line of [/^Ranks +2, through MPI$/gm, /^Saved/gm, /^step 4\/4/gm])
      assert.equal((stdout + stderr).match(line).length, 1);
    assert.equal(runNode(command('alone')).status, 0);
    assertClose(...['ranks', 'alone'].map((to) => lossesOf(readJson(at(to, 'losses.json')))));
    succeeds(['generate', at('ranks'), 'the fox', '--raw', '--max-new-tokens', '1']);
  });
});
