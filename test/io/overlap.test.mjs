import assert from 'node:assert/strict';
import fs from 'node:fs';
import * as ft from 'flashtrace';
import { failure } from '../support/errors.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { inChild, runNode } from '../support/process.mjs';
import { loadVersion, saveVersion } from './versions.mjs';

const [WHOLE, INDEX] = ['model.safetensors', 'model.safetensors.index.json'];

for (const [name, files] of [
  [WHOLE, 1],
  [INDEX, 4],
]) {
  describe(`saves to ${name}`, () => {
    const at = scratchFolder();
    const save = (version, size) => saveVersion({ path: at(name), version, size });

    it('leave the later of two, however slow the earlier is', async () => {
      await Promise.all([save(1, 1e6), save(2)]);
      assert.deepEqual([await loadVersion(at(name)), fs.readdirSync(at()).length], [2, files]);
    });

    it("give way to another process's later save", async () => {
      const earlier = save(1);
      inChild(
        (ft, path) =>
          ft.save(path, Object.fromEntries([...'abc'].map((key) => [key, ft.full([1], 2)]))),
        [at(name)],
      );
      await earlier;
      assert.equal(await loadVersion(at(name)), 2);
    });

    it('keep the earlier where the later fails', async () => {
      const [earlier, changing] = [save(1, 1e6), ft.ones([1])];
      const later = ft.save(at(name), { changing });
      changing.fill_(2);
      await assert.rejects(later, failure('INVALID_ARGUMENT', /changed while/));
      await earlier;
      assert.deepEqual([await loadVersion(at(name)), fs.readdirSync(at()).length], [1, files]);
    });

    it('do not disturb a load that has begun', async () => {
      await save(1);
      let hasSaved = false;
      const program = `require('flashtrace').save(${JSON.stringify(at(name))}, {})`;
      const filter = () => (hasSaved ||= runNode(['-e', program]).status === 0);
      assert.deepEqual(Object.keys(await ft.load(at(name), { filter })), [...'abc']);
    });

    it('leave nothing of a killed one, after a save to any path in the folder', async () => {
      await save(1);
      const { signal } = runNode([
        '-e',
        `const ft = require('flashtrace');
        const [path, folder] = ${JSON.stringify([at(name), at()])};
        const count = () => require('node:fs').readdirSync(folder).length;
        const due = count() + ${files === 1 ? 1 : 2};
        const watch = () => (count() >= due ? process.kill(process.pid, 'SIGKILL') : setImmediate(watch));
        ft.save(path, { a: ft.ones([1 << 22]) });
        watch();`,
      ]);
      assert.equal(signal, 'SIGKILL');
      assert.ok(fs.readdirSync(at()).length > files);
      await ft.save(at('other'), {});
      assert.deepEqual([await loadVersion(at(name)), fs.readdirSync(at()).length], [1, files + 1]);
    });

    it('fail when something else removes the temporary file', async () => {
      await save(1);
      const saving = save(2);
      fs.rmSync(at(fs.readdirSync(at()).find((file) => file.endsWith('.tmp'))), {
        recursive: true,
      });
      await assert.rejects(saving, failure('BAD_FILE', /was not written/));
      assert.deepEqual([await loadVersion(at(name)), fs.readdirSync(at()).length], [1, files]);
    });
  });
}

describe("a model's folder", () => {
  const at = scratchFolder();
  const save = (name, version, size) => saveVersion({ path: at(name), version, size });
  const touch = (name, seconds) => fs.utimesSync(at(name), seconds, seconds);

  it('gives whichever of the file and the index was saved last', async () => {
    await Promise.all([save(WHOLE, 1, 1e6), save(INDEX, 2)]);
    assert.equal(await loadVersion(at()), 2);
    for (const [version, name] of [WHOLE, INDEX, INDEX, WHOLE].entries()) {
      await save(name, version);
      assert.equal(await loadVersion(at()), version);
    }
    touch(WHOLE, 1);
    assert.equal(await loadVersion(at()), 3);
  });

  it("asks where a file's time and the other's metadata disagree", async () => {
    await save(WHOLE, 1);
    await save(INDEX, 2);
    touch(INDEX, 1);
    await assert.rejects(ft.load(at()), failure('BAD_FILE', /not clear which is newer/));
  });

  it("keeps shards that another index names, or that were never its own, and others' recent drafts", async () => {
    const strangers = ['model-00001-of-00009.safetensors', '.flashtrace-0123456789ab.tmp'];
    for (const name of [...strangers, '.flashtrace-ba9876543210.tmp'])
      fs.writeFileSync(at(name), '');
    touch('.flashtrace-ba9876543210.tmp', 1);
    await save(INDEX, 1);
    fs.copyFileSync(at(INDEX), at('best.index.json'));
    await save(INDEX, 2);
    assert.equal(await loadVersion(at('best.index.json')), 1);
    assert.deepEqual(
      [strangers.every((name) => fs.existsSync(at(name))), fs.readdirSync(at()).length],
      [true, 10],
    );
  });
});
