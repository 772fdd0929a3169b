// What `setBatchInvariant` cannot do on a GPU, where one kernel then serves every call.
import { backendOf } from '../backend/device';
import { FlashtraceError } from '../backend/errors';
import { FLOAT8 } from '../backend/view';
import { mode } from '../core/mode';
import type { Tensor } from '../core/tensor';

/** The options that only the other kernels have. */
interface Others {
  readonly bias?: unknown;
  readonly scoreMod?: unknown;
  readonly maskMod?: unknown;
}

/** With dropout a result is random, and the other kernels may run. */
export function expectInvariant(
  problem: Others & { q: Tensor; dropout?: number },
  isWide: boolean,
): void {
  const { q, bias, scoreMod, maskMod, dropout } = problem;
  if (!mode.batchInvariant || dropout || ['cpu', 'meta'].includes(backendOf(q.device))) return;
  const used = {
    'a bias': bias,
    'a mod': scoreMod ?? maskMod,
    float8: q.dtype === FLOAT8,
    'a head dim above 256': isWide,
  };
  const [lacking] = Object.entries(used).find(([, isUsed]) => isUsed) ?? [];
  if (!lacking) return;
  throw new FlashtraceError(
    'NOT_SUPPORTED',
    `attention: with ${lacking}, a GPU cannot keep to setBatchInvariant(true)`,
  );
}
