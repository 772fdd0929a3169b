// What every pointwise op shares: result dtypes, and the launch.
import { badArgument } from '../../backend/errors';
import type { Launch } from '../../backend/kernels/launch';
import type { DType, Shape, View } from '../../backend/view';
import { category, fits, fitsInt32, holdsFloats, isFloating, promote } from '../../core/dtype';
import { broadcastShapes, broadcastView } from '../../core/shape';
import type { Tensor } from '../../core/tensor';

export type Operand = Tensor | number;

/** `out = fn(...inputs)`, for a function of native/common/scalar.h, computed in int32 or in float. */
export function pointwise(
  fn: string,
  computed: DType,
  out: View,
  inputs: readonly (View | number)[],
): Launch {
  return {
    kernel: 'Pointwise',
    fn,
    exact: !holdsFloats(computed),
    out,
    inputs: inputs.map((input) =>
      typeof input === 'number' ? input : broadcastView(input, out.shape),
    ),
  };
}

export function copy(out: View, from: View | number): Launch {
  return pointwise('copy', commonDtype([from, out], true), out, [from]);
}

/**
 * As in PyTorch, a scalar tensor gives way to a larger one of its own kind, and a number to any
 * tensor. With `strict`, every tensor counts in full.
 */
export function commonDtype(operands: readonly (View | number)[], strict = false): DType {
  let ranked: DType | undefined;
  let scalar: DType | undefined;
  for (const operand of operands) {
    if (typeof operand === 'number') continue;
    if (strict || operand.shape.length > 0)
      ranked = promote(ranked ?? operand.dtype, operand.dtype);
    else scalar = promote(scalar ?? operand.dtype, operand.dtype);
  }
  const dtype =
    (ranked && scalar && category(scalar) > category(ranked) ? scalar : (ranked ?? scalar)) ??
    'float32';
  const numbers = operands.filter((operand) => typeof operand === 'number');
  if (dtype !== 'bool' || numbers.length === 0) return dtype;
  return numbers.every(fitsInt32) ? 'int32' : 'float32';
}

/** Refuses a number that `dtype` would silently change into another. */
export function expectHeld(where: string, name: string, operand: Operand, dtype: DType): void {
  if (typeof operand === 'number' && !fits(dtype, operand)) {
    throw badArgument(
      where,
      name,
      `a whole number that fits ${dtype} (or use to('float32') on the tensor)`,
      operand,
      'DTYPE_MISMATCH',
    );
  }
}

export function commonShape(where: string, operands: readonly Operand[]): Shape {
  return broadcastShapes(
    where,
    operands.filter((operand) => typeof operand !== 'number').map(({ shape }) => shape),
  );
}

export function floating(dtype: DType): DType {
  return isFloating(dtype) ? dtype : 'float32';
}
