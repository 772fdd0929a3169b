import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { backlog } from '../support/backlog.mjs';

describe("inBackground on the emulated 'cuda'", () => {
  backlog('cuda');

  it("never gives one GPU's spare memory to another", () => {
    const program = `
      const ft = require('flashtrace');
      ft.ones([1], { device: 'hip:0' });
      ft.inBackground(() => {
        Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3);
        ft.ones([1024], { device: 'hip:0' }).dispose();
        return ft.ones([1024], { device: 'hip:1' });
      }).then((made) => console.log(ft.memoryStats('hip:1').allocatedBytes, made.sum().item()));`;
    const env = { ...process.env, EMULATED_DEVICES: '2' };
    assert.equal(String(execFileSync(process.execPath, ['-e', program], { env })), '4096 1024\n');
  });
});
