import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertClose, assertSame, FLOATS, valuesOf } from '../support/numbers.mjs';
import { broadcastValues, countOf, LAYOUTS, sampler } from '../support/tensors.mjs';

/** Checks `out` against x y + bias, for stacks of matrices. */
function checkProduct(out, x, y, bias, label) {
  const [batch, [m, k], n] = [out.shape.slice(0, -2), x.shape.slice(-2), y.shape.at(-1)];
  assert.deepEqual([out.dtype, out.shape.slice(-2)], [x.dtype, [m, n]]);
  const [a, b] = [broadcastValues(x, [...batch, m, k]), broadcastValues(y, [...batch, k, n])];
  const shifts = bias ? valuesOf(bias) : [];
  const [expected, scale] = [[], []];
  for (let row = 0; row < countOf(batch) * m; row++)
    for (let column = 0; column < n; column++) {
      let total = shifts[column] ?? 0;
      let size = Math.abs(total);
      for (let i = 0; i < k; i++) {
        const term = a[row * k + i] * b[(Math.floor(row / m) * k + i) * n + column];
        total += term;
        size += Math.abs(term);
      }
      expected.push(total);
      scale.push(size);
    }
  assertClose(out, expected, { scale, ulps: 8, label });
}

onEachDevice('a product that is added to a total', (device) => {
  it('is exact on small whole numbers, at any size and in either layout', () => {
    const whole = (shape, dtype) => ft.randint(-1, 2, shape, { device }).to(dtype);
    for (const [m, k, n] of [
      [1, 64, 64],
      [3, 0, 5],
      [37, 19, 50],
      [300, 130, 272],
    ])
      for (const [dtype, totalDtype] of [
        ['float32', 'float32'],
        ['bfloat16', 'bfloat16'],
        ['bfloat16', 'float32'],
      ]) {
        const [total, x] = [whole([m, n], totalDtype), whole([m, k], dtype)];
        for (const y of [whole([k, n], dtype), whole([n, k], dtype).transpose(0, 1)]) {
          const expected = total.add(x.matmul(y));
          ft.ops.addProduct({ total, x, y });
          assert.ok(total.eq(expected).all().item(), `${[m, k, n, dtype, totalDtype]}`);
        }
      }
  });
});

onEachDevice('matrix products', (device) => {
  for (const dtype of FLOATS) {
    it(`match float64 in ${dtype} for each pair of operand layouts`, () => {
      const sample = sampler(device);
      for (const [m, k, n] of [
        [5, 7, 3],
        [16, 24, 8],
      ])
        for (const left of LAYOUTS)
          for (const right of LAYOUTS) {
            const [x, y] = [
              sample([m, k], { dtype, layout: left }),
              sample([k, n], { dtype, layout: right }),
            ];
            checkProduct(x.matmul(y), x, y, undefined, `${left} by ${right}`);
          }
    });

    it(`match float64 in ${dtype} at thin, empty and large sizes`, () => {
      const sample = sampler(device);
      for (const [m, k, n] of [
        [1, 1, 1],
        [1, 9, 4],
        [4, 9, 1],
        [6, 1, 5],
        [0, 3, 2],
        [2, 3, 0],
        [3, 0, 2],
        [67, 131, 83],
        [4, 4099, 8],
      ])
        for (const layout of ['dense', 'transposed']) {
          const [x, y] = [sample([m, k], { dtype, layout }), sample([k, n], { dtype, layout })];
          checkProduct(x.matmul(y), x, y, undefined, `${layout} ${[m, k, n]}`);
        }
    });

    it(`broadcast stacks of ${dtype} matrices`, () => {
      const sample = sampler(device);
      for (const [left, right, batch] of [
        [[3], [3], [3]],
        [[3], [], [3]],
        [[], [2], [2]],
        [[2, 1], [3], [2, 3]],
        [[0], [1], [0]],
      ])
        for (const layout of LAYOUTS) {
          const [x, y] = [
            sample([...left, 3, 8], { dtype, layout }),
            sample([...right, 8, 5], { dtype, layout }),
          ];
          const out = x.matmul(y);
          assert.deepEqual(out.shape, [...batch, 3, 5]);
          checkProduct(out, x, y, undefined, layout);
        }
    });

    it(`linear adds a bias in ${dtype}`, () => {
      const sample = sampler(device);
      for (const [rows, k, n] of [
        [[2, 3], 7, 5],
        [[16], 32, 24],
        [[1], 8, 1],
        [[2], 0, 3],
        [[0], 4, 3],
      ])
        for (const layout of LAYOUTS) {
          const [x, weight, bias] = [[...rows, k], [n, k], [n]].map((shape) =>
            sample(shape, { dtype, layout }),
          );
          checkProduct(ft.linear(x, weight, bias), x, weight.transpose(0, 1), bias, layout);
          checkProduct(ft.linear(x, weight), x, weight.transpose(0, 1), undefined, layout);
        }
    });
  }

  it('take a vector on either side', () => {
    const vector = ft.tensor([1, 2], { device });
    const matrix = ft.tensor(
      [
        [1, 2],
        [3, 4],
      ],
      { device },
    );
    assert.equal(vector.matmul(vector).toArray(), 5);
    assert.deepEqual(vector.matmul(matrix).toArray(), [7, 10]);
    assert.deepEqual(matrix.matmul(vector).toArray(), [5, 11]);
    assert.deepEqual(vector.matmul(matrix.expand([3, 2, 2])).toArray(), [
      [7, 10],
      [7, 10],
      [7, 10],
    ]);
    assertSame(ft.linear(vector, matrix), matrix.matmul(vector));
  });

  it('keep NaN and infinities to their own rows', () => {
    const x = ft.tensor(
      [
        [NaN, 1],
        [Infinity, 1],
        [2, 1],
      ],
      { device },
    );
    assert.deepEqual(
      x
        .matmul(
          ft.tensor(
            [
              [1, 0],
              [1, 1],
            ],
            { device },
          ),
        )
        .toArray(),
      [
        [NaN, NaN],
        [Infinity, NaN],
        [3, 1],
      ],
    );
  });

  it('takes a transposed weight under autocast, and gives it a gradient in its own layout', () => {
    const [x, weight] = [
      [5, 3],
      [4, 3],
    ].map((shape) =>
      Object.assign(ft.randint(-3, 4, shape).to('float32').to(device), { requiresGrad: true }),
    );
    const transposed = weight.transpose(0, 1);
    const [grad] = ft.grad(x.matmul(transposed).sum(), [transposed]);
    assert.deepEqual(grad.strides, transposed.strides);
    const [actual, expected] = [() => x.matmul(transposed), () => ft.linear(x, weight)].map(
      (fn) => {
        const out = ft.autocast('bfloat16', fn);
        return [out, ...ft.grad(out.sum(), [x, weight])].map((result) => result.toArray());
      },
    );
    assert.deepEqual(actual, expected);
  });
});
