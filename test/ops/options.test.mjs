import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { assertClose, assertSame, FLOATS, valuesOf } from '../support/numbers.mjs';
import { sampler } from '../support/tensors.mjs';

onEachDevice("PyTorch's keyword arguments", (device) => {
  const tensor = (values, dtype, requiresGrad) =>
    ft.tensor(values, { dtype, device, requiresGrad });

  for (const [name, sign] of Object.entries({ add: 1, sub: -1 })) {
    it(`alpha scales the operand of ${name} and ${name}_, with one rounding`, () => {
      const sample = sampler(device);
      for (const dtype of FLOATS) {
        // In float16 the product alone would overflow.
        const x = sample([40], { dtype, low: 5e4, high: 6e4 });
        const y = sample([40], { dtype, low: 3e4, high: 4e4 });
        const [alpha, terms] = [-2.3 * sign, valuesOf(y)];
        const expected = valuesOf(x).map((value, i) => value - 2.3 * terms[i]);
        const sum = x[name](y, { alpha });
        assert.equal(sum.dtype, dtype);
        assertClose(sum, expected, { scale: 1e5 });
        assert.equal(x[`${name}_`](y, { alpha }), x);
        assertSame(x, sum);
      }
      const whole = tensor([2 ** 24 + 1], 'int32');
      assert.equal(whole[name](whole, { alpha: 2 * sign }).item(), 3 * (2 ** 24 + 1));
      const [one, half] = [tensor([1]), { alpha: sign / 2 }];
      assert.equal(one[name](4, half).item(), 3);
      assert.equal(one[name](tensor([3], 'int32'), half).item(), 2.5);
      assertFails(() => whole[name](whole, { alpha: 0.5 }), 'DTYPE_MISMATCH', /alpha/);
    });

    it(`alpha scales the gradient of ${name} and ${name}_`, () => {
      for (const method of [name, `${name}_`]) {
        const [x, y] = [tensor([1], 'float32', true), tensor([1], 'float32', true)];
        x.clone()[method](y, { alpha: 3 }).backward();
        assert.deepEqual([x.grad.item(), y.grad.item()], [1, 3 * sign]);
      }
    });
  }

  it('roundingMode rounds the quotient of div and div_', () => {
    const quotients = { floor: [3, -4, -4, 3, -2], trunc: [3, -3, -3, 3, -2] };
    for (const [roundingMode, expected] of Object.entries(quotients))
      for (const dtype of [...FLOATS, 'int32']) {
        const [x, y] = [tensor([7, -7, 7, -7, 2], dtype), tensor([2, 2, -2, -2, -1], dtype)];
        assertSame(x.div(y, { roundingMode }), tensor(expected, dtype));
        assert.equal(x.div_(y, { roundingMode }), x);
        assertSame(x, tensor(expected, dtype));
      }
    const seven = tensor([7], 'int32');
    assert.equal(seven.div(2, { roundingMode: null }).item(), 3.5);
    assertFails(() => seven.div(2, { roundingMode: 'round' }), 'INVALID_ARGUMENT', /roundingMode/);
    assertFails(() => seven.div_(tensor([2]), { roundingMode: 'floor' }), 'DTYPE_MISMATCH');
  });

  it('to takes a device and then a dtype, for a tensor and for a module', () => {
    const moved = [
      ft.ones([1]).to(device, 'float16'),
      new ft.nn.Linear(1, 1).to(device, 'float16').weight,
    ];
    for (const x of moved) assert.deepEqual([x.device, x.dtype], [device, 'float16']);
    assertFails(() => ft.ones([1]).to('float16', device), 'INVALID_ARGUMENT', /first of two/);
    assertFails(() => ft.ones([1]).to(device, true), 'INVALID_ARGUMENT', /dtype/);
  });

  it('dtype casts the input of work along a dim, under autocast too', () => {
    for (const name of ['softmax', 'logSoftmax', 'cumsum', 'sum', 'mean'])
      for (const from of ['bfloat16', 'int32'])
        for (const dtype of ['float32', 'float16']) {
          const x = sampler(device)([5, 3], { dtype: from });
          const expected = x.to(dtype)[name](0);
          const call = () => x[name](0, { dtype });
          for (const result of [call(), ft.autocast('bfloat16', call)])
            assertSame(result, expected);
        }
    assert.equal(
      tensor([2 ** 30, 2 ** 30], 'int32')
        .sum(null, { dtype: 'float32' })
        .item(),
      2 ** 31,
    );
  });

  it('paddingIdx keeps the gradient from its row, and leaves its values', () => {
    const ids = tensor([2, 0, 2, 1], 'int32');
    for (const wrap of [(fn) => fn, ft.compile])
      for (const paddingIdx of [2, -1]) {
        const table = tensor([[1], [2], [3]], 'float32', true);
        const rows = wrap(() => ft.embedding(ids, table, { paddingIdx }))();
        rows.sum().backward();
        assert.deepEqual(valuesOf(rows), [3, 1, 3, 2]);
        assert.deepEqual(valuesOf(table.grad), [1, 1, 0]);
      }
    const layer = new ft.nn.Embedding(3, 1, { paddingIdx: -3, device });
    layer.forward(ids).sum().backward();
    assert.deepEqual([layer.paddingIdx, valuesOf(layer.weight)[0]], [0, 0]);
    assert.deepEqual(valuesOf(layer.weight.grad), [0, 1, 2]);
    assertFails(
      () => ft.embedding(ids, layer.weight, { paddingIdx: 3 }),
      'INVALID_ARGUMENT',
      /-3 to 2/,
    );
  });
});
