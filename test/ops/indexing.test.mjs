// What small fixtures cannot show: large sizes, repeated indices, bad values and graph breaks.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { mergeSorted } from '../../dist/ops/indexing/sorting.js';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertClose, assertSame, valuesOf } from '../support/numbers.mjs';
import { mapLines, sampler } from '../support/tensors.mjs';

onEachDevice('indexing and order', (device) => {
  const ints = (values) => ft.tensor(values, { dtype: 'int32', device });
  const sample = sampler(device);
  afterEach(() => ft.setDeterministic(false));

  it('gather over many blocks of points', () => {
    const x = sample([37, 301], { layout: 'transposed' });
    const index = sample([37, 77], { dtype: 'int32', low: 0, high: 301 });
    const places = index.toArray();
    const expected = mapLines(x, 1, (line, row) => places[row].map((place) => line[place]));
    assertClose(x.gather(1, index), expected, { ulps: 0 });
  });

  it('sort stably, in both ways, at lengths around the powers of two', () => {
    for (const length of [1, 2, 3, 16, 17, 1000])
      for (const descending of [false, true]) {
        const whole = sample([3, length], { dtype: 'int32' }).to('float32');
        const x = whole.maskedFill(whole.eq(9), NaN);
        const rank = (value) => (Number.isNaN(value) ? 99 : value) * (descending ? -1 : 1);
        const expected = mapLines(x, 1, (line) =>
          [...line.keys()].sort((a, b) => rank(line[a]) - rank(line[b])),
        );
        assertClose(x.argsort(1, { descending }), expected);
        assertClose(mergeSorted(x, 1, descending), expected);
      }
  });

  it('scatter in order under setDeterministic', () => {
    const index = sample([2, 3000], { dtype: 'int32', low: 0, high: 5 });
    const [src, x] = [sample([2, 3000], { high: 9.1 }), ft.zeros([2, 5], { device })];
    const places = index.toArray();
    const inOrder = (combine) =>
      mapLines(src, 1, (line, row) =>
        line.reduce(
          (bins, value, i) => bins.with(places[row][i], combine(bins[places[row][i]], value)),
          [0, 0, 0, 0, 0],
        ),
      );
    const sums = inOrder((sum, value) => Math.fround(sum + value));
    assertClose(x.scatterAdd(1, index, src), sums, { ulps: 64 });
    assertClose(x.scatterReduce(1, index, src, 'amax'), inOrder(Math.max), { ulps: 0 });
    ft.setDeterministic(true);
    assertClose(x.scatterAdd(1, index, src), sums, { ulps: 0 });
    assertClose(
      x.scatter(1, index, src),
      inOrder((_, value) => value),
      { ulps: 0 },
    );
  });

  it('add 16-bit floats in float32', () => {
    const ones = ft.ones([1, 1024], { dtype: 'bfloat16', device });
    const first = ft.zerosLike(ones, { dtype: 'int32' });
    assert.equal(ft.zerosLike(ones).scatterAdd(1, first, ones).max().item(), 1024);
  });

  it('multiply a long line in parts', () => {
    const x = ft.ones([2500, 2], { device });
    x.slice(0, 0, null, 500).fill_(2);
    x.requiresGrad = true;
    assert.deepEqual(x.prod(0).toArray(), [32, 32]);
    assertSame(ft.grad(x.prod(0).sum(), x)[0], x.reciprocal().mul(32));
  });

  it('report a bad index or an overflow by the next read, and then work again', () => {
    const x = ft.ones([2, 3], { device });
    const column = x.narrow(1, 0, 1);
    for (const bad of [3, -1, -(2 ** 31)]) {
      const [list, index] = [ints([bad]), ints([[0], [bad]])];
      for (const run of [
        () => x.gather(1, index),
        () => x.scatter(1, index, 5),
        () => x.scatterAdd(1, index, x),
        () => x.indexSelect(1, list),
        () => x.indexAdd(1, list, column),
        () => x.indexCopy(1, list, column),
        () => ft.oneHot(list, 3),
        () => list.bincount({ size: 3 }),
        () => ft.nllLoss(x, index.squeeze(1)),
      ])
        assertFails(
          () => run().toArray(),
          'INDEX_OUT_OF_RANGE',
          new RegExp(`index ${bad} .* less than 3`),
        );
    }
    const weights = ft.ones([2, 3, 1], { device });
    for (const offsets of [
      [2, 1],
      [1, 3],
    ])
      assertFails(
        () => ft.groupedMatmul(x, weights, ints(offsets)).toArray(),
        'INDEX_OUT_OF_RANGE',
      );
    for (const outputSize of [2, 4])
      assertFails(
        () => x.repeatInterleave(ints([1, 2]), 0, { outputSize }).toArray(),
        'INDEX_OUT_OF_RANGE',
      );
    const large = ints([[2 ** 30, 2 ** 30]]);
    assertFails(
      () => large.scatterAdd(1, ints([[0]]), large).toArray(),
      'INVALID_ARGUMENT',
      /overflow/,
    );
    assertFails(() => large.prod(1).toArray(), 'INVALID_ARGUMENT', /overflow/);
    assert.deepEqual(x.gather(1, ints([[2]])).toArray(), [[1]]);
  });

  it('follow an assignment to a slice with gradients, eager and compiled', () => {
    const assigned = (x, y) => {
      const z = x.mul(2);
      z.slice(0, 1).slice(1, 0, 3, 2).copy_(y);
      z.slice(0, 0, 1).mul_(3);
      return [z, ...ft.grad(z.mul(ft.arange(3, { device }).add(1)).sum(), [x, y])];
    };
    for (const run of [assigned, ft.compile(assigned, { fullgraph: true })]) {
      const [x, y] = [[2, 3], [2]].map((shape) => ft.ones(shape, { device, requiresGrad: true }));
      assert.deepEqual(run(x, y).map(valuesOf), [
        [6, 6, 6, 1, 2, 1],
        [6, 12, 18, 0, 4, 0],
        [1, 3],
      ]);
    }
  });

  it('stay in one graph when told the size', () => {
    const sized = (x) => [
      x.nonzero({ size: 3 }),
      x.maskedSelect(x.gt(1), { size: 2, fillValue: 7 }),
      x.bincount({ size: 3 }),
      x.repeatInterleave(x, 0, { outputSize: 3 }),
      x.argsort(),
    ];
    const compiled = ft.compile(sized, { fullgraph: true });
    for (let call = 0; call < 3; call++)
      assert.deepEqual(compiled(ints([2, 0, 1])).map(valuesOf), [
        [0, 2, -1],
        [2, 7],
        [1, 1, 1],
        [2, 2, 1],
        [1, 2, 0],
      ]);
    assertFails(
      () => ft.compile((x) => x.nonzero(), { fullgraph: true })(ints([1])),
      'GRAPH_BREAK',
    );
  });

  it('name the argument that is wrong, and leave a target as it was', () => {
    const x = ft.ones([2, 3], { device });
    assertFails(() => x.gather(1, x), 'DTYPE_MISMATCH', /gather: index must be int32/);
    assertFails(() => x.gather(1, ints([0])), 'SHAPE_MISMATCH', /gather: index must be of rank 2/);
    assertFails(
      () => x.scatter_(0, ints([[0, 0]]), ft.ones([1, 1], { device })),
      'SHAPE_MISMATCH',
      /scatter_: src/,
    );
    assertFails(() => x.indexAdd_(0, ints([0]), x), 'SHAPE_MISMATCH', /indexAdd_: source/);
    assertFails(
      () => x.maskedFill_(ft.ones([2, 2, 3], { device }).gt(0), 0),
      'SHAPE_MISMATCH',
      /maskedFill_/,
    );
    assertFails(() => x.slice(1, 0, 2, -1), 'INVALID_ARGUMENT', /slice: step/);
    assertFails(() => ft.pad(x, [3, 0], { mode: 'reflect' }), 'SHAPE_MISMATCH', /pad: pads/);
    assertFails(() => ft.einsum('ij,jk', x, x), 'SHAPE_MISMATCH', /einsum: operands\[1\]/);
    assertFails(() => ft.einsum('ij->ik', x), 'INVALID_ARGUMENT', /einsum: equation/);
    assertFails(() => ft.conv1d(x, ft.ones([1, 2, 4], { device })), 'SHAPE_MISMATCH', /conv1d: x/);
    assertSame(x, ft.onesLike(x));
  });
});

onEachDevice('comparing tensors', (device) => {
  const of = (values, dtype) => ft.tensor(values, { dtype, device });

  it('treats NaN, infinities and large integers exactly', () => {
    assert.ok(ft.allclose(of([1, Infinity]), of([1.000001, Infinity])));
    assert.ok(!ft.allclose(of([1e30]), of([Infinity])));
    assert.ok(!ft.allclose(of([NaN]), of([NaN])));
    assert.ok(ft.allclose(of([NaN]), of([NaN]), { equalNan: true }));
    assert.ok(ft.equal(of([1, 2]), of([1, 2])) && !ft.equal(of([1, 1]), of([1])));
    assertFails(
      () => ft.assertClose(of([2 ** 30], 'int32'), of([2 ** 30 + 1], 'int32')),
      'NOT_CLOSE',
    );
  });

  it('says where the worst difference is', () => {
    ft.assertClose(of([1, 2]), ft.tensor([1, 2.000001]));
    const message = /2 of 4 elements .* at \[1, 0\]: 3, where 7 was expected/;
    assertFails(
      () =>
        ft.assertClose(
          of([
            [1, 2],
            [3, 4],
          ]),
          of([
            [2, 2],
            [7, 4],
          ]),
        ),
      'NOT_CLOSE',
      message,
    );
  });
});
