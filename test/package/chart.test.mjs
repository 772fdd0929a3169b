import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { chart } from '../../bench/chart.mjs';

const read = (name) => readFileSync(new URL(`../../docs/${name}`, import.meta.url), 'utf8');

describe("the benchmark's chart", () => {
  const results = JSON.parse(read('performance.json'));

  it('is what the published times draw', () => assert.equal(chart(results), read('dense.svg')));

  it("keeps a card's name as text", () => {
    assert.match(chart({ ...results, gpu: '<a> & b' }), /&#60;a&#62; &#38; b/);
  });

  it('names a row that the times lack', () => {
    assert.throws(
      () => chart({ ...results, rows: results.rows.slice(1) }),
      /length 1024" has none/,
    );
  });
});
