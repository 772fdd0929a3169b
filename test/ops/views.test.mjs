import assert from 'node:assert/strict';
import fc from 'fast-check';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { valuesOf } from '../support/numbers.mjs';
import { countOf, indicesOf, positionOf } from '../support/tensors.mjs';

// The model of a view is its shape and, for each of its elements, the base element that it shows.
const remap = (model, shape, source) => ({
  shape,
  cells: indicesOf(shape).map((index) => model.cells[positionOf(source(index), model.shape)]),
});

/** Each takes a tensor, its model and three arbitrary numbers, and gives the next pair. */
const MOVES = {
  transpose(x, model, [i, j]) {
    const [a, b] = [i % x.ndim, j % x.ndim];
    const swap = (list) => list.with(a, list[b]).with(b, list[a]);
    return [x.transpose(a, b - x.ndim), remap(model, swap(model.shape), swap)];
  },
  permute: (x, model) => [
    x.permute(x.shape.map((_, dim) => (dim + 1) % x.ndim)),
    remap(model, [...model.shape.slice(1), model.shape[0]], (index) => [
      index.at(-1),
      ...index.slice(0, -1),
    ]),
  ],
  narrow(x, model, [i, j, k]) {
    const dim = i % x.ndim;
    const start = j % Math.max(model.shape[dim], 1);
    const length = model.shape[dim] - start - (k % 2 && model.shape[dim] > start ? 1 : 0);
    return [
      x.narrow(dim, start, length),
      remap(model, model.shape.with(dim, length), (index) => index.with(dim, index[dim] + start)),
    ];
  },
  unbind(x, model, [i, j]) {
    const dim = i % x.ndim;
    if (x.ndim === 1 || model.shape[dim] === 0) return [x, model];
    const at = j % model.shape[dim];
    return [
      x.unbind(dim)[at],
      remap(model, model.shape.toSpliced(dim, 1), (index) => index.toSpliced(dim, 0, at)),
    ];
  },
  expand(x, model, [i, j]) {
    if (x.ndim >= 6) return [x, model];
    const dim = i % (x.ndim + 1);
    const shape = model.shape.toSpliced(dim, 0, 1 + (j % 2));
    return [
      x.unsqueeze(dim).expand(shape),
      remap(model, shape, (index) => index.toSpliced(dim, 1)),
    ];
  },
  reshape(x, model, choices) {
    let rest = model.cells.length;
    const shape = choices.map((choice) => {
      const size = [1, 2, 3, 4, 6].filter((divisor) => rest % divisor === 0).at(-(choice % 2)) ?? 1;
      rest /= size;
      return size;
    });
    return [x.reshape([...shape, -1]), { shape: [...shape, rest], cells: model.cells }];
  },
};

/** Whether some strides show these cells in this shape. */
function isStrided({ shape, cells }) {
  const steps = shape.map((size, dim) =>
    size > 1 ? cells[countOf(shape.slice(dim + 1))] - cells[0] : 0,
  );
  return indicesOf(shape).every(
    (index, at) => cells[at] === index.reduce((cell, i, dim) => cell + i * steps[dim], cells[0]),
  );
}

const chains = fc.tuple(
  fc.array(fc.integer({ min: 1, max: 4 }), { minLength: 1, maxLength: 4 }),
  fc.array(
    fc.tuple(
      fc.constantFrom(...Object.keys(MOVES)),
      fc.array(fc.nat(59), { minLength: 3, maxLength: 3 }),
    ),
    { minLength: 1, maxLength: 6 },
  ),
);

onEachDevice('views', (device) => {
  it('show, share and send gradients to the elements that an index model names', () => {
    const property = fc.property(chains, ([shape, moves]) => {
      const base = ft.arange(countOf(shape), { dtype: 'float32', device, requiresGrad: true });
      let [x, model] = [base.view(shape), { shape, cells: valuesOf(base) }];
      let shares = true;
      for (const [name, choices] of moves) {
        [x, model] = MOVES[name](x, model, choices);
        shares &&= isStrided(model);
        assert.deepEqual([x.shape, valuesOf(x)], [model.shape, model.cells]);
      }

      x.backward(ft.arange(x.numel(), { dtype: 'float32', device }).view(x.shape));
      const expected = new Array(base.numel()).fill(0);
      model.cells.forEach((cell, at) => (expected[cell] += at));
      assert.deepEqual(valuesOf(base.grad), expected);

      ft.noGrad(() => base.add_(1000));
      assert.deepEqual(
        valuesOf(x),
        model.cells.map((cell) => cell + (shares ? 1000 : 0)),
      );
    });
    fc.assert(property, { seed: 1, numRuns: 300 });
  });

  it('refuse a view that needs a copy, where reshape makes one', () => {
    const x = ft.arange(6, { device }).view([2, 3]).transpose(0, 1);
    assert.deepEqual(
      [x.strides, x.isContiguous(), x.contiguous().strides],
      [[1, 3], false, [2, 1]],
    );
    assertFails(() => x.view([6]), 'SHAPE_MISMATCH', /reshape/);
    assert.deepEqual(x.reshape([6]).toArray(), [0, 3, 1, 4, 2, 5]);
  });

  it('split, select, squeeze and flatten as PyTorch does', () => {
    const x = ft.arange(5, { device });
    assert.deepEqual(
      x.split(2).map((part) => part.toArray()),
      [[0, 1], [2, 3], [4]],
    );
    assert.deepEqual(
      [x.select(0, -1).toArray(), x.narrow(0, -2, 2).toArray(), x.narrow(0, 5, 0).toArray()],
      [4, [3, 4], []],
    );
    const y = ft.zeros([1, 2, 1, 3], { device });
    assert.deepEqual(
      [y.squeeze(), y.squeeze(-2), y.squeeze(1), y.flatten(1, 2)].map(({ shape }) => shape),
      [
        [2, 3],
        [1, 2, 3],
        [1, 2, 1, 3],
        [1, 2, 3],
      ],
    );
  });

  it('share memory through contiguous, to and detach, but not through clone', () => {
    const x = ft.zeros([2], { device });
    const others = [x.contiguous(), x.to(device), x.to('float32'), x.detach(), x.clone()];
    x.fill_(1);
    assert.deepEqual(
      others.map((other) => other.sum().item()),
      [2, 2, 2, 2, 0],
    );
  });
});
