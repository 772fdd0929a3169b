// The kernels see every tensor as [batch, position, head, dim], whatever the caller's layout.
import { viewOf, type Shape, type View } from '../backend/view';
import type { Spec } from '../core/dispatch/registry';
import { denseStrides } from '../core/shape';

export type AttentionLayout = 'bshd' | 'bhsd' | 'thd';

export const AXIS_NAMES: Record<AttentionLayout, string> = {
  bshd: '[batch, length, heads, headDim]',
  bhsd: '[batch, heads, length, headDim]',
  thd: '[tokens, heads, headDim]',
};

/** A shape or strides in the kernels' order. Packed sequences are a batch of one. */
export function inKernelOrder(values: Shape, layout: AttentionLayout): Shape {
  if (layout === 'thd') return [1, ...values];
  return layout === 'bhsd' ? [values[0], values[2], values[1], values[3]] : values;
}

/** That of k and v. Pages are never packed. */
export function keyLayout({
  layout = 'bshd',
  blockTable,
}: {
  layout?: AttentionLayout;
  blockTable?: View;
}): AttentionLayout {
  return blockTable && layout === 'thd' ? 'bshd' : layout;
}

/** `[batch, keys, kvHeads, headDim]` of k or v, with as many keys as a row of the block table spans. */
export function keySizes(x: View, problem: { layout?: AttentionLayout; blockTable?: View }): Shape {
  const sizes = inKernelOrder(x.shape, keyLayout(problem));
  return problem.blockTable ? sizes.with(1, sizes[1] * problem.blockTable.shape[1]) : sizes;
}

export function kernelView(view: View, layout: AttentionLayout): View {
  return viewOf(view, {
    shape: inKernelOrder(view.shape, layout),
    strides: inKernelOrder(view.strides, layout),
  });
}

/**
 * A dense output whose heads and positions lie in memory as `model`'s do. So where q is a transposed
 * projection, transposing the result back needs no copy.
 */
export function laidOutLike(model: View, dims = model.shape[model.shape.length - 1]): Spec {
  const shape = model.shape.with(-1, dims);
  const swapped = shape.length === 4 && model.strides[1] > 0 && model.strides[1] < model.strides[2];
  return {
    shape,
    dtype: model.dtype,
    strides: denseStrides(shape, swapped ? [0, 2, 1, 3] : undefined),
  };
}
