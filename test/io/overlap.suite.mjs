import assert from 'node:assert/strict';
import { readdirSync } from 'node:fs';
import { setTimeout as delay } from 'node:timers/promises';
import { scratchFolder } from '../support/folder.mjs';
import { seeded } from '../../selftest/random.mjs';
import { loadVersion, saveVersion, startSaver } from './versions.mjs';

const FILES = ['weights', 'run', 'model.safetensors.index.json'];

describe('overlapping saves, loads and kills', () => {
  const at = scratchFolder();

  it('leave one whole version, no older than the last that was awaited, in 200 rounds', async () => {
    const random = seeded(Number(process.env.FLASHTRACE_SEED ?? 1));
    const here = { begin: (order) => ({ ended: saveVersion(order).then(() => true) }) };
    const savers = [here, ...(await Promise.all(['thread', 'process', 'process'].map(startSaver)))];
    const awaited = new Map(FILES.map((name) => [at(name), 0]));
    for (const path of awaited.keys()) await saveVersion({ path, version: 0 });
    let [version, cutShort] = [0, 0];

    const check = async (path) => {
      const least = awaited.get(path);
      const found = await loadVersion(path);
      assert.ok(found >= least && found <= version, `${path} has ${found}, after ${least}`);
    };
    const follow = async ({ ended }, { path, version }) => {
      if (!(await ended)) return void (cutShort += 1);
      awaited.set(path, Math.max(awaited.get(path), version));
      await check(path);
    };

    try {
      for (let round = 0; round < 200; round++) {
        const path = at(random.pick(FILES));
        const victim = random.int(0, 4) === 0 ? random.int(2, 4) : undefined;
        const turns = Array.from({ length: random.int(2, 5) }, () => random.int(0, savers.length));
        if (victim) turns.splice(random.int(0, turns.length + 1), 0, victim);
        const work = [];
        for (const turn of turns) {
          const order = { path, version: ++version, size: random.pick([1, 1000, 200_000]) };
          work.push(follow(await savers[turn].begin(order), order));
          if (random.int(0, 2)) work.push(check(path));
        }
        if (victim) {
          await delay(random.int(0, 12));
          await savers[victim].kill();
          work.push(startSaver('process').then((saver) => (savers[victim] = saver)));
        }
        await Promise.all(work);
        await check(path);
      }
    } finally {
      await Promise.all(savers.slice(1).map((saver) => saver.kill()));
    }

    assert.ok(cutShort >= 10, `only ${cutShort} saves were killed before they ended`);
    for (const path of awaited.keys()) await saveVersion({ path, version });
    const left = readdirSync(at());
    assert.equal(left.length, FILES.length + 3, left.join('\n'));
  });
});
