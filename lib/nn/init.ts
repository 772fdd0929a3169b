// Initialisers. Each fills a tensor in place, without recording a gradient, and returns it.
import { badArgument } from '../backend/errors';
import { expect, expectFloating, expectTensor, KINDS, readOptions } from '../core/checks';
import { noGrad } from '../core/mode';
import { temporaries } from '../core/scope';
import { countOf } from '../core/shape';
import type { Tensor } from '../core/tensor';
import { rand, randn } from '../ops/random/draws';

function fill<T extends Tensor>(
  where: string,
  tensor: T,
  draw: typeof rand,
  scale: number,
  shift: number,
): T {
  expectFloating(where, 'tensor', expectTensor(where, 'tensor', tensor));
  noGrad(() =>
    temporaries(
      () =>
        void tensor.copy_(draw(tensor.shape, { device: tensor.device }).mul_(scale).add_(shift)),
    ),
  );
  return tensor;
}

/** From `a` (0) up to `b` (1). */
export function uniform_<T extends Tensor>(tensor: T, options?: { a?: number; b?: number }): T {
  const { a = 0, b = 1 } = readOptions('uniform_', options, { a: KINDS.finite, b: KINDS.finite });
  return fill('uniform_', tensor, rand, b - a, a);
}

export function normal_<T extends Tensor>(tensor: T, options?: { mean?: number; std?: number }): T {
  const { mean = 0, std = 1 } = readOptions('normal_', options, {
    mean: KINDS.finite,
    std: KINDS.nonNegative,
  });
  return fill('normal_', tensor, randn, std, mean);
}

export function constant_<T extends Tensor>(tensor: T, value: number): T {
  return noGrad(
    () =>
      expectTensor('constant_', 'tensor', tensor).fill_(
        expect('constant_', 'value', value, KINDS.number),
      ) as T,
  );
}

export function zeros_<T extends Tensor>(tensor: T): T {
  return constant_(tensor, 0);
}

export function ones_<T extends Tensor>(tensor: T): T {
  return constant_(tensor, 1);
}

function fans(where: string, tensor: Tensor): { fanIn: number; fanOut: number } {
  const { shape } = expectTensor(where, 'tensor', tensor);
  if (shape.length < 2)
    throw badArgument(where, 'tensor', 'of rank 2 or more', tensor, 'SHAPE_MISMATCH');
  return { fanIn: countOf(shape.slice(1)) || 1, fanOut: countOf(shape.toSpliced(1, 1)) };
}

export function xavierUniform_<T extends Tensor>(tensor: T, options?: { gain?: number }): T {
  const { gain = 1 } = readOptions('xavierUniform_', options, { gain: KINDS.nonNegative });
  const { fanIn, fanOut } = fans('xavierUniform_', tensor);
  const bound = gain * Math.sqrt(6 / (fanIn + fanOut));
  return uniform_(tensor, { a: -bound, b: bound });
}

/** `a` is the negative slope of the activation that follows. */
export function kaimingUniform_<T extends Tensor>(tensor: T, options?: { a?: number }): T {
  const { a = 0 } = readOptions('kaimingUniform_', options, { a: KINDS.finite });
  const bound = Math.sqrt(6 / (1 + a * a) / fans('kaimingUniform_', tensor).fanIn);
  return uniform_(tensor, { a: -bound, b: bound });
}
