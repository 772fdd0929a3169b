import assert from 'node:assert/strict';
import { onRanks, withMpi } from '../support/ranks.mjs';

withMpi('attention on a mesh', () => {
  const rounds = Number(process.env.FLASHTRACE_FUZZ_ROUNDS ?? 36);
  for (const size of [3, 4]) {
    it(`gives the whole's results and gradients on ${size} ranks, with masks and mods`, () => {
      for (const { ops, errors } of onRanks(size, 'attention.agreeWithWhole', rounds)) {
        // Three blocks of its own keys, and two of the four of each other rank's.
        assert.equal(ops.filter((op) => op === 'attentionForward').length, 2 * size + 1);
        assert.ok(ops.includes('sendRecv'));
        assert.ok(errors[1] <= 2 * errors[0], `the errors in bfloat16 are ${errors}`);
      }
    });
  }
});
