import assert from 'node:assert/strict';
import { mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import { MAIN, succeeds, TEXT, TINY } from '../cli/support.mjs';
import { runNode } from '../support/process.mjs';
import { assertClose, attempt, mpirun, onRanks, withMpi, WITHIN_1E_5 } from '../support/ranks.mjs';
import { train, transformer, weightsOf } from './jobs/training.mjs';

withMpi('a job of several ranks', () => {
  let folder;
  beforeEach(() => (folder = mkdtempSync(join(tmpdir(), 'flashtrace-'))));
  afterEach(() => rmSync(folder, { recursive: true }));

  it('saves on 4 ranks what 2 ranks, and a process with no mesh, go on from', async () => {
    const [path, other] = ['sharded', 'alone'].map((name) => join(folder, name));
    const [alone] = onRanks(1, 'state.resume', { to: other, steps: 6, sharded: false });
    const savers = onRanks(4, 'state.resume', { to: path, steps: 3 });
    for (const [size, sharded] of [
      [2, true],
      [1, false],
    ]) {
      const [{ losses, weights }] = onRanks(size, 'state.resume', {
        from: path,
        steps: 3,
        sharded,
      });
      assertClose([...savers[0].losses, ...losses], alone.losses);
      assertClose(weights, alone.weights);
    }

    const { model } = (await ft.readCheckpoint(path)).states;
    const saved = await ft.load(`${path}.index.json`);
    assert.deepEqual(Object.keys(saved).sort(), Object.keys(model).sort());
    for (const name in model) assert.deepEqual(saved[name].toArray(), model[name].toArray());
    assert.deepEqual(
      savers.map(({ unwritable }) => unwritable),
      ['BAD_FILE', 'DISTRIBUTED', 'DISTRIBUTED', 'DISTRIBUTED'],
    );
  });

  it('saves a file for each of 4 ranks, which another mesh and one process go on from', async () => {
    const path = join(folder, 'run.json');
    const savers = onRanks(4, 'state.saveByRank', path);
    const { losses: before, weights: saved } = savers[0];
    const alone = train('batch', 'cpu', {});
    for (const [size, sharded] of [
      [2, true],
      [1, false],
    ]) {
      const [{ losses, weights }] = onRanks(size, 'state.resume', {
        from: path,
        steps: 7,
        sharded,
      });
      assertClose([...before, ...losses], alone.losses, 'a loss', WITHIN_1E_5);
      assertClose(weights, alone.weights);
    }

    // The saves that failed have left the third whole, and nothing else.
    assert.match(savers[0].noFolder, /cannot be written/);
    assert.match(savers[3].noFolder, /rank 0 could not write/);
    assert.match(savers[2].changed, /changed while it was being saved/);
    assert.match(savers[1].changed, /rank 2 could not write its file/);
    const files = readdirSync(folder).filter((name) => name !== 'run.json');
    assert.equal(files.length, 4);
    const { states, data } = await ft.readCheckpoint(path);
    const { model } = transformer('cpu');
    model.loadStateDict(states.model);
    assert.deepEqual([data, weightsOf(model)], [3, saved]);

    const last = join(folder, files.sort()[3]);
    const shards = await ft.load(last);
    assert.deepEqual(shards['model.blocks.0.query.weight'].shape, [16, 16]);
    await assert.rejects(ft.load(path), /a file for each rank. Read it with readCheckpoint/);
    await assert.rejects(ft.readCheckpoint(last), /is one rank's file/);
    writeFileSync(path, JSON.stringify({ 'flashtrace.rank_files': files.slice(0, 3) }));
    await assert.rejects(ft.readCheckpoint(path), /shards do not fill 'model\./);
  });

  it('takes overlapping saves in turn, and refuses other collectives meanwhile', () => {
    const results = onRanks(2, 'state.overlap', join(folder, 'file'));
    assert.match(results[0].refusal, /still in save\(\)/);
    for (const { values } of results)
      assert.deepEqual(
        values,
        [3, 4].map((value) => new Array(4).fill(value)),
      );
  });

  it("refuses to start once the ranks' weights differ", () => {
    for (const message of onRanks(2, 'state.initLate', null))
      assert.match(message, /already drawn/);
    const [first, second] = onRanks(2, 'state.initLate', 5);
    assert.deepEqual([first.length, first], [2, second]);
  });

  for (const compiled of [false, true]) {
    it(`holds at most 35% of one process's state under fullyShard on 4 ranks, ${compiled ? 'compiled' : 'eager'}`, () => {
      const [alone] = onRanks(1, 'state.memory', { compiled });
      assert.ok(alone.held > 4 * 4 * 8 * 256 * 256);
      for (const { held, peak } of onRanks(4, 'state.memory', { sharded: true, compiled })) {
        assert.ok(held <= 0.35 * alone.held, `${held} of ${alone.held}`);
        // Gathered weights that lived until the backward pass would add a quarter of the state.
        assert.ok(peak <= 0.45 * alone.peak, `${peak} of ${alone.peak}`);
      }
    });
  }

  for (const [fate, timeout, pattern] of [
    ['killed', 60, /rank 1 [^]*signal 9/],
    [
      'stuck',
      8,
      /gave up after 8 s of waiting for a collective.* Rank 1 \(process \d+ on \S+\) fell behind/,
    ],
    [
      'absent',
      1,
      /gave up after 1 s of waiting for the other ranks to start.* Rank 1 has not called distributed.init/,
    ],
  ]) {
    it(`ends with an error, and a whole checkpoint, when a rank is ${fate}`, async () => {
      const env = { FLASHTRACE_TIMEOUT: String(timeout) };
      const { status, stderr, results } = attempt(2, 'state.fail', [folder, fate], env);
      assert.ok(status > 0, stderr);
      assert.match(stderr, pattern);
      assert.deepEqual(results, []);
      const survivor = Number(readFileSync(join(folder, 'pid-0'), 'utf8'));
      assert.throws(() => process.kill(survivor, 0), { code: 'ESRCH' });
      if (fate !== 'absent')
        assert.equal((await ft.readCheckpoint(join(folder, 'checkpoint'))).data, 1);
    });
  }

  it('runs the example', () => {
    const { status, stdout, stderr } = mpirun(2, ['examples/sharded.mjs']);
    assert.equal(status, 0, stderr);
    const [ranks, alone] = [stdout, runNode(['examples/sharded.mjs']).stdout].map((printed) =>
      printed.match(/\d\.\d+/g).map(Number),
    );
    assert.ok(ranks.length === 5 && ranks[4] < ranks[0], stdout);
    // The last printed digit may round either way.
    ranks.forEach((loss, i) => assert.ok(Math.abs(loss - alone[i]) < 1.5e-4, stdout));
  });

  it('runs flashtrace train, which reports once and learns what one process does', async () => {
    const [text, ...paths] = ['text.txt', 'alone', 'ranks'].map((name) => join(folder, name));
    writeFileSync(text, TEXT);
    const flags = [
      'train',
      text,
      ...TINY,
      ...'--device cpu --steps 20 --dropout 0.1 --sample 5'.split(' '),
    ];
    succeeds([...flags, '--save', paths[0]]);
    const { status, stdout, stderr } = mpirun(2, [MAIN, ...flags, '--save', paths[1]]);
    assert.equal(status, 0, stderr);
    for (const line of [/^Ranks +2, through MPI$/gm, /20 replays of 1 graph/g, /^Validation/gm])
      assert.equal(stdout.match(line).length, 1);
    const [alone, ranks] = await Promise.all(paths.map((path) => ft.readCheckpoint(path)));
    assertClose(ranks.states.progress.losses.dataSync(), alone.states.progress.losses.dataSync());

    const refused = mpirun(2, [MAIN, ...flags, '--batch', '3']);
    assert.match(refused.stderr, /--batch must be a multiple of the 2 ranks, but got 3/);
  });
});
