// What each device's attention kernels take. Nothing here falls back: the rest is refused by name.
import { backendOf, runtimeOf } from '../backend/device';
import { badArgument, FlashtraceError } from '../backend/errors';
import type { Tensor } from '../core/tensor';

export function expectKernelFor(q: Tensor, v: Tensor): void {
  if (['cpu', 'meta'].includes(backendOf(q.device))) return;
  const { name, architecture } = runtimeOf(q.device).info;
  if (architecture !== 'sm_90') {
    throw new FlashtraceError(
      'NOT_SUPPORTED',
      `attention: kernels for the ${name} (${architecture}) are not built yet. Use a Hopper GPU (H100, H200), or the CPU`,
    );
  }
  if (q.dtype === 'float32') {
    throw badArgument(
      'attention',
      'q',
      "float16 or bfloat16 on a GPU (use autocast or to('bfloat16'); float32 is not built yet)",
      q,
      'NOT_SUPPORTED',
    );
  }
  for (const [label, tensor] of Object.entries({ q, v })) {
    if (tensor.shape[3] % 8 === 0) continue;
    throw badArgument(
      'attention',
      `${label}'s head dim`,
      'a multiple of 8 on a GPU (others are not built yet)',
      tensor.shape[3],
      'NOT_SUPPORTED',
    );
  }
}
