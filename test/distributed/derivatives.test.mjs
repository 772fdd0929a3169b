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
});
