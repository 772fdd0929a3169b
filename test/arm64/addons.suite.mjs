import assert from 'node:assert/strict';
import { join } from 'node:path';
import { describeSmallMatrix } from '../emulator/matrix.mjs';
import { runNode } from '../support/process.mjs';

describe('the release on arm64', () => {
  it('loads its CPU and CUDA addons, and the latter asks for a driver', () => {
    const main = join(process.env.FLASHTRACE_PREBUILD, 'dist/cli/main.js');
    const { platform, backends } = JSON.parse(runNode([main, 'info', '--json']).stdout);
    const [cpu, cuda] = ['cpu', 'cuda'].map((name) => backends.find((it) => it.name === name));
    assert.deepEqual([platform, cpu.available], ['linux-arm64', true]);
    assert.match(cuda.reason, /driver/);
    assert.ok(cuda.libraries.some(({ name }) => name === 'cuBLASLt'));
  });
});

describeSmallMatrix('cpu');
