// Softmax, norms and losses: the ops that work along dense rows.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertClose, assertSame, FLOATS, sum, valuesOf } from '../support/numbers.mjs';
import { LAYOUTS, mapLines, sampler } from '../support/tensors.mjs';

const mean = (values) => sum(values) / values.length;

function logSoftmax(row) {
  const peak = row.reduce((a, b) => Math.max(a, b), -Infinity);
  const shift = Math.log(sum(row.map((value) => Math.exp(value - peak))));
  return row.map((value) => value - peak - shift);
}

function normalised(row, centred, eps) {
  const centre = centred ? mean(row) : 0;
  const rstd = 1 / Math.sqrt(mean(row.map((value) => (value - centre) ** 2)) + eps);
  return { rstd, y: row.map((value) => (value - centre) * rstd) };
}

// A GPU gives a row to a warp up to 2048 columns and to a block beyond, eight at a time if it can.
const CASES = [
  ...LAYOUTS.flatMap((layout) => [
    [[2, 3, 13], layout],
    [[5, 40], layout],
  ]),
  ...[
    [4, 1],
    [0, 8],
    [130, 24],
    [2, 2048],
    [3, 2051],
    [3, 2056],
  ].map((shape) => [shape, 'dense']),
  [[2, 2056], 'misaligned'],
];

onEachDevice('row ops', (device) => {
  for (const dtype of FLOATS) {
    it(`softmax and logSoftmax match float64 in ${dtype}`, () => {
      const sample = sampler(device);
      for (const [shape, layout] of [...CASES, [[3, 0], 'dense']])
        for (const dim of [-1, 0]) {
          const x = sample(shape, { dtype, layout, low: -4, high: 4 });
          const [logs, label] = [mapLines(x, dim, logSoftmax), `${layout}, dim ${dim}`];
          assertClose(x.softmax(dim), logs.map(Math.exp), { ulps: 16, label });
          assertClose(x.logSoftmax(dim), logs, { scale: 4, label });
        }
    });

    for (const [name, centred] of [
      ['layerNorm', true],
      ['rmsNorm', false],
    ]) {
      it(`${name} and its gradients match float64 in ${dtype}`, () => {
        const sample = sampler(device);
        const eps = 0.01;
        for (const [shape, layout] of CASES) {
          const columns = shape.at(-1);
          const [x, weight, bias] = [shape, [columns], [columns]].map((size) =>
            sample(size, { dtype, layout, requiresGrad: true }),
          );
          const [w, b] = [valuesOf(weight), valuesOf(bias)];
          const out = ft[name](x, columns, { weight, eps, ...(centred && { bias }) });
          const expected = mapLines(x, -1, (row) =>
            normalised(row, centred, eps).y.map((y, i) => y * w[i] + (centred ? b[i] : 0)),
          );
          assertClose(out, expected, { scale: 8, label: layout });

          const grad = sample(shape, { dtype, layout });
          out.backward(grad);
          const grads = valuesOf(grad);
          const [dWeight, dBias] = [w.map(() => 0), w.map(() => 0)];
          const dx = mapLines(x, -1, (row, at) => {
            const { y, rstd } = normalised(row, centred, eps);
            const dOut = grads.slice(at * columns, (at + 1) * columns);
            dOut.forEach((value, i) => ((dWeight[i] += value * y[i]), (dBias[i] += value)));
            const g = dOut.map((value, i) => value * w[i]);
            const [alongOne, alongY] = [
              centred ? mean(g) : 0,
              mean(g.map((value, i) => value * y[i])),
            ];
            return g.map((value, i) => rstd * (value - alongOne - y[i] * alongY));
          });
          const rows = x.numel() / columns;
          assertClose(x.grad, dx, { scale: 32, label: `${layout} dx` });
          assertClose(weight.grad, dWeight, { scale: 4 * rows, label: `${layout} dWeight` });
          if (centred) assertClose(bias.grad, dBias, { scale: 2 * rows, label: `${layout} dBias` });
        }
      });
    }

    it(`crossEntropy and its gradient match float64 in ${dtype}`, () => {
      const sample = sampler(device);
      for (const [shape, layout] of CASES) {
        const logits = sample(shape, { dtype, layout, requiresGrad: true });
        const targets = sample(shape.slice(0, -1), {
          dtype: 'int32',
          layout,
          low: -1,
          high: shape.at(-1),
        });
        const grad = sample(targets.shape);
        const [ids, grads] = [valuesOf(targets), valuesOf(grad)];
        const losses = ft.crossEntropy(logits, targets, { ignoreIndex: -1, reduction: 'none' });
        assert.equal(losses.dtype, 'float32');
        assertClose(
          losses,
          mapLines(logits, -1, (row, at) => [ids[at] < 0 ? 0 : -logSoftmax(row)[ids[at]]]),
          { scale: 4, label: layout },
        );
        losses.backward(grad);
        const expected = mapLines(logits, -1, (row, at) =>
          logSoftmax(row).map((log, i) =>
            ids[at] < 0 ? 0 : grads[at] * (Math.exp(log) - (i === ids[at])),
          ),
        );
        assertClose(logits.grad, expected, {
          ulps: 32,
          scale: shape.at(-1) > 100 ? 0 : 0.25,
          label: layout,
        });
      }
    });

    it(`mseLoss matches float64 in ${dtype}`, () => {
      const sample = sampler(device);
      const [x, y] = [sample([7, 9], { dtype, layout: 'transposed' }), sample([7, 9], { dtype })];
      const right = valuesOf(y);
      const squares = valuesOf(x).map((value, i) => (value - right[i]) ** 2);
      assert.equal(ft.mseLoss(x, y).dtype, dtype);
      assertClose(ft.mseLoss(x, y), [mean(squares)]);
      assertClose(ft.mseLoss(x, y, { reduction: 'sum' }), [sum(squares)]);
      assertClose(ft.mseLoss(x, y, { reduction: 'none' }), squares);
    });
  }

  it('softmax takes huge scores, -Infinity and NaN', () => {
    const x = ft.tensor(
      [
        [60_000, 60_000, -60_000],
        [-Infinity, 0, -Infinity],
        [NaN, 0, 0],
        [-Infinity, -Infinity, -Infinity],
      ],
      { device },
    );
    assert.deepEqual(x.softmax().toArray(), [
      [0.5, 0.5, 0],
      [0, 1, 0],
      [NaN, NaN, NaN],
      [NaN, NaN, NaN],
    ]);
    assert.deepEqual(x.logSoftmax().toArray()[1], [-Infinity, 0, -Infinity]);
  });

  it('softmax returns at once from any number of empty rows', () => {
    assert.deepEqual(ft.zeros([2 ** 45, 0], { device }).softmax().shape, [2 ** 45, 0]);
  });

  it('layerNorm keeps its accuracy far from zero', () => {
    const x = ft.tensor([9999, 10_001, 9999, 10_001], { device });
    assertClose(ft.layerNorm(x, 4, { eps: 0 }), [-1, 1, -1, 1]);
  });

  it('norms take several trailing dims, and a weight of another dtype', () => {
    const sample = sampler(device);
    const [x, weight] = [sample([2, 3, 4], { dtype: 'bfloat16' }), sample([3, 4])];
    for (const norm of [ft.layerNorm, ft.rmsNorm])
      assertSame(
        norm(x, [3, 4], { weight }),
        norm(x.view([2, 12]), 12, { weight: weight.flatten() }).view([2, 3, 4]),
      );
  });

  it('crossEntropy averages over the targets that count, whatever ignored rows hold', () => {
    const logits = ft.tensor(
      [
        [0, 0, -Infinity],
        [NaN, 1, 2],
        [0, 0, -Infinity],
      ],
      { device, requiresGrad: true },
    );
    const targets = ft.tensor([0, -100, 1], { dtype: 'int32', device });
    const loss = ft.crossEntropy(logits, targets);
    assertClose(loss, [Math.LN2]);
    assertClose(ft.crossEntropy(logits, targets, { reduction: 'sum' }), [2 * Math.LN2]);
    loss.backward();
    assertClose(logits.grad, [-0.25, 0.25, 0, 0, 0, 0, 0.25, -0.25, 0]);
  });

  it('crossEntropy reports a target out of range, and then works again', () => {
    const loss = (target) =>
      ft.crossEntropy(
        ft.zeros([1, 2], { device }),
        ft.tensor([target], { dtype: 'int32', device }),
      );
    for (const target of [2, -1, 2 ** 31 - 1])
      assertFails(
        () => loss(target).item(),
        'INDEX_OUT_OF_RANGE',
        new RegExp(`target ${target} .* less than 2`),
      );
    assertClose(loss(1), [Math.LN2]);
  });
});
