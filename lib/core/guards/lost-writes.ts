// Copies that look like views. Whoever overwrites one means to change the tensor that it came from.
import { badArgument } from '../../backend/errors';
import type { Tensor } from '../tensor';

const makers = new WeakMap<Tensor, string>();

export function copiedBy(maker: string, copy: Tensor): Tensor {
  makers.set(copy, maker);
  return copy;
}

export function expectOverwriteLands(where: string, target: Tensor): void {
  const maker = makers.get(target);
  if (maker === undefined) return;
  const expected = `other than a copy that ${maker} made (write to a view of the original, or use where())`;
  throw badArgument(where, 'the target', expected, target);
}
