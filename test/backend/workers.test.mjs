import assert from 'node:assert/strict';
import { onEachDevice } from '../support/devices.mjs';
import { inChild } from '../support/process.mjs';

/** Runs in a worker: trains, posts its weights, and then does what `afterwards` says. */
async function work() {
  const ft = require('flashtrace');
  const { parentPort, workerData } = require('node:worker_threads');
  const { device, afterwards } = workerData;
  ft.manualSeed(1);
  const layer = new ft.nn.Linear(64, 64, { device });
  const optimizer = new ft.optim.Adam(layer.parameters());
  const step = ft.compile(() => {
    optimizer.zeroGrad();
    const loss = layer
      .forward(ft.randn([256, 64], { device }))
      .pow(2)
      .mean();
    loss.backward();
    optimizer.step();
    return loss;
  });
  for (let i = 0; i < 50; i++) await step().data();
  parentPort.postMessage(layer.bias.toArray());
  while (afterwards === 'compute') step().item();
  while (afterwards === 'read')
    await Promise.all([1, 2, 3, 4].map(() => ft.ones([2 ** 20], { device }).data()));
}

/** Runs in a child process: two workers at once, each then left, terminated or abandoned. */
async function supervise(ft, source, device, afterwards, ending) {
  const { once } = require('node:events');
  const { Worker } = require('node:worker_threads');
  const held = ft.ones([2], { device });
  const results = await Promise.all(
    [0, 1].map(async () => {
      const worker = new Worker(`(${source})()`, {
        eval: true,
        workerData: { device, afterwards },
      });
      const exit = once(worker, 'exit');
      const [weights] = await once(worker, 'message');
      if (ending === 'terminate') setTimeout(() => worker.terminate(), 20);
      if (ending === 'abandon') worker.unref();
      else await exit;
      return weights;
    }),
  );
  return [...results, held.sum().item()];
}

onEachDevice('worker threads', (device) => {
  for (const [title, afterwards, ending] of [
    ['train side by side, and exit', 'stop', 'wait'],
    ['can be terminated while they compute', 'compute', 'terminate'],
    ['can be terminated while they read', 'read', 'terminate'],
    ['can still be at work when the process ends', 'read', 'abandon'],
  ]) {
    it(title, () => {
      const [first, second, total] = inChild(supervise, [String(work), device, afterwards, ending]);
      assert.equal(first.filter(Number.isFinite).length, 64);
      assert.deepEqual([second, total], [first, 2]);
    });
  }

  it('process.exit is clean with reads pending', () => {
    const result = inChild(
      (ft, device) => {
        for (let i = 0; i < 16; i++) ft.ones([2 ** 20], { device }).data();
        setImmediate(() => process.exit(0));
        return 'pending';
      },
      [device],
    );
    assert.equal(result, 'pending');
  });
});
