// Which problems with a head dim above 256 have a kernel. The others run as ordinary ops.
import { BYTES } from '../backend/view';
import { mode } from '../core/mode';
import { spanOf } from '../core/shape';
import type { Tensor } from '../core/tensor';
import { needsGradient, usesAny } from './demands';
import type { AttentionPath } from './paths';

/** As in native/common/attention.h. */
const MAX_VALUE_DIM = 512;
/** The kernel counts a tensor's 16-byte chunks in 32 bits. */
const MOST_ELEMENTS = 2 ** 35 - 8;

const LACKED = [
  ...['bias', 'softcap', 'alibiSlopes', 'scoreMod', 'maskMod'],
  ...['segmentIdsQ', 'dropout', 'returnSDmask'],
];

/** It is Hopper's, and has no backward pass. */
export function hasWideKernel(
  problem: Record<'q' | 'k' | 'v', Tensor> & { readonly sinks?: Tensor },
  path: AttentionPath,
): boolean {
  const { q, k, v, sinks } = problem;
  const suits = (x: Tensor): boolean =>
    BYTES[x.dtype] === 2 && !x.sharding && spanOf(x.shape, x.strides) < MOST_ELEMENTS;
  const asksMore = needsGradient(q, k, v, sinks) || usesAny(problem, LACKED);
  const isNarrowEnough = v.shape[v.ndim - 1] <= MAX_VALUE_DIM;
  const isOffered = path === 'sm90' && !mode.batchInvariant;
  return isOffered && [q, k, v].every(suits) && isNarrowEnough && !asksMore;
}
