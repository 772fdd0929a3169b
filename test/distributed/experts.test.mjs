import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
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

  it('gives the same bits with the experts grouped, where no gradient is needed', () => {
    const [x, weights, matrices, biases] = [
      draw(70, 40),
      draw(70, 2),
      draw(5, 33, 40),
      draw(5, 33),
    ];
    const routing = { indices: ft.randint(1, 4, [70, 2], { device }), weights };
    let calls = 0;
    const grouped = (rows, offsets) => {
      calls += 1;
      return ft.groupedMatmul(rows, matrices.transpose(1, 2), offsets, biases);
    };
    const mix = () => ft.mixExperts(x, routing, [matrices, biases], ft.linear, { grouped });
    assert.deepEqual(ft.noGrad(mix).toArray(), mix().toArray());
    assert.equal(calls, device === 'cpu' ? 1 : 0);
    routing.indices.add_(2);
    assertFails(() => ft.noGrad(mix).toArray(), 'INDEX_OUT_OF_RANGE');
  });

  it('multiplies groups with a bias alike with and without a gradient', () => {
    const [x, matrices, biases] = [draw(9, 4), draw(3, 4, 5), draw(3, 5)];
    const offsets = ft.tensor([2, 2, 7], { dtype: 'int32', device });
    const expected = ft.cat([
      x.slice(0, 0, 2).matmul(matrices.at(0)).add(biases.at(0)),
      x.slice(0, 2, 7).matmul(matrices.at(2)).add(biases.at(2)),
      ft.zeros([2, 5], { device }),
    ]);
    const product = () => ft.groupedMatmul(x, matrices, offsets, biases);
    for (const out of [product(), ft.noGrad(product)]) ft.assertClose(out, expected);
    const [[actual], [wanted]] = [product(), expected].map((out) => ft.grad(out.sum(), [biases]));
    ft.assertClose(actual, wanted);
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
