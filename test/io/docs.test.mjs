import assert from 'node:assert/strict';
import { scratchFolder } from '../support/folder.mjs';
import { printedBy, samplesIn } from '../support/samples.mjs';

describe("the checkpoint page's samples", () => {
  const at = scratchFolder();
  const [weights, shards, training] = samplesIn('checkpoints.md');
  const printedInFolder = (program) =>
    printedBy(`process.chdir(${JSON.stringify(at())});\n${program}`);

  it('save and load weights', () => {
    assert.equal(printedInFolder(weights + shards), "bfloat16 [ 2, 4 ]\n[ 'weight', 'bias' ]\n");
  });

  it('resume a run', () => {
    assert.equal(printedInFolder(training), 'went on from step 0\n');
    assert.equal(printedInFolder(training), 'went on from step 20\n');
  });
});
