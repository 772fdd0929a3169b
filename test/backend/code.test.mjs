import assert from 'node:assert/strict';
import { execFile } from 'node:child_process';
import {
  existsSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  rmSync,
  truncateSync,
  utimesSync,
  writeFileSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { assertFails } from '../support/errors.mjs';
import { modulesOf, withCompiler } from '../support/fusion.mjs';
import { ROOT } from '../support/process.mjs';

const SCRIPT = `
  const { modulesOf, codeCounts } = require('./dist/backend/code.js');
  const [value, architecture, option] = process.argv.slice(1);
  // As in a release that gives the compiler one more option.
  const fs = require('node:fs'), { readFileSync } = fs;
  if (option) fs.readFileSync = (file, ...rest) => /compiler.cc$/.test(file) ? readFileSync(file) + option : readFileSync(file, ...rest);
  const text = 'extern "C" __global__ void fill(int* out) { *out = ' + value + '; }';
  const [{ image }] = modulesOf([{ name: 'fill.cu', text }], { backend: 'cuda', architecture });
  console.log(JSON.stringify({ ...codeCounts, image: Buffer.from(image).toString('base64') }));`;

withCompiler('the disk cache of compiled code', () => {
  let folder;
  beforeEach(() => (folder = mkdtempSync(join(tmpdir(), 'flashtrace-'))));
  afterEach(() => rmSync(folder, { recursive: true }));

  async function inNewProcess({
    value = 1,
    architecture = 'sm_90',
    option = '',
    cache = folder,
  } = {}) {
    const { stdout, stderr } = await promisify(execFile)(
      process.execPath,
      ['-e', SCRIPT, value, architecture, option],
      { cwd: ROOT, env: { ...process.env, FLASHTRACE_CACHE_DIR: cache } },
    );
    return { ...JSON.parse(stdout), stderr };
  }

  it('serves a later process, for the same source, chip and options only', async () => {
    const [first, second] = [await inNewProcess(), await inNewProcess()];
    assert.deepEqual([first.compiled, second.compiled, second.cached], [1, 0, 1]);
    assert.equal(second.image, first.image);
    for (const change of [{ value: 2 }, { architecture: 'sm_80' }, { option: 'fast' }])
      assert.equal((await inNewProcess(change)).compiled, 1);
  });

  it("replaces an entry that is empty, cut short, changed or another's", async () => {
    await inNewProcess({ value: 2 });
    const [otherName] = readdirSync(folder);
    const { image } = await inNewProcess();
    const file = join(
      folder,
      readdirSync(folder).find((name) => name !== otherName),
    );
    const whole = readFileSync(file);
    const other = readFileSync(join(folder, otherName));
    for (const damaged of ['', whole.subarray(0, 500), whole.with(900, ~whole[900]), other]) {
      writeFileSync(file, damaged);
      const run = await inNewProcess();
      assert.deepEqual([run.compiled, run.image, readFileSync(file)], [1, image, whole]);
    }
  });

  it('is left whole by processes that write one entry at once', async () => {
    const runs = await Promise.all([1, 2, 3, 4].map(() => inNewProcess()));
    const later = await inNewProcess();
    assert.deepEqual([later.cached, readdirSync(folder).length], [1, 1]);
    for (const { image, stderr } of runs) assert.deepEqual([image, stderr], [later.image, '']);
  });

  it("drops the least recently used entries past 1 GiB, and none of the user's files", async () => {
    await inNewProcess({ value: 2 });
    const [used] = readdirSync(folder);
    const [newer, older, own] = ['a'.repeat(64), 'b'.repeat(64), 'notes.txt'];
    for (const [age, name] of [newer, older, own, used].entries()) {
      const file = join(folder, name);
      if (name !== used) (writeFileSync(file, ''), truncateSync(file, 600 << 20));
      utimesSync(file, 1000 - age, 1000 - age);
    }
    await inNewProcess({ value: 2 });
    await inNewProcess({ value: 3 });
    const left = [used, newer, older, own].map((name) => existsSync(join(folder, name)));
    assert.deepEqual(left, [true, true, false, true]);
  });

  it('says so where it cannot be written, and the code still compiles', async () => {
    writeFileSync(join(folder, 'file'), '');
    const { compiled, stderr } = await inNewProcess({ cache: join(folder, 'file', 'below') });
    assert.equal(compiled, 1);
    assert.match(stderr, /cannot be kept.*FLASHTRACE_CACHE_DIR/);
  });
});

withCompiler('the run-time compiler', () => {
  const compile = (text, architecture) => () =>
    modulesOf([{ name: 'mine.cu', text }], { backend: 'cuda', architecture });

  it('gives its log for a bad source, and names a chip that it does not know', () => {
    assertFails(compile('\nnonsense', 'sm_90'), 'BAD_SOURCE', /mine\.cu\(2\)/);
    assertFails(compile('', 'sm_990'), 'MISSING_LIBRARY', /cannot compile for sm_990/);
  });
});
