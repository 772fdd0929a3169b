import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';

const DRAWS = 20000;

onEachDevice('sampleLogits', (device) => {
  const logitsOf = (weights) =>
    ft.tensor(weights.map(Math.log), { device }).expand([DRAWS, weights.length]);

  for (const [weights, options, shares] of [
    [[1, 3, 0, 4], {}, [1 / 8, 3 / 8, 0, 4 / 8]],
    [[1, 3, 2, 4], { topK: 2 }, [0, 3 / 7, 0, 4 / 7]],
    [[1, 3, 2, 4], { topK: 2, temperature: 0.5 }, [0, 9 / 25, 0, 16 / 25]],
    [[1, 2, 2, 4], { topK: 2 }, [0, 1 / 4, 1 / 4, 1 / 2]],
    [[1, 3], { topK: 50 }, [1 / 4, 3 / 4]],
    [[1, 3, 2], { temperature: 0 }, [0, 1, 0]],
    [[1e9, 3e9, 2e9], { temperature: 2e-38 }, [0, 1, 0]],
  ]) {
    it(`draws from ${weights} with ${JSON.stringify(options)}`, () => {
      ft.manualSeed(1);
      const drawn = ft.sampleLogits(logitsOf(weights), options).dataSync();
      shares.forEach((share, id) => {
        const count = drawn.filter((value) => value === id).length;
        const deviation = Math.sqrt(DRAWS * share * (1 - share));
        assert.ok(Math.abs(count - share * DRAWS) <= 4 * deviation, `${id} came ${count} times`);
      });
    });
  }

  it('is one graph, which draws afresh on each call', () => {
    const draw = ft.compile((logits) => ft.sampleLogits(logits, { topK: 2 }), { fullgraph: true });
    const [first, second] = [0, 1].map(() => draw(logitsOf([1, 2, 2])));
    assert.deepEqual([first.dtype, first.shape], ['int32', [DRAWS]]);
    assert.notDeepEqual(first.dataSync(), second.dataSync());
  });

  it('refuses bad arguments', () => {
    assertFails(() => ft.sampleLogits(ft.ones([], { device })), 'SHAPE_MISMATCH', /logits/);
    assertFails(() => ft.sampleLogits(logitsOf([1]), { topK: 0 }), 'INVALID_ARGUMENT', /topK/);
  });
});
