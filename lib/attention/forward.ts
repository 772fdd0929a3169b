// Where every front end sends its problem.
import { FLOAT8 } from '../backend/view';
import { withMode } from '../core/mode';
import { temporaries } from '../core/scope';
import { Tensor } from '../core/tensor';
import { expectInvariant } from './invariance';
import { attentionForward } from './op';
import { MAX_FUSED_DIM, widestDim, type Problem } from './problem';
import { attendWidely } from './unfused/wide';
import { needsWidening, widenedProblem } from './widen';

/** Gives what the forward op does. */
export function attend(
  problem: Problem & { readonly returnSDmask?: boolean; readonly outputOnly?: boolean },
): Tensor[] {
  const { q, k, v } = problem;
  if (!(q instanceof Tensor && k instanceof Tensor && v instanceof Tensor))
    return attentionForward(problem);
  const isWide = widestDim(problem) > MAX_FUSED_DIM;
  expectInvariant(problem, isWide);
  if (k.dtype !== FLOAT8 || k.sharding || !needsWidening(problem))
    return isWide ? attendWidely(problem) : attentionForward(problem);
  return temporaries(() => {
    const widened = widenedProblem(problem);
    const [out, ...rest] = withMode({ autocast: undefined }, () => attend(widened));
    return [q.dtype === FLOAT8 ? out.to('bfloat16') : out, ...rest];
  });
}
