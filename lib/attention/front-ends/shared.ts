import { expectTensor } from '../../core/checks';
import type { Tensor } from '../../core/tensor';
import { lowered } from '../../ops/shared/precision';
import type { AttentionLayout } from '../layout';
import { expectQkv } from '../problem';

/** Checks q, k and v under the front end's own name, after any autocast. */
export function readQkv(
  where: string,
  given: Record<'q' | 'k' | 'v', Tensor>,
  layout: AttentionLayout,
  blockTable?: Tensor,
): Record<'q' | 'k' | 'v', Tensor> {
  const [q, k, v] = (['q', 'k', 'v'] as const).map((name) =>
    lowered(expectTensor(where, name, given[name])),
  );
  expectQkv(where, { q, k, v, blockTable }, layout);
  return { q, k, v };
}
