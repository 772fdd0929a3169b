// Each test has a process to itself, so that no other test's garbage is in its counts.
import assert from 'node:assert/strict';
import { onEachDevice, onGpu } from '../support/devices.mjs';
import { inChild } from '../support/process.mjs';

const MIB = 2 ** 20;

// Filling each allocation with NaN would take most of these tests' time.
const UNPOISONED = { env: { FLASHTRACE_DEBUG_MEMORY: '' } };

onEachDevice('memory', (device) => {
  it('is freed at once, with no help from the collector', () => {
    const leaks = inChild(
      (ft, device) => {
        const used = () => ft.memoryStats(device).allocatedBytes;
        const free = (...tensors) => tensors.flat().forEach((tensor) => tensor.dispose());
        const fails = (fn) => require('node:assert').throws(fn, ft.FlashtraceError);
        const ones = (shape, options) => ft.ones(shape, { device, ...options });
        const [x, ids] = [ones([2, 8, 64]).transpose(0, 1), ones([8, 2], { dtype: 'int32' })];
        const { Sequential, Linear, LayerNorm, Dropout, MultiheadAttention } = ft.nn;
        const model = new Sequential(
          new LayerNorm(64),
          new MultiheadAttention(64, 1),
          new Dropout(),
          new Linear(64, 4),
        ).to(device);
        const forward = () =>
          ft.scope(() => ft.autocast('bfloat16', () => ft.crossEntropy(model.forward(x), ids)));
        const stepWith = (optimizer) => () => {
          optimizer.zeroGrad();
          const loss = forward();
          loss.backward();
          const norm = ft.optim.clipGradNorm(model.parameters(), 1);
          optimizer.step();
          return [loss, norm];
        };
        const [sgd, adam] = [
          new ft.optim.SGD(model.parameters(), { momentum: 0.9, weightDecay: 0.1 }),
          new ft.optim.AdamW(model.parameters()),
        ].map(stepWith);
        const [compiledStep, compiledForward] = [ft.compile(adam), ft.compile(forward)];
        const [table, heads] = [ones([8, 2]), x.unsqueeze(0)];
        const backward = (loss) => (loss.backward(), model.zeroGrad(), free(loss));
        const cases = {
          dispose: () => free(x.add(1)),
          view: () => {
            const base = x.clone();
            free(base, base.unbind(1));
          },
          composites: () =>
            free(
              x.reshape([-1]),
              x.softmax(0),
              x.sum([0, 2]),
              ft.stack([x, x]),
              ft.mseLoss(x, x),
              x.at(1),
              ft.rotary(heads, table, table),
              x.multinomial(2),
              ft.randint(0, 2, [4], { device }),
              ft.tensor([1], { device, dtype: 'float16' }),
              x.to({ device: 'cpu', dtype: 'float16' }),
            ),
          reads: () => x.dataSync(),
          unusedHistory: () => free(forward()),
          backward: () => backward(forward()),
          grad: () => {
            const loss = forward();
            free(ft.grad(loss, model.parameters()), loss);
          },
          sgd: () => free(sgd()),
          adam: () => free(adam()),
          compiledStep: () => free(compiledStep()),
          compiledBackward: () => backward(compiledForward()),
          unusedCompiledHistory: () => free(compiledForward()),
          move: () => model.to('bfloat16').to('float32'),
          failedOp: () => fails(() => ft.linear(x, table)),
          failedKernel: () => fails(() => ft.scope(() => x.at(ids.mul(99)).dataSync())),
          failedLeaf: () => fails(() => ones([4], { dtype: 'int32', requiresGrad: true })),
          failedParameter: () =>
            fails(() => ft.scope(() => new ft.nn.Parameter(ids.clone(), { requiresGrad: true }))),
        };
        return Object.entries(cases).flatMap(([name, run]) => {
          // State, traces and a graph's staging buffers come with the first few runs.
          for (let i = 0; i < 5; i++) run();
          const before = used();
          run();
          return used() === before ? [] : [`${name}: ${used() - before} bytes`];
        });
      },
      [device],
    );
    assert.deepEqual(leaks, []);
  });

  it('counts bytes that are allocated, reserved and at their peak', () => {
    const [held, freed, reset] = inChild(
      (ft, device) => {
        const x = ft.empty([2 ** 20], { dtype: 'float16', device });
        const stats = [ft.memoryStats(device)];
        x.dispose();
        stats.push(ft.memoryStats(device));
        ft.resetPeakMemoryStats(device);
        return [...stats, ft.memoryStats(device)];
      },
      [device],
    );
    assert.deepEqual(
      [held.allocatedBytes, freed.allocatedBytes, freed.peakBytes, reset.peakBytes],
      [2 * MIB, 0, 2 * MIB, 0],
    );
    assert.ok(held.reservedBytes >= 2 * MIB);
  });

  it('stays bounded in synchronous loops that dispose of nothing', () => {
    const peaks = inChild(
      (ft, device) => {
        const shape = [2 ** 24];
        const weight = ft.ones([1], { device, requiresGrad: true });
        // The product saves a piece of the large tensor, and so holds all of it.
        const forward = () => ft.empty(shape, { device }).narrow(0, 0, 1).mul(weight);
        const compiled = ft.compile(forward);
        const loops = {
          dropped: () => ft.empty(shape, { device }),
          history: forward,
          compiled,
          backward: () => compiled().backward(),
        };
        return Object.entries(loops).map(([name, body]) => {
          ft.resetPeakMemoryStats(device);
          for (let i = 0; i < 500; i++) body();
          return [name, ft.memoryStats(device).peakBytes];
        });
      },
      [device],
      UNPOISONED,
    );
    for (const [name, peak] of peaks)
      assert.ok(peak <= 2048 * MIB, `${name}: ${peak / MIB} of 32,000 MiB`);
  });

  it('runs out with an error, after which the next op works', () => {
    const outcomes = inChild(
      (ft, device) => {
        const x = ft.ones([1], { device });
        const blowUp = () => x.expand([2 ** 42]).add(1);
        const attempts = [
          () => ft.zeros([2 ** 42], { device }),
          blowUp,
          ft.compile(blowUp),
          ft.compile(() => blowUp().sum()),
        ];
        return attempts.map((attempt) => {
          try {
            return attempt();
          } catch (error) {
            return [
              error instanceof ft.FlashtraceError,
              error.code,
              /smaller batch/.test(error.message),
              x.add(1).item(),
            ];
          }
        });
      },
      [device],
    );
    assert.deepEqual(outcomes, new Array(4).fill([true, 'OUT_OF_MEMORY', true, 2]));
  });
});

onGpu('a full card', (device) => {
  it('gives an error, and makes room by collecting what was dropped', () => {
    const { code, share, least } = inChild(
      (ft, device) => {
        const gibibyte = () => ft.empty([2 ** 28], { device });
        const held = [];
        let code;
        try {
          for (;;) held.push(gibibyte());
        } catch (error) {
          code = error instanceof ft.FlashtraceError && error.code;
        }
        const share = (held.length * 2 ** 30) / ft.deviceInfo(device).memoryBytes;
        held.length = 0;
        return {
          code,
          share,
          least: ft
            .ones([2 ** 29], { device })
            .min()
            .item(),
        };
      },
      [device],
      UNPOISONED,
    );
    assert.deepEqual([code, least], ['OUT_OF_MEMORY', 1]);
    assert.ok(share > 0.5 && share <= 1, `${share} of the card was filled`);
  });
});
