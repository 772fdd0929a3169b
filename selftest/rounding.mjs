// The precision of each float dtype, and rounding to it.

const FORMATS = { float32: [24, -126], float16: [11, -14], bfloat16: [8, -126] };

export function ulp(dtype, size) {
  const [bits, leastExponent] = FORMATS[dtype];
  return 2 ** (Math.max(Math.floor(Math.log2(size)), leastExponent) + 1 - bits);
}

const single = new Float32Array(1);
const singleBits = new Uint32Array(single.buffer);

/** Rounds to the nearest value of a dtype, ties to even. It does not overflow at float16's limit. */
export function rounder(dtype) {
  if (dtype === 'float32') return Math.fround;
  const dropped = 24 - FORMATS[dtype][0];
  const hasSubnormals = dtype === 'float16'; // Others than float32's.
  return (x) => {
    if (!Number.isFinite(x)) return x;
    if (hasSubnormals && Math.abs(x) < 2 ** -14) return x + 0.75 * 2 ** 29 - 0.75 * 2 ** 29;
    single[0] = x;
    const bits = singleBits[0];
    singleBits[0] =
      ((bits + (1 << (dropped - 1)) - 1 + ((bits >>> dropped) & 1)) >>> dropped) << dropped;
    return single[0];
  };
}
