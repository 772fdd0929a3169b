import assert from 'node:assert/strict';
import { assertClose, onRanks, withMpi } from '../support/ranks.mjs';

withMpi('the pretrained mixtures', () => {
  for (const [size, names] of [
    [2, ['qwen3-moe', 'deepseek-v3']],
    [3, ['mixtral', 'gpt-oss']],
  ]) {
    it(`give one process's logits and gradients with their experts split over ${size} ranks`, () => {
      onRanks(size, 'mixtures.wholeAndSplit', names)[1].forEach(([whole, split], i) => {
        assert.ok(split.stacked > 0);
        assertClose(split.values, whole.values, names[i]);
      });
    });
  }
});
