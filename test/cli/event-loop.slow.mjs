import assert from 'node:assert/strict';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { onEachDevice } from '../support/devices.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { ROOT, runNode } from '../support/process.mjs';
import { MAIN, TEXT } from './support.mjs';

onEachDevice("flashtrace train's event loop", (device) => {
  const at = scratchFolder();

  function longestTurn(...args) {
    const watch = ['--require', join(ROOT, 'test/cli/watch-turns.cjs')];
    const { status, stderr } = runNode([...watch, ...args], { cwd: at() });
    assert.equal(status, 0, stderr);
    return Number(/^longest turn (.*)$/m.exec(stderr)[1]);
  }

  before(function () {
    if (process.platform !== 'linux') this.skip();
  });

  it('is watched by a clock that sees work', () => {
    const spin = 'while (process.cpuUsage().user < 400_000);';
    assert.ok(longestTurn('--eval', `setTimeout(() => { ${spin} }, 20)`) > 100);
  });

  it('turns at least every 100 ms, from reading the text to saving, resuming and sampling', () => {
    writeFileSync(at('text.txt'), TEXT.repeat(100));
    const model = `--device ${device} --layers 2 --heads 4 --width 256 --context 128 --batch 16`;
    for (const flags of [`text.txt ${model} --steps 2`, '--resume run.safetensors --steps 3']) {
      const args = `${flags} --save run.safetensors --save-every 1 --sample 20`.split(' ');
      const longest = longestTurn(MAIN, 'train', ...args);
      assert.ok(longest < 100, `with ${flags}, one turn took ${longest} ms`);
    }
  });
});
