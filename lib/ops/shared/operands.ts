// The checks of functions that are written in other ops, so that errors name what the user called.
import { badArgument } from '../../backend/errors';
import {
  check,
  expect,
  expectDtype,
  expectFloating,
  expectTensor,
  KINDS,
  numberThat,
} from '../../core/checks';
import { listOf } from '../../core/dispatch/arguments';
import { refuseFloat8 } from '../../core/float8';
import { axis } from '../../core/shape';
import type { Tensor } from '../../core/tensor';

/** A tensor that ops compute on; with `first`, on that one's device. */
export function operand(where: string, name: string, value: unknown, first?: Tensor): Tensor {
  const tensor = expectTensor(where, name, value);
  refuseFloat8(where, name, tensor);
  if (!first || tensor.device === first.device) return tensor;
  const expected = `on ${first.device} (use to('${first.device}'))`;
  throw badArgument(where, name, expected, tensor, 'DEVICE_MISMATCH');
}

export function floatOperand(where: string, name: string, value: unknown, first?: Tensor): Tensor {
  const tensor = operand(where, name, value, first);
  expectFloating(where, name, tensor);
  return tensor;
}

export function indexOperand(where: string, name: string, value: unknown, first?: Tensor): Tensor {
  const tensor = operand(where, name, value, first);
  expectDtype(where, name, tensor, 'int32');
  return tensor;
}

/** `dim` of the tensor that a method was called on, counted from the front. */
export function dimOf(where: string, x: Tensor, dim: number): number {
  return axis(where, 'dim', dim, operand(where, 'the tensor', x).ndim);
}

export const SHARE = numberThat('a number from 0 to 1', (share) => share >= 0 && share <= 1);

export const DIMS = check<number | readonly number[]>('a dim or an array of dims', (value) =>
  KINDS.ints.test(listOf(value)),
);

/** One or several distinct dims, each counted from the front. */
export function dimsOf(where: string, name: string, given: unknown, rank: number): number[] {
  const dims = listOf(expect(where, name, given, DIMS)).map((dim) => axis(where, name, dim, rank));
  if (new Set(dims).size < dims.length) throw badArgument(where, name, 'distinct dims', given);
  return dims;
}

/** Unless it `fits`, says what shape the tensor must have. A function spares a hot path the wording. */
export function expectLayout(
  where: string,
  name: string,
  tensor: Tensor,
  fits: boolean,
  expected: string | (() => string),
): void {
  if (fits) return;
  const text = typeof expected === 'string' ? expected : expected();
  throw badArgument(where, name, text, tensor, 'SHAPE_MISMATCH');
}

/** Whether its matrices lie by columns. */
export const isTransposed = ({ strides }: Tensor): boolean =>
  strides.at(-2) === 1 && strides[strides.length - 1] > 1;

/**
 * The gradient of a product's `weight`, where `product` multiplies the transpose of its first operand by
 * its second. That of a transposed weight is transposed too, and so reaches its parameter with no copy.
 */
export function laidOutLike(
  weight: Tensor,
  input: Tensor,
  grad: Tensor,
  product: (a: Tensor, b: Tensor) => Tensor,
): Tensor {
  return isTransposed(weight) ? product(grad, input).transpose(-1, -2) : product(input, grad);
}
