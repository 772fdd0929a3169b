import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { NO_GPU, onEachDevice } from '../support/devices.mjs';
import { BRIEF, fails, MAIN, succeeds, TEXT, TINY } from './support.mjs';

describe('flashtrace train', () => {
  let folder;
  before(() => (folder = mkdtempSync(join(tmpdir(), 'flashtrace-'))));
  after(() => rmSync(folder, { recursive: true }));

  function file(content, name = 'text.txt') {
    writeFileSync(join(folder, name), content);
    return join(folder, name);
  }

  onEachDevice('on a short text', (device) => {
    it('learns it in one graph, and reports each part', () => {
      const report = succeeds([
        'train',
        file(TEXT),
        ...TINY,
        '--device',
        device,
        '--steps',
        '200',
        '--dropout',
        '0.05',
        '--sample',
        '100',
      ]);
      for (const part of [
        new RegExp(`^Device +${device}: .*, in ${device === 'cpu' ? 'float32' : 'bfloat16'}$`, 'm'),
        /^Text .*text\.txt: 1,480 characters, 24 distinct$/m,
        /^Model +1 layers, 1 heads, width 32, context 16: 13,664 parameters$/m,
        /^step 200\/200 +loss \d\.\d+ +[\d,]+ tokens\/s +0 s left$/m,
        /200 replays of 1 graph/,
        /^Training loss\n( +\d\.\d\d ┤[ •]*\n){10} +└─+\n +step 200$/m,
        /^Sample\n[^]*quick brown/m,
      ])
        assert.match(report, part);
      // Guessing would give ln 24 = 3.2.
      assert.ok(Number(/^Validation loss (.*)$/m.exec(report)[1]) < 0.3, report);
    });

    it('learns it in float8, at a width whose products are rounded', () => {
      const sizes = [
        '--layers',
        '1',
        '--heads',
        '4',
        '--width',
        '256',
        '--context',
        '16',
        '--batch',
        '16',
      ];
      const run = ['--device', device, '--dtype', 'float8_e4m3', '--steps', '100', '--sample', '9'];
      const report = succeeds(['train', file(TEXT), ...sizes, ...run]);
      assert.match(report, /^Device .* in float8_e4m3$/m);
      assert.ok(Number(/^Validation loss (.*)$/m.exec(report)[1]) < 0.3, report);
    });
  });

  it('trains on its own source by default, and says why it is not on a GPU', () => {
    const report = succeeds(['train', ...TINY, '--batch', '256', '--steps', '1', '--sample', '0'], {
      env: NO_GPU,
    });
    assert.match(
      report,
      /^Device +cpu.*\n +Not on a GPU: none was found\nText +flashtrace's docs and source/,
    );
    assert.doesNotMatch(report, /^Sample/m);
  });

  it('gives the same result with a byte-order mark, CRLF or decomposed accents', () => {
    const outcome = (text, ...flags) =>
      succeeds(['train', file(text), ...BRIEF, ...flags]).replace(
        /[\d,]+ tokens\/s.*|Trained in .*/g,
        '',
      );
    const expected = outcome(TEXT);
    assert.equal(outcome(`\uFEFF${TEXT.replaceAll('\n', '\r\n').normalize('NFD')}`), expected);
    assert.notEqual(outcome(TEXT, '--seed', '1'), expected);
  });

  it('finds a relative file from where npm start was typed', () => {
    file(TEXT);
    const env = { npm_lifecycle_event: 'start', INIT_CWD: folder };
    assert.match(succeeds(['train', 'text.txt', ...BRIEF], { env }), /1,480 characters/);
  });

  it('asks for exactly as much text as it needs', () => {
    const flags = [...BRIEF, '--context', '27'];
    fails(
      ['train', file('ab'.repeat(15)), ...flags],
      1,
      /has 30 characters, and a context of 27 needs 31\..*smaller --context/,
    );
    assert.match(succeeds(['train', file(`${'ab'.repeat(15)}c`), ...flags]), /Validation loss \d/);
  });

  it('ends quietly when its reader closes the pipe', async () => {
    const child = spawn(process.execPath, [MAIN, 'train', file(TEXT), ...BRIEF]);
    child.stdout.destroy();
    assert.deepEqual(await once(child, 'exit'), [0, null]);
  });

  it('prints its usage', () => {
    assert.match(succeeds(['train', '--help']), /^Usage: flashtrace train \[FILE\][^]*--steps N/);
  });

  for (const [args, pattern] of [
    ['', /a command is needed/],
    ['fit', /but got fit/],
    ['train --epochs 3', /--epochs/],
    ['train --steps', /--steps/],
    ['train --steps 1.5', /--steps must be a whole number/],
    ['train --dropout 1', /--dropout must be/],
    ['train --width 10 --heads 4', /--heads must be a divisor of --width/],
    ['train --device meta', /--device must be/],
    ['train --dtype int32', /--dtype must be/],
    ['train a.txt b.txt', /FILE must be one file/],
  ]) {
    it(`exits with 2 on "flashtrace ${args}"`, () =>
      fails(args.split(' ').filter(Boolean), 2, pattern));
  }

  for (const [title, path, pattern] of [
    ['a missing file', () => join(folder, 'absent.txt'), /absent\.txt cannot be read \(ENOENT/],
    ['a directory', () => folder, /cannot be read \(EISDIR/],
    ['an empty file', () => file(''), /text\.txt is empty/],
    ['UTF-16', () => file(Buffer.from(`\uFEFF${TEXT}`, 'utf16le')), /save it as UTF-8/],
    [
      'UTF-16 with no mark',
      () => file(Buffer.from('plain '.repeat(99), 'utf16le')),
      /NUL byte.*save it as UTF-8/,
    ],
    [
      'a binary file',
      () => file(Uint8Array.from({ length: 999 }, (_, i) => i * 37)),
      /not UTF-8 text/,
    ],
  ]) {
    it(`exits with 1 on ${title}`, () => fails(['train', path(), ...BRIEF], 1, pattern));
  }

  it('exits with 1 when the loss diverges or memory runs out', () => {
    fails(['train', file(TEXT), ...BRIEF, '--lr', '1e30'], 1, /smaller --lr/);
    fails(['train', file(TEXT), ...BRIEF, '--batch', '1e10'], 1, /out of memory.*smaller batch/);
  });
});
