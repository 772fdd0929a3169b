// Which of a body's tensors are written to memory, and what happens where that is misjudged.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { inChild } from '../support/process.mjs';
import { thisLine } from './support.mjs';

onEachDevice('the tensors that a body makes', (device) => {
  /** Calls a short graph 300 times. Only the last call hands its doubled `values` to `hold`. */
  function lateCall(hold, { between = () => {}, values = [1, 2] } = {}) {
    const state = { calls: 0 };
    const run = ft.compile((x, given) => {
      const doubled = ((state.line ??= thisLine()), x.mul(2));
      const result = doubled.sum();
      between();
      return (++state.calls >= 300 && hold({ doubled, given, state })) || result;
    });
    const [x, given] = [ft.tensor(values, { device }), {}];
    for (let i = 1; i < 300; i++) ft.scope(() => void run(x, given));
    return { result: run(x, given), given, state, again: () => run(x, given) };
  }

  it('are kept at any call where they go to a result, an argument or keep', () => {
    const kept = [
      lateCall(({ doubled }) => doubled).result,
      lateCall(({ doubled, given }) => void (given.kept = doubled)).given.kept,
      lateCall(({ doubled, state }) => void (state.kept = ft.keep(doubled))).state.kept,
    ];
    assert.deepEqual(ft.stack(kept).toArray(), Array(3).fill([2, 4]));
  });

  it('are kept at any call if they are single numbers, or if the graph breaks', () => {
    const hold = ({ doubled, state }) => void (state.kept = doubled);
    assert.equal(lateCall(hold, { values: 3 }).state.kept.item(), 6);
    assert.deepEqual(lateCall(hold, { between: ft.synchronize }).state.kept.toArray(), [2, 4]);
  });

  it('name their line and ft.keep where a short graph had long dropped them, and are kept from then on', () => {
    const { state, again } = lateCall(({ doubled, state }) => void (state.kept = doubled));
    for (const pattern of [state.line, /ft\.keep\(\)/])
      assertFails(() => state.kept.toArray(), 'TRACING', pattern);
    again();
    assert.deepEqual(state.kept.toArray(), [2, 4]);
  });

  it('take no memory unless they are kept, also under a scope and at a break', () => {
    const peak = (ft, device) => {
      const x = ft.ones([1 << 20], { device });
      const chain = (value) => {
        for (let i = 0; i < 40; i++) value = value.neg();
        return value.sum();
      };
      const run = ft.compile(() => chain(x.mul(chain(x).item())));
      for (let i = 0; i < 3; i++) ft.scope(run);
      return ft.memoryStats(device).peakBytes / (4 << 20);
    };
    assert.ok(inChild(peak, [device]) < 6);
  });

  it("are not kept by V8's inline caches or its optimiser, so that a step has one graph", () => {
    const graphs = (ft, device) => {
      const { addon } = require('./dist/backend/device.js').runtimeOf(device);
      const { createProgram } = addon;
      let count = 0;
      addon.createProgram = (...args) => (count++, createProgram(...args));
      // Each tensor counts as large, and the kernels take no time.
      addon.runProgram = (ordinal, id, places, owners) =>
        owners.map((owner) => addon.allocate(ordinal, owner, owner.bytes));
      const x = ft.empty([1, 1024, 4, 64], { device });
      const step = ft.compile(() => {
        let h = x;
        for (let i = 0; i < 60; i++) h = ft.layerNorm(h.add(ft.attention(h, h, h.neg())).sin());
        return h.sum();
      });
      for (let i = 0; i < 150; i++) ft.scope(() => void step());
      return count;
    };
    // On a GPU, a long graph is two programs: the head that is launched early, and the rest.
    assert.equal(inChild(graphs, [device]), device === 'cpu' ? 1 : 2);
  });

  it('leave memory flat over 1,000 batches of changing shapes, none of which a trace holds', () => {
    const measure = (ft, device) => {
      require('node:v8').setFlagsFromString('--expose-gc');
      const collect = require('node:vm').runInNewContext('gc');
      process.emitWarning = () => {};
      const layer = new ft.nn.Linear(64, 4, { device });
      const optimizer = new ft.optim.SGD(layer.parameters());
      const step = ft.compile(({ x }) => {
        optimizer.zeroGrad();
        const loss = ft.scope(() => layer.forward(x).tanh()).mean();
        loss.backward();
        optimizer.step();
        return loss;
      });
      return [0, 1, 2, 3].map((round) => {
        for (let i = 0; i < 250; i++)
          step({ x: ft.ones([1200 - 250 * round - i, 64], { device }) });
        collect();
        return [ft.memoryStats(device).allocatedBytes, process.memoryUsage().heapUsed];
      });
    };
    const [[bytes, heap], , , [lastBytes, lastHeap]] = inChild(measure, [device]);
    const batch = 1200 * 64 * 4;
    // A GPU's matrix library keeps a workspace.
    if (device === 'cpu') assert.ok(bytes < 2 * batch, `${bytes} bytes`);
    assert.ok(lastBytes <= bytes, `${lastBytes} bytes, from ${bytes}`);
    assert.ok(lastHeap < heap + (16 << 20), `a heap of ${lastHeap}, from ${heap}`);
  });
});
