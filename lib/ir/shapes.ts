// One shape for work that sees the same elements in several, and the limits of a fused kernel's.
import { viewOf, type Shape, type View } from '../backend/view';
import { countOf, viewStrides } from '../core/shape';
import { RANK } from './emit-rows';

/** Each load holds eight registers, and a kernel's parameters may take 4 KB. */
export const MAX_LOADS = 12;
/** A kernel counts its rows, and a grid its blocks, in 31 bits. */
const MAX_ROWS = 2 ** 31;

export function fitsKernel(shape: Shape): boolean {
  const [rows, columns] = [countOf(shape.slice(0, -1)), shape[shape.length - 1]];
  return shape.length <= RANK && rows < MAX_ROWS && columns < MAX_ROWS * 256;
}

/** For a shape that `commonRefinement` or `coarsest` gave. */
export const seenAs = (view: View, shape: Shape): View =>
  viewOf(view, { shape, strides: viewStrides(view, shape) });

/** The shape whose dims can be merged into those of each of `shapes`, which have one count. */
export function commonRefinement(shapes: readonly Shape[]): Shape | undefined {
  const cuts = new Set([1]);
  for (const shape of shapes)
    shape.reduceRight((inner, size) => (cuts.add(inner * size), inner * size), 1);
  const sorted = [...cuts].sort((a, b) => b - a);
  const sizes = sorted.slice(1).map((cut, i) => sorted[i] / cut);
  return sizes.every(Number.isInteger) ? sizes : undefined;
}

/** Merges the adjacent dims that are contiguous in every view, but keeps the `columns` apart from the rows. */
export function coarsest(shape: Shape, views: readonly View[], columns?: number): Shape {
  const merged: number[] = [];
  shape.forEach((size, dim) => {
    const merges =
      dim > 0 &&
      countOf(shape.slice(dim)) !== columns &&
      views.every(({ strides }) => strides[dim - 1] === strides[dim] * size);
    merged.push(merges ? (merged.pop() ?? 1) * size : size);
  });
  return merged.length > 0 ? merged : [1];
}
