import assert from 'node:assert/strict';
import { assertClose, onRanks, withMpi } from '../support/ranks.mjs';

withMpi('a sharded parameter', () => {
  it('has the hooks and the Muon steps of a whole one, and refuses createGraph', () => {
    for (const [whole, ...split] of onRanks(2, 'derivatives.hookedMuon')) {
      for (const { weights, refusal } of split) {
        assertClose(weights, whole.weights);
        assert.equal(refusal, 'NOT_SUPPORTED');
      }
    }
  });

  it('is multiplied in float8 as a whole one is', () => {
    const norm = (values) => Math.hypot(...values);
    for (const [whole, ...split] of onRanks(2, 'derivatives.float8Layer')) {
      for (const results of split) {
        results.forEach((values, i) => {
          // In bfloat16 they would be 3% apart.
          const error = norm(values.map((value, at) => value - whole[i][at])) / norm(whole[i]);
          assert.ok(error < 2 ** -7, `result ${i} is off by ${error}`);
        });
      }
    }
  });
});
