import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { inChild } from '../support/process.mjs';
import { assertClose } from '../support/ranks.mjs';

onEachDevice('mixExperts', (device) => {
  const draw = (...shape) => ft.randn(shape, { device, requiresGrad: true });

  it('gives what all the experts would, masked, and their gradients', () => {
    ft.manualSeed(0);
    const leaves = [draw(7, 4), draw(7, 2), draw(5, 3, 4), draw(5, 3)];
    const [x, weights, matrices, biases] = leaves;
    // The last expert gets no token.
    const indices = ft.randint(0, 4, [7, 2], { device });
    const all = ft.einsum('tw,eow->teo', x, matrices).add(biases).tanh();
    const shares = ft.oneHot(indices, 5).mul(weights.unsqueeze(-1)).sum(1);
    const [actual, expected] = [
      ft.mixExperts(x, { indices, weights }, [matrices, biases], (...args) =>
        ft.linear(...args).tanh(),
      ),
      all.mul(shares.unsqueeze(-1)).sum(1),
    ].map((out) => [out, ...ft.grad(out.sin().sum(), leaves)]);
    actual.forEach((result, i) => assertClose(result.dataSync(), expected[i].dataSync()));
  });

  it('gives the same with the experts grouped, in one graph, and to the second derivative', () => {
    const leaves = [draw(70, 40), draw(70, 2), draw(5, 33, 40), draw(5, 33)];
    const [x, weights, matrices, biases] = leaves;
    const routing = { indices: ft.randint(1, 4, [70, 2], { device }), weights };
    const grouped = (rows, offsets) =>
      ft.groupedMatmul(rows, matrices.transpose(1, 2), offsets, biases);
    const weighing = (rows, offsets, weigh) => weigh(grouped(rows, offsets));
    const step = (options) => {
      const out = ft.mixExperts(x, routing, [matrices, biases], ft.linear, options);
      const grads = ft.grad(out.square().mean(), leaves, { createGraph: true });
      const penalty = grads.map((grad) => grad.square().sum()).reduce((a, b) => a.add(b));
      return [out, ...grads, ...ft.grad(penalty, leaves)].map((result) => result.detach());
    };
    const compiled = ft.compile(() => step({ grouped }), { fullgraph: true });
    const expected = step();
    for (const results of [step({ grouped }), step({ grouped: weighing }), compiled()])
      results.forEach((result, i) =>
        ft.assertClose(result, expected[i], { rtol: 1e-4, atol: 1e-4 }),
      );
    const twice = (rows, offsets, weigh) => weighing(weigh(rows), offsets, weigh);
    assertFails(() => step({ grouped: twice }), 'INVALID_ARGUMENT', /only once/);
    routing.indices.add_(2);
    assertFails(() => step({ grouped })[0].toArray(), 'INDEX_OUT_OF_RANGE');
  });

  // Each case differs from the others in something that the derivatives depend on.
  const cases = [
    [12, 2, [true, true, true]],
    [12, 2, [true, false, false]],
    [12, 2, [false, true, false]],
    [9, 2, [true, true, true]],
  ];

  /** For a new process, since an op's cache of signatures that fills up on the way costs replays. */
  const countReplays = (ft, device, cases, weighs) => {
    const { CachedBackward } = require('./dist/compile/trace/backward-cache.js');
    const replay = require('node:test').mock.method(CachedBackward.prototype, 'replay');
    const draw = (...shape) => ft.randn(shape, { device });
    const loss = (x, weights, matrices, indices) => {
      const grouped = (rows, offsets, weigh) =>
        ft.groupedMatmul(weighs ? weigh(rows) : rows, matrices, offsets);
      const expert = (rows, matrix) => rows.matmul(matrix);
      const out = ft.mixExperts(x, { indices, weights }, [matrices], expert, { grouped });
      return out.square().sum();
    };
    const gradients = (of, args) =>
      ft.grad(
        of(...args),
        args.filter(({ requiresGrad }) => requiresGrad),
      );
    const inside = ft.compile((...args) => gradients(loss, args), { fullgraph: true });
    const outside = ft.compile(loss, { fullgraph: true });
    for (const [tokens, chosen, learns] of [...cases, ...cases]) {
      const args = [draw(tokens, 8), draw(tokens, chosen), draw(4, 8, 16)];
      learns.forEach((requiresGrad, i) => (args[i].requiresGrad = requiresGrad));
      args.push(ft.randint(0, 4, [tokens, chosen], { device }));
      const expected = gradients(loss, args);
      for (const results of [inside(...args), gradients(outside, args)])
        results.forEach((result, i) => ft.assertClose(result, expected[i]));
    }
    return replay.mock.callCount();
  };

  for (const weighs of [false, true]) {
    it(`skips the derivatives of a compiled call like an earlier one${weighs ? ', with weigh' : ''}`, () => {
      assert.equal(inChild(countReplays, [device, cases, weighs]), 2 * cases.length);
    });
  }

  it("keeps none of the experts' results if they apply the weights themselves", () => {
    const [x, weights, matrices] = [draw(64, 4), draw(64, 2), draw(3, 4, 1024)];
    const routing = { indices: ft.randint(0, 3, [64, 2], { device }), weights };
    const grouped = (rows, offsets, weigh) => ft.groupedMatmul(weigh(rows), matrices, offsets);
    const allocated = () => ft.memoryStats(device).allocatedBytes;
    const before = allocated();
    const out = ft.mixExperts(x, routing, [matrices], (rows, w) => rows.matmul(w), { grouped });
    assert.ok(allocated() - before < 2 * 4 * out.numel());
    assert.ok(ft.grad(out.sum(), [x])[0].abs().sum().item() > 0);
  });

  it('takes no tokens, and refuses bad arguments by name', () => {
    const mix = (tokens, index, parameters = [draw(2, 3, 4)], expert = ft.linear) => {
      const indices = ft.full([tokens, 1], index, { dtype: 'int32', device });
      return ft.mixExperts(
        draw(tokens, 4),
        { indices, weights: draw(tokens, 1) },
        parameters,
        expert,
      );
    };
    assert.deepEqual(mix(0, 0).shape, [0, 3]);
    assertFails(() => mix(1, 2), 'INDEX_OUT_OF_RANGE', /indices must be from 0 to 1, but got 2/);
    assertFails(() => mix(1, 0, [draw(2, 1), draw(3)]), 'SHAPE_MISMATCH', /for every expert/);
    assertFails(() => mix(2, 0, undefined, (rows) => rows.sum()), 'SHAPE_MISMATCH', /\[2, width\]/);
  });
});
