import assert from 'node:assert/strict';
import { onEachDevice, onGpu } from '../support/devices.mjs';
import { inChild } from '../support/process.mjs';
import { assertClose, onRanks, WITHIN_1E_5, withMpi } from '../support/ranks.mjs';
import { RUNS, train } from './jobs/training.mjs';

/** `start` gives what `trainAll` gave on each rank. */
function matchesOneProcess(device, engine, start) {
  let ranks;
  before(() => void (ranks = start()));

  it(`runs on ${engine ?? 'no engine'}`, () => {
    for (const rank of ranks) assert.equal(rank.engine, engine);
  });

  for (const name of Object.keys(RUNS)) {
    it(`${name}: has the losses and weights of one process, eager and compiled`, () => {
      const alone = train(name, device, {});
      for (const [eager, compiled] of ranks.map(({ runs }) => runs[name])) {
        for (const { losses, weights, clipped } of [eager, compiled]) {
          assertClose(losses, alone.losses, 'a loss', WITHIN_1E_5);
          assertClose(weights, alone.weights);
          assertClose(clipped, alone.clipped);
        }
        if (!name.startsWith('experts'))
          assert.deepEqual(compiled.stats, { calls: 10, traces: 1, compiles: 1 });
      }
      for (const { runs } of ranks) assert.deepEqual(runs[name], ranks[0].runs[name]);
    });
  }
}

function inWorldOfOne(options) {
  const job = async (_, url, given) => (await import(url)).trainAll(given);
  return [inChild(job, [new URL('jobs/training.mjs', import.meta.url).href, options])];
}

onEachDevice('training in a world of one', (device) => {
  matchesOneProcess(device, undefined, () => inWorldOfOne({ device }));
});

onGpu("training in a world of one, with NCCL's collectives in the graph", (device) => {
  matchesOneProcess(device, 'nccl', () => inWorldOfOne({ device, engine: 'nccl' }));
});

withMpi('training', () => {
  for (const size of [2, 4]) {
    describe(`on ${size} ranks`, () => {
      matchesOneProcess('cpu', 'mpi', () => onRanks(size, 'training.trainAll', { device: 'cpu' }));
    });
  }

  onGpu('on 2 ranks that share a card', (device) => {
    matchesOneProcess(device, 'mpi', () => onRanks(2, 'training.trainAll', { device }));
  });
});
