// Where every front end sends its problem.
import { FLOAT8 } from '../backend/view';
import { Tensor } from '../core/tensor';
import { expectInvariant } from './invariance';
import { attentionForward } from './op';
import { MAX_FUSED_DIM, widestDim, type Problem } from './problem';
import { attendWidely } from './unfused/wide';

/** Gives what the forward op does. */
export function attend(problem: Problem & { readonly returnSDmask?: boolean }): Tensor[] {
  const { q, v } = problem;
  const isWide = q instanceof Tensor && v instanceof Tensor && widestDim(problem) > MAX_FUSED_DIM;
  if (q instanceof Tensor) expectInvariant(problem, isWide);
  return isWide && q.dtype !== FLOAT8 ? attendWidely(problem) : attentionForward(problem);
}
