// Converting between dtypes.
import { badArgument } from '../../backend/errors';
import { FLOAT8, type DType } from '../../backend/view';
import { expectDtype, expectFloating } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { holdsFloats, isInteger, RANGES } from '../../core/dtype';
import { mode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { elementwise } from '../sharding/rules';
import { copy, pointwise } from '../shared/elementwise';

/** It checks no value: a float saturates at int32's limits, and NaN becomes 0. */
export const cast = register({
  name: 'cast',
  schema: { x: 'tensor', dtype: 'dtype' },
  takesFloat8: ['x', 'dtype'],
  meta: ({ x, dtype }) => ({ shape: x.shape, dtype }),
  sharding: elementwise,
  launches: ({ x }, out) => copy(out, x),
  backward: (grad) => ({ x: grad }),
});

// Kernels report faults only in int32 arithmetic, so a checked cast is two ops, which fuse.

/** Drops the fractions, and gives a marker for NaN and for what is outside `least` to below `end`. */
const markOutside = register({
  name: 'markOutside',
  schema: { x: 'tensor', least: 'int', end: 'int' },
  meta: ({ x }) => (expectFloating('markOutside', 'x', x), { shape: x.shape, dtype: 'int32' }),
  sharding: elementwise,
  launches: ({ x, least, end }, out) => pointwise('markOutside', 'float32', out, [x, least, end]),
});

/** `x` in `dtype`, and a fault wherever it has that marker. */
const unmarked = register({
  name: 'unmarked',
  schema: { x: 'tensor', dtype: 'dtype' },
  meta({ x, dtype }) {
    expectDtype('unmarked', 'x', x, 'int32');
    if (isInteger(dtype)) return { shape: x.shape, dtype };
    throw badArgument('unmarked', 'dtype', 'an integer dtype', dtype, 'DTYPE_MISMATCH');
  },
  sharding: elementwise,
  launches: ({ x }, out) => pointwise('unmarked', 'int32', out, [x]),
});

/** A copy in `dtype`. A mod is not checked, since it also runs on scores that are masked out. */
export function convert(x: Tensor, dtype: DType): Tensor {
  if (!isInteger(dtype) || !holdsFloats(x.dtype) || mode.mod) return cast({ x, dtype });
  const [least, most] = RANGES[dtype];
  return temporaries(() => {
    const floats = x.dtype === FLOAT8 ? cast({ x, dtype: 'float32' }) : x;
    return unmarked({ x: markOutside({ x: floats, least, end: most + 1 }), dtype });
  });
}
