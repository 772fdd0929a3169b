import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { assertFails } from '../support/errors.mjs';
import { DTYPES, FLOATS } from '../support/numbers.mjs';

const of = (dtype, shape = [2]) => ft.ones(shape, { dtype, device: 'meta' });

describe('dtype rules', () => {
  it('gives float32 for numbers, bool for booleans and int32 for integer arrays', () => {
    const cases = {
      float32: [1, [1, 2], [], new Float64Array(1), new Float32Array(1)],
      bool: [true, [[false]]],
      int32: [Int8Array, Uint8Array, Int16Array, Int32Array, Uint32Array, BigInt64Array].map(
        (Type) => new Type(1),
      ),
    };
    for (const [dtype, inputs] of Object.entries(cases))
      for (const data of inputs) assert.equal(ft.tensor(data).dtype, dtype);
    assert.deepEqual([ft.full([1], 2).dtype, ft.full([1], true).dtype], ['float32', 'bool']);
  });

  it('gives int32 for positions and counts', () => {
    const x = of('float32');
    for (const made of [
      ft.arange(2),
      ft.randint(0, 2, [1]),
      x.argmax(),
      x.topk(1).indices,
      x.gt(0).sum(),
    ])
      assert.equal(made.dtype, 'int32');
  });

  it('refuses integers that int32 cannot hold', () => {
    assertFails(
      () => ft.tensor(Uint32Array.of(0, 2 ** 31)),
      'INVALID_ARGUMENT',
      /data\[1\].*int32/,
    );
    assertFails(() => ft.tensor(BigInt64Array.of(2n ** 40n)), 'INVALID_ARGUMENT', /int32/);
    assertFails(() => ft.arange(2 ** 31 - 1, 2 ** 31 + 1), 'INVALID_ARGUMENT', /int32/);
    assertFails(() => ft.randint(0, 2 ** 31 + 1, [1]), 'INVALID_ARGUMENT', /high/);
  });

  it("gives a number the tensor's dtype, and refuses a fraction with int32", () => {
    for (const dtype of [...FLOATS, 'int32']) assert.equal(of(dtype).mul(2).dtype, dtype);
    for (const name of ['add', 'mul', 'pow', 'lt', 'maximum', 'add_', 'fill_', 'clamp'])
      assertFails(() => of('int32')[name](0.5), 'DTYPE_MISMATCH', /whole number/);
  });

  it('always divides to a float', () => {
    for (const dtype of DTYPES) {
      const expected = FLOATS.includes(dtype) ? dtype : 'float32';
      assert.deepEqual(
        [of(dtype).div(0.5).dtype, of(dtype).div(of(dtype)).dtype],
        [expected, expected],
      );
    }
  });

  it('promotes mixed tensors as PyTorch does', () => {
    for (const [a, b, expected] of [
      [of('float16'), of('bfloat16'), 'float32'],
      [of('float16'), of('float32'), 'float32'],
      [of('int32'), of('bfloat16'), 'bfloat16'],
      [of('bool'), of('int32'), 'int32'],
      [of('bfloat16'), of('float32', []), 'bfloat16'],
      [of('int32'), of('float16', []), 'float16'],
      [of('float16', []), of('float32', []), 'float32'],
    ])
      assert.deepEqual([a.add(b).dtype, b.mul(a).dtype], [expected, expected]);
  });

  it('refuses an in-place result that the target cannot hold', () => {
    assertFails(() => of('int32').add_(of('float32')), 'DTYPE_MISMATCH', /target/);
    assertFails(() => of('int32').div_(2), 'DTYPE_MISMATCH', /target/);
    assertFails(() => of('bool').add_(1), 'DTYPE_MISMATCH', /target/);
  });
});
