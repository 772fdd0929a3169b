// Some calls, such as `reshape`, give a view or a copy depending on their input. Overwriting such a copy
// would leave the original unchanged, so it is refused.
import { badArgument } from '../../backend/errors';
import type { Tensor } from '../tensor';

const makers = new WeakMap<Tensor, string>();

export function copiedBy(maker: string, copy: Tensor): Tensor {
  makers.set(copy, maker);
  return copy;
}

export function expectNotCopy(where: string, target: Tensor): void {
  const maker = makers.get(target);
  if (maker === undefined) return;
  const expected = `other than a copy that ${maker} made (write to a view of the original, or use where())`;
  throw badArgument(where, 'the target', expected, target);
}
