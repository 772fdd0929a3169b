import assert from 'node:assert/strict';
import { Schedule } from '../../dist/attention/ring/schedule.js';

describe("a ring's schedule", () => {
  /** How many scores of a block its window shows. */
  function scoresIn({ rows, columns, window: [left, right] }) {
    let count = 0;
    for (let row = 0; row < rows.length; row++)
      for (let column = 0; column < columns.length; column++)
        count += (left < 0 || row - column <= left) && (right < 0 || column - row <= right);
    return count;
  }

  it('gives every rank the same share of a causal mask, at every step', () => {
    for (const size of [2, 3, 5, 8]) {
      const schedule = new Schedule(size, 6, 6, { causal: true });
      for (let place = 0; place < size; place++) {
        for (let owner = 0; owner < size; owner++) {
          const scores = schedule.blocksOf(place, owner).map(scoresIn);
          assert.equal(
            scores.reduce((a, b) => a + b),
            place === owner ? 21 : 18,
          );
        }
      }
    }
  });
});
