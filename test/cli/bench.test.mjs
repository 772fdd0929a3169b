import assert from 'node:assert/strict';
import { NO_GPU } from '../support/devices.mjs';
import { runNode } from '../support/process.mjs';
import { fails, MAIN, succeeds } from './support.mjs';

describe('flashtrace bench', () => {
  it('lists the suites in its help, and exits with 2 on what it does not take', () => {
    assert.match(succeeds(['bench', '--help']), /^Usage: flashtrace bench[^]*suites are dense, /);
    fails(['bench', 'fastest'], 2, /SUITE must be one of dense.*fastest/);
    fails(['bench', '--fast'], 2, /--fast/);
    fails(['bench', '--json', '/nonexistent/times.json'], 2, /--json must be/);
  });

  it('exits with 1 without a GPU', () => {
    const { status, stderr } = runNode([MAIN, 'bench', 'dense', '--no-peers'], { env: NO_GPU });
    assert.equal(status, 1);
    assert.match(stderr, /needs a GPU/);
  });
});
