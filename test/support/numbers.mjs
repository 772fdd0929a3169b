import assert from 'node:assert/strict';

export const FLOATS = ['float32', 'float16', 'bfloat16'];
export const DTYPES = [...FLOATS, 'int32', 'bool'];

const FORMATS = {
  float32: { bits: 23, least: -126, most: 127 },
  float16: { bits: 10, least: -14, most: 15 },
  bfloat16: { bits: 7, least: -126, most: 127 },
};

/** The distance between neighbouring values of `dtype`, around `value`. */
export function spacing(dtype, value) {
  const { bits, least } = FORMATS[dtype];
  return 2 ** (Math.max(Math.floor(Math.log2(Math.abs(value))), least) - bits);
}

/** What a tensor of `dtype` holds after `value` is stored in it. Ties go to the even neighbour. */
export function stored(dtype, value) {
  if (dtype === 'bool') return Number(value !== 0);
  if (dtype === 'int32') return value | 0;
  if (!Number.isFinite(value)) return value;
  const step = spacing(dtype, value);
  const steps = Math.abs(value) / step;
  const size = step * (steps % 1 === 0.5 ? 2 * Math.round(steps / 2) : Math.round(steps));
  return Math.sign(value) * (size < 2 ** (FORMATS[dtype].most + 1) ? size : Infinity);
}

export const valuesOf = (tensor) => Array.from(tensor.dataSync());
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/**
 * Compares a tensor with float64 values. A float may be off by its one rounding to the dtype, plus
 * `ulps` of float32 at the larger of its own size and `scale` (one number, or one for each element),
 * which is the size of the terms that went into it.
 */
export function assertClose(tensor, expected, { ulps = 4, scale = 0, label = '' } = {}) {
  const actual = tensor.dataSync();
  const { dtype } = tensor;
  assert.equal(actual.length, expected.length, `${label}: the number of elements`);
  for (let i = 0; i < actual.length; i++) {
    const [got, wanted] = [actual[i], Number(expected[i])];
    if (got === wanted || Object.is(got, stored(dtype, wanted))) continue;
    if (dtype in FORMATS && Number.isFinite(wanted)) {
      const slack = ulps * 2 ** -23 * Math.max(Math.abs(wanted), scale[i] ?? scale);
      if (Math.abs(got - wanted) <= slack + spacing(dtype, Math.abs(wanted) + slack) / 2) continue;
    }
    assert.fail(`${label}: element ${i} of a ${String(tensor)} is ${got}, and not ${wanted}`);
  }
}

/** The same shape, dtype and values, to the bit. */
export function assertSame(actual, expected, label = '') {
  assert.deepEqual([actual.dtype, actual.shape], [expected.dtype, expected.shape], label);
  assertClose(actual, expected.dataSync(), { ulps: 0, label });
}

/** The root-mean-square difference, as a share of the root mean square of `expected`. */
export function relativeError(actual, expected) {
  const [got, wanted] = [actual.dataSync(), expected.dataSync()];
  let [error, size] = [0, 0];
  for (let i = 0; i < wanted.length; i++) {
    error += (got[i] - wanted[i]) ** 2;
    size += wanted[i] ** 2;
  }
  return error === 0 ? 0 : Math.sqrt(error / size);
}
