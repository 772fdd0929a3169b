import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertClose, sum, valuesOf } from '../support/numbers.mjs';
import { mapLines, sampler } from '../support/tensors.mjs';

const MODES = { eagerly: (fn) => fn, compiled: (fn) => ft.compile(fn, { fullgraph: true }) };

onEachDevice('large values', (device) => {
  for (const [mode, wrap] of Object.entries(MODES)) {
    it(`leave crossEntropy and logSoftmax their precision, ${mode}`, () => {
      const targets = ft.zeros([2], { dtype: 'int32', device });
      const losses = [
        (x) => ft.crossEntropy(x, targets, { reduction: 'none' }),
        (x) => x.mul(1).logSoftmax().select(-1, 0).neg(),
      ];
      for (const loss of losses.map((fn) => wrap(fn)))
        for (const columns of [7, 2056])
          for (const level of [1e4, 1e7, 4e8, -1e9, -1e30]) {
            const x = sampler(device)([2, columns], {
              low: level - 2,
              high: level + 2,
              requiresGrad: true,
            });
            const logs = mapLines(x, -1, (row) => {
              const peak = Math.max(...row);
              const log = Math.log(sum(row.map((value) => Math.exp(value - peak))));
              return row.map((value) => value - peak - log);
            });
            const result = loss(x);
            result.sum().backward();
            assertClose(result, [-logs[0], -logs[columns]], { ulps: 8, label: level });
            const slopes = logs.map((log, i) => Math.exp(log) - (i % columns === 0));
            assertClose(x.grad, slopes, { ulps: 32, label: level });
          }
    });

    it(`are normalised by layerNorm and rmsNorm as small ones are, ${mode}`, () => {
      const sample = sampler(device);
      for (const norm of [ft.layerNorm, ft.rmsNorm])
        for (const columns of [5, 2056]) {
          const [small, grad] = [sample([3, columns]), sample([3, columns])];
          // The squares overflow in one row, only their sum does in the next, and the last is small.
          const gains = ft.tensor([[2 ** 100], [2 ** 62.5], [1]], { device });
          const run = wrap((x, gain) => norm(x.mul(gain), columns, { eps: 0 }));
          const [expected, actual] = [ft.onesLike(gains), gains].map((gain) => {
            const x = new ft.nn.Parameter(small);
            const out = run(x, gain);
            out.backward(grad);
            return [out, x.grad];
          });
          actual.forEach((x, i) => assertClose(x, valuesOf(expected[i]), { ulps: 16, scale: 4 }));
        }
    });

    it(`are clipped to the norm that was asked for, ${mode}`, () => {
      for (const size of [1, 3e17, 1e20, 1e35]) {
        const parameters = [9000, 1000].map(
          (count) => new ft.nn.Parameter(ft.zeros([count], { device })),
        );
        for (const p of parameters) p.grad = ft.full(p.shape, size, { device });
        assertClose(wrap(() => ft.optim.clipGradNorm(parameters, 2))(), [100 * size], { ulps: 16 });
        for (const { grad } of parameters)
          assertClose(grad, new Array(grad.numel()).fill(0.02), { ulps: 16 });
      }
    });
  }

  it('have a joint norm over more tensors than one block of a GPU merges', () => {
    const grads = ft.full([4225, 1], 2 ** 60, { device }).unbind();
    assertClose(ft.ops.sumSquares({ tensors: grads, root: true }), [65 * 2 ** 60]);
    assertClose(ft.ops.sumSquares({ tensors: grads }), [Infinity]);
  });

  it("move Adam's weights as they do PyTorch's", () => {
    for (const Optimizer of [ft.optim.Adam, ft.optim.AdamW]) {
      const weight = new ft.nn.Parameter(ft.ones([4], { device }));
      const optimizer = new Optimizer([weight], { lr: 0.1, weightDecay: 0 });
      for (const grad of [
        [1e20, -1e20, 1e30, 1],
        [1, 1, 1, 1],
        [1, 1, 1, 1],
      ]) {
        weight.grad = ft.tensor(grad, { device });
        optimizer.step();
      }
      assertClose(weight, [0.7811985, 1.2188016, 1.0, 0.70000005], { ulps: 16 });
    }
  });
});
