// Joins the results of attention over disjoint sets of keys.
import { badArgument } from '../backend/errors';
import { expectDtype, expectFloating, expectShape, expectTensor } from '../core/checks';
import { isPlainObject, readOptions } from '../core/checks';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { where } from '../ops/pointwise/binary';
import { AXIS_NAMES, inKernelOrder, type AttentionLayout } from './layout';
import { LAYOUT } from './problem';

/** What attention gives for some of the keys. */
export interface AttentionPart {
  readonly out: Tensor;
  /** Each query's log-sum-exp: float32 `[B, H, Sq]`, or `[H, T]` when packed. It is -∞ where the query sees no key. */
  readonly lse: Tensor;
  /** What rounding to float32 took from `lse`, which matters where scores are large. It has no gradient. */
  readonly lseResidual?: Tensor;
}

/** A value for each query, laid out to broadcast over `out`. */
function perQuery(rows: Tensor, layout: AttentionLayout): Tensor {
  return (layout === 'bhsd' ? rows : rows.transpose(-1, -2)).unsqueeze(-1);
}

const total = (terms: readonly Tensor[]): Tensor => terms.reduce((sum, term) => sum.add(term));

/** `mergeAttention` without its checks, and with `out` in float32. Call it within `temporaries`. */
export function mergeParts(
  parts: readonly AttentionPart[],
  layout: AttentionLayout,
): Required<AttentionPart> {
  const largest = parts.map(({ lse }) => lse.detach()).reduce((a, b) => a.maximum(b));
  const isEmpty = largest.eq(-Infinity);
  const shift = where(isEmpty, 0, largest);
  // The first difference is exact wherever the weight counts, so the residual is not lost in it.
  const weights = parts.map(({ lse, lseResidual }) =>
    lse
      .sub(shift)
      .add(lseResidual?.detach() ?? 0)
      .exp(),
  );
  const sum = where(isEmpty, 1, total(weights));
  const terms = parts.map(({ out, lse }, i) =>
    where(perQuery(lse.eq(-Infinity), layout), 0, out).mul(perQuery(weights[i].div(sum), layout)),
  );
  const logSum = sum.log();
  const lse = shift.add(logSum);
  return {
    out: total(terms),
    lse: where(isEmpty, -Infinity, lse),
    lseResidual: shift.sub(lse.detach()).add(logSum.detach()),
  };
}

const WHERE = 'mergeAttention';

/** Gives the layout, which for results of three dims is the packed one unless it is `given`. */
function expectParts(parts: readonly AttentionPart[], given?: AttentionLayout): AttentionLayout {
  const isList: boolean = Array.isArray(parts);
  if (!isList || parts.length === 0 || !Array.from(parts).every(isPlainObject))
    throw badArgument(WHERE, 'parts', 'an array of one or more { out, lse }', parts);
  const first = expectTensor(WHERE, 'parts[0].out', parts[0].out);
  expectFloating(WHERE, 'parts[0].out', first);
  const layout = given ?? (first.ndim === 3 ? 'thd' : 'bshd');
  if (first.ndim !== layout.length)
    throw badArgument(WHERE, 'parts[0].out', AXIS_NAMES[layout], first, 'SHAPE_MISMATCH');
  const [batch, queries, heads] = inKernelOrder(first.shape, layout);
  const rows = layout === 'thd' ? [heads, queries] : [batch, heads, queries];
  parts.forEach((part, i) => {
    for (const field of ['out', 'lse', 'lseResidual'] as const) {
      if (field === 'lseResidual' && part[field] === undefined) continue;
      const name = `parts[${i}].${field}`;
      const tensor = expectTensor(WHERE, name, part[field]);
      if (field === 'out') expectShape(WHERE, name, tensor, first.shape, 'like parts[0].out');
      else expectShape(WHERE, name, tensor, rows, `one for each query in the layout '${layout}'`);
      expectDtype(WHERE, name, tensor, field === 'out' ? first.dtype : 'float32');
      if (tensor.device !== first.device)
        throw badArgument(WHERE, name, `on ${first.device}`, tensor, 'DEVICE_MISMATCH');
    }
  });
  return layout;
}

/**
 * Joins what `attentionWithLse` gave for the same queries over disjoint keys into the result over all
 * of those keys. It is differentiable, and its result can be merged again. Give `sinks` to one part only.
 *
 * Pass the parts whole. Without its `lseResidual`, a part's weight has the rounding error of its `lse`,
 * which is 0.1% for scores near 10⁴. `layout` is the one that attention was given.
 */
export function mergeAttention(
  parts: readonly AttentionPart[],
  options?: { layout?: AttentionLayout },
): Required<AttentionPart> {
  const layout = expectParts(parts, readOptions(WHERE, options, { layout: LAYOUT }).layout);
  return temporaries(() => {
    const { out, lse, lseResidual } = mergeParts(parts, layout);
    return { out: out.to(parts[0].out.dtype), lse, lseResidual };
  });
}
