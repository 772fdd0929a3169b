import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { on, once } from 'node:events';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { setTimeout as delay } from 'node:timers/promises';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { fixturePath } from '../support/fixtures.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { fails, MAIN, succeeds, TEXT, TINY } from './support.mjs';

const validationLoss = (report) => Number(/^Validation loss (.*)$/m.exec(report)[1]);

function folderWithText() {
  const at = scratchFolder();
  beforeEach(() => writeFileSync(at('text.txt'), TEXT));
  return at;
}

/** Sends `signal` once `ready` has resolved, and gives the exit code and all that was printed. */
async function stopped(args, cwd, signal, ready) {
  const child = spawn(process.execPath, [MAIN, 'train', 'text.txt', ...TINY, ...args], { cwd });
  const closed = once(child, 'close');
  let printed = '';
  for (const stream of [child.stdout, child.stderr]) stream.on('data', (text) => (printed += text));
  while (child.exitCode === null && !ready(printed)) await delay(2);
  child.kill(signal);
  return { status: (await closed)[0], printed };
}

async function printing(stream, pattern) {
  for await (const [text] of on(stream, 'data')) if (pattern.test(text)) return;
}

onEachDevice('flashtrace train, stopped and resumed', (device) => {
  const at = folderWithText();

  it('saves on Ctrl-C, and ends with the very file that an unbroken run does', async () => {
    const flags = `--device ${device} --steps 3000 --dropout 0.1 --sample 20 --deterministic`.split(
      ' ',
    );
    const unbroken = succeeds([
      'train',
      at('text.txt'),
      ...TINY,
      ...flags,
      '--save',
      at('unbroken'),
    ]);

    const { status, printed } = await stopped(flags, at(), 'SIGINT', (text) => /^step/m.test(text));
    assert.equal(status, 130, printed);
    const [, step, path] = /Stopped after step (\d+)\. Go on with --resume (.*)/.exec(printed);
    assert.ok(step < 3000 && path.endsWith(`flashtrace-step-${step}.safetensors`), printed);

    const resumed = succeeds(['train', '--device', device, '--resume', path, '--save', path]);
    assert.ok(readFileSync(path).equals(readFileSync(at('unbroken'))));
    const ending = (report) => report.slice(report.indexOf('Validation loss'));
    assert.equal(ending(resumed), ending(unbroken));
  });

  it('goes on from a checkpoint of format 1', () => {
    const args = [
      'train',
      at('text.txt'),
      '--device',
      device,
      '--resume',
      fixturePath('checkpoints/v1-train.safetensors'),
    ];
    const report = succeeds([...args, '--steps', '310']);
    assert.match(
      report,
      /^Resume .*after step 300\nModel +1 layers, 1 heads, width 8[^]*10 replays/m,
    );
    assert.doesNotMatch(report, /Not the text/);
    // Guessing would give ln 24 = 3.2.
    assert.ok(validationLoss(report) < 1, report);
  });
});

describe('flashtrace train, with checkpoints', () => {
  const at = folderWithText();
  const endless = ['--device', 'cpu', '--steps', '1e9', '--save', 'run', '--save-every', '5'];
  const hasSaved = () => readdirSync(at()).includes('run');

  it('saves on SIGTERM', async () => {
    const { status, printed } = await stopped(endless, at(), 'SIGTERM', hasSaved);
    assert.equal(status, 143, printed);
    assert.match(
      printed,
      new RegExp(`Stopped after step ${(await ft.readCheckpoint(at('run'))).data.step}\\.`),
    );
  });

  it('turns its event loop amid a long step, and quits on a second Ctrl-C', async () => {
    // The main thread answers each byte of its input. No step of this size ends before the test does.
    writeFileSync(
      at('echo.cjs'),
      `if (require('node:worker_threads').isMainThread) process.stdin.on('data', () => console.log('turned'));`,
    );
    const large = '--device cpu --layers 8 --heads 4 --width 512 --context 1024 --batch 8'.split(
      ' ',
    );
    const child = spawn(
      process.execPath,
      ['--require', at('echo.cjs'), MAIN, 'train', 'text.txt', ...large],
      {
        cwd: at(),
        timeout: 60_000,
        killSignal: 'SIGKILL',
        env: { ...process.env, FLASHTRACE_THREADS: '1', FLASHTRACE_SIMD: 'baseline' },
      },
    );
    const closed = once(child, 'close');
    try {
      await printing(child.stdout, /^Model/m);
      await delay(1000);
      const waits = [];
      for (let i = 0; i < 21; i++) {
        const start = performance.now();
        child.stdin.write('?');
        await printing(child.stdout, /turned/);
        waits.push(performance.now() - start);
      }
      // The median, since a busy machine delays any process now and then.
      assert.ok(waits.sort((a, b) => a - b)[10] < 100, `the waits were ${waits}`);
      child.kill('SIGINT');
      await printing(child.stderr, /Saving after this step/);
      await delay(1200);
      child.kill('SIGINT');
      assert.deepEqual(await closed, [null, 'SIGINT']);
    } finally {
      child.kill('SIGKILL');
    }
  });

  it('leaves a whole checkpoint when it is killed', async () => {
    await stopped(endless, at(), 'SIGKILL', hasSaved);
    const { data, states } = await ft.readCheckpoint(at('run'));
    assert.deepEqual([data.step % 5, states.optimizer['0.step'].item()], [0, data.step]);
  });

  it('names what stands in the way, before it trains', async () => {
    const resume = [
      'train',
      at('text.txt'),
      '--resume',
      fixturePath('checkpoints/v1-train.safetensors'),
    ];
    fails([...resume, '--width', '16'], 2, /--width must be 8, as in the checkpoint/);
    fails([...resume, '--steps', '9'], 2, /--steps must be at least the 300/);
    fails([...resume, '--save-every', '9'], 2, /--save-every needs --save/);
    fails([...resume, '--save', at('text.txt')], 1, /text\.txt exists already/);
    fails([...resume, '--save', at('no', 'run')], 1, /run cannot be written \(ENOENT/);
    fails(['train', '--resume', at('text.txt')], 1, /not a safetensors file/);
    fails(
      ['train', '--resume', fixturePath('checkpoints/v1.safetensors')],
      1,
      /not one that flashtrace train wrote/,
    );
    writeFileSync(at('text.txt'), `${TEXT}Z`);
    fails(resume, 1, /characters that the checkpoint's model lacks: \[ 'Z' \]/);
    writeFileSync(at('text.txt'), `${TEXT}the`);
    assert.match(succeeds(resume), /Not the text that the checkpoint was trained on/);
  });
});
