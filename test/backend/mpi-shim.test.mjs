import assert from 'node:assert/strict';
import { join } from 'node:path';
import { ROOT } from '../support/process.mjs';
import { onRanks, withMpi } from '../support/ranks.mjs';

withMpi('the MPI shim', () => {
  it('runs or refuses any arguments to any export, before, while and after MPI runs', () => {
    const folder = join(process.env.FLASHTRACE_PREBUILD ?? ROOT, 'build-mpi');
    const [{ before, during, sum, after }] = onRanks(1, 'shim.fuzz', folder);
    assert.deepEqual(
      { before, during, sum, after },
      { before: [], during: ['group', 'start', 'wait'], sum: [1.5, -2], after: [] },
    );
  });
});
