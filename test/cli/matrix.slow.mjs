import assert from 'node:assert/strict';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { scratchFolder } from '../support/folder.mjs';
import { ROOT, runNode } from '../support/process.mjs';
import { fails, MAIN, succeeds } from './support.mjs';

describe('flashtrace test', () => {
  const path = scratchFolder();
  const FEW = ['test', '--device', 'cpu', '--dtype', 'float16', '--grep', 'dim: 59, queries'];

  /** Runs it with `body` in place of the kernels' launch, in the processes that it starts. */
  function withLaunch(body) {
    const addon = JSON.stringify(join(ROOT, 'dist/backend/addon.js'));
    writeFileSync(
      path('fault.cjs'),
      `if (process.send) require(${addon}).addonFor('cpu').launch = () => { ${body} };`,
    );
    return runNode(['--require', path('fault.cjs'), MAIN, ...FEW]);
  }

  it('names the device and its paths, and counts the cases', () => {
    assert.match(succeeds(FEW), /^Device +cpu: .*\nPaths +cpu\n\.{10}\n10 passed, 0 failed\n$/);
  });

  it('exits with 1, and names each case, when the kernels are wrong', () => {
    const { status, stdout } = withLaunch('');
    assert.equal(status, 1);
    assert.match(stdout, /^FAILED float16, \{ dim: 59[^]*^0 passed, 10 failed$/m);
  });

  it('exits with 1 when a process dies', () => {
    const { status, stdout } = withLaunch("process.kill(process.pid, 'SIGKILL')");
    assert.equal(status, 1);
    assert.match(stdout, /ended with SIGKILL\s+0 passed, 1 failed$/m);
  });

  it('has help, and refuses what it does not take', () => {
    assert.match(succeeds(['test', '--help']), /^Usage: flashtrace test/);
    fails(['test', '--dtype', 'int32'], 2, /--dtype must be one of float32.*int32/);
    fails(['test', '--runs', '0'], 2, /--runs must be/);
    fails(['test', '--device', 'meta'], 2, /--device must be/);
    fails(['test', '--device', 'cuda:99'], 1, /cuda|NVIDIA/);
    fails(['test', '--device', 'cpu', '--grep', 'no such case'], 2, /--grep must be/);
  });
});
