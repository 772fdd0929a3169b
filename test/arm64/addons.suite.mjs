import assert from 'node:assert/strict';
import { join } from 'node:path';
import { runNode } from '../support/process.mjs';

describe('the release on arm64', () => {
  const main = join(process.env.FLASHTRACE_PREBUILD, 'dist/cli/main.js');
  const printed = (...args) => {
    const { status, stdout, stderr } = runNode([main, ...args]);
    assert.equal(status, 0, stderr);
    return stdout;
  };

  it('loads its CPU and CUDA addons, and the latter asks for a driver', () => {
    const { platform, backends } = JSON.parse(printed('info', '--json'));
    const [cpu, cuda] = ['cpu', 'cuda'].map((name) => backends.find((it) => it.name === name));
    assert.deepEqual([platform, cpu.available], ['linux-arm64', true]);
    assert.match(cuda.reason, /driver/);
    assert.ok(cuda.libraries.some(({ name }) => name === 'cuBLASLt'));
  });

  it('passes a part of the attention matrix', () => {
    assert.match(printed('test', '--grep', 'valueDim'), /^60 passed, 0 failed$/m);
  });
});
