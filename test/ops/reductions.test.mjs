import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertClose, assertSame, DTYPES, FLOATS, sum, valuesOf } from '../support/numbers.mjs';
import { LAYOUTS, mapLines, sampler } from '../support/tensors.mjs';

/** Positions from the largest value down: NaN first, and the earlier of equals first. */
const ranking = (line) =>
  [...line.keys()].sort(
    (a, b) => Number.isNaN(line[b]) - Number.isNaN(line[a]) || line[b] - line[a] || a - b,
  );
const first = (line) => line.reduce((best, value, i) => (value > line[best] ? i : best), 0);
const magnitude = (line) => sum(line.map(Math.abs));

function running(line) {
  let total = 0;
  return line.map((value) => (total += value));
}

function checkReductions(x, dim, label) {
  const per = (reduce) => mapLines(x, dim, (line) => [reduce(line)]);
  const length = x.shape.at(dim);
  const scale = per(magnitude);
  assert.deepEqual(x.sum(dim).shape, x.shape.toSpliced(dim, 1));
  assertClose(x.sum(dim), per(sum), { scale, label });
  if (FLOATS.includes(x.dtype))
    assertClose(
      x.mean(dim),
      per((line) => sum(line) / length),
      { scale: scale.map((s) => s / length), label },
    );
  if (length === 0) return;
  assertClose(
    x.max(dim),
    per((line) => line[first(line)]),
    { ulps: 0, label },
  );
  assertClose(
    x.min(dim),
    per((line) => line.reduce((a, b) => Math.min(a, b))),
    { ulps: 0, label },
  );
  assertClose(x.argmax(dim), per(first), { label });
}

function checkScans(x, dim, k, label) {
  const scale = mapLines(x, dim, (line) => running(line.map(Math.abs)));
  assertClose(x.cumsum(dim), mapLines(x, dim, running), { scale, ulps: 8, label });
  const { values, indices } = x.topk(k, { dim });
  assertClose(
    indices,
    mapLines(x, dim, (line) => ranking(line).slice(0, k)),
    { label },
  );
  assertClose(
    values,
    mapLines(x, dim, (line) =>
      ranking(line)
        .slice(0, k)
        .map((i) => line[i]),
    ),
    { ulps: 0, label },
  );
}

onEachDevice('reductions', (device) => {
  for (const dtype of DTYPES) {
    it('scans lines on either side of each length that a GPU cuts them at, in both directions', () => {
      for (const length of [256, 257, 2048, 2049, 2048 * 257 + 1, 2048 * 2048 + 5]) {
        const terms = Array.from({ length }, (_, i) => ((i * 7) % 5) - 2 + Number(i % 1000 === 0));
        const x = ft.tensor(Float32Array.from(terms), { device, requiresGrad: true });
        const sums = x.cumsum(0);
        sums.backward(x.detach());
        assert.deepEqual(sums.dataSync(), Float32Array.from(running(terms)));
        assert.deepEqual(x.grad.dataSync(), Float32Array.from(running(terms.reverse())).reverse());
      }
    });

    it(`match float64 in ${dtype}, along each dim of each layout`, () => {
      const sample = sampler(device);
      for (const shape of [[1], [3, 5, 17], [2, 0, 3]])
        for (const layout of LAYOUTS)
          for (const dim of [...shape.keys(), -1]) {
            const x = sample(shape, { dtype, layout });
            checkReductions(x, dim, `${layout}, dim ${dim}`);
            checkScans(x, dim, Math.min(shape.at(dim), 3), `${layout}, dim ${dim}`);
          }
    });
  }

  for (const [title, shape, dim] of [
    ['one line cut into pieces', [70_001], 0],
    ['a few lines cut into pieces', [3, 9001], 1],
    ['columns, many abreast', [1001, 37], 0],
    ['columns, few abreast', [9001, 3], 0],
    ['many short lines', [5003, 3], 1],
    ['a middle dim', [3, 300, 40], 1],
  ]) {
    it(`match float64 over ${title}`, () => {
      const sample = sampler(device);
      for (const dtype of ['float32', 'bfloat16', 'int32'])
        checkReductions(sample(shape, { dtype }), dim, dtype);
    });
  }

  it('scan and rank long lines', () => {
    const sample = sampler(device);
    for (const dtype of ['float32', 'float16', 'int32']) {
      checkScans(sample([2, 1031], { dtype }), 1, 40, dtype);
      checkScans(sample([70, 9], { dtype }), 0, 70, dtype);
    }
  });

  it('take all dims, several, and keepdim', () => {
    const x = sampler(device)([2, 3, 4], { dtype: 'int32', layout: 'transposed' });
    assert.deepEqual(x.sum().toArray(), sum(valuesOf(x)));
    assert.equal(x.argmax().item(), first(valuesOf(x)));
    assertSame(x.sum([2, 0]), x.sum(2).sum(0));
    assertSame(x.max([0, -1], { keepdim: true }), x.max(2).max(0).view([1, 3, 1]));
    assert.deepEqual(x.min(null, { keepdim: true }).shape, [1, 1, 1]);
    assert.equal(ft.tensor(3, { device }).mean().toArray(), 3);
  });

  it('add 16-bit floats in float32', () => {
    for (const dtype of ['float16', 'bfloat16']) {
      const ones = ft.ones([8192], { dtype, device });
      assert.deepEqual([ones.sum().item(), ones.cumsum(0).at(8191).item()], [8192, 8192]);
      assert.equal(ones.narrow(0, 0, 4097).sum(0, { dtype: 'float32' }).item(), 4097);
    }
    assert.equal(ft.full([100], 60_000, { dtype: 'float16', device }).mean().item(), 60_000);
  });

  it('let NaN win, and cope with infinities', () => {
    const x = ft.tensor(
      [
        [1, NaN, 3, NaN],
        [-Infinity, -Infinity, -Infinity, -Infinity],
        [0, Infinity, -Infinity, 2],
      ],
      { device },
    );
    assert.deepEqual(x.max(1).toArray(), [NaN, -Infinity, Infinity]);
    assert.deepEqual(x.min(1).toArray(), [NaN, -Infinity, -Infinity]);
    assert.deepEqual(x.argmax(1).toArray(), [1, 0, 1]);
    assert.deepEqual(x.sum(1).toArray(), [NaN, -Infinity, NaN]);
    assert.deepEqual(x.topk(3).indices.toArray(), [
      [1, 3, 2],
      [0, 1, 2],
      [1, 3, 0],
    ]);
  });

  it('give the standard deviation of values whose squares leave the range of float32', () => {
    for (const size of [1e30, 1e-30]) {
      const x = ft.tensor([-size, 0, size], { device, requiresGrad: true });
      const spread = x.std();
      assertClose(spread, [size]);
      assertClose(ft.grad(spread, [x])[0], [-0.5, 0, 0.5], { scale: 1 });
    }
  });

  it('give the norms and directions of values whose powers leave the range of float32', () => {
    for (const size of [1e30, 1e-30]) {
      const x = ft.tensor([[3 * size, -4 * size]], { device, requiresGrad: true });
      assertClose(x.norm().div(size), [5]);
      assertClose(x.norm(-2).div(size), [2.4]);
      assertClose(ft.grad(x.norm(), [x])[0], [0.6, -0.8]);
      const direction = ft.normalize(x, { eps: 0 });
      assertClose(direction, [0.6, -0.8]);
      assertClose(ft.grad(direction.select(1, 0).sum(), [x])[0].mul(size), [0.128, 0.096]);
      assertClose(ft.cosineSimilarity(x, x.neg(), { eps: 0 }), [-1]);
    }
    assertClose(ft.tensor([10, 1], { device }).norm(50), [10]);
  });

  it('have nothing to choose from in an empty line', () => {
    for (const name of ['max', 'min', 'argmax'])
      assertFails(
        () => ft.zeros([2, 0], { device })[name](1),
        'SHAPE_MISMATCH',
        /something to choose/,
      );
  });
});
