import type { Device } from '../backend/device';
import { badArgument, FlashtraceError, formatShape } from '../backend/errors';
import { Storage } from '../backend/storage';
import { BYTES, viewOf, type DType, type Layout, type Shape, type View } from '../backend/view';

export function countOf(shape: Shape): number {
  let count = 1;
  for (let dim = 0; dim < shape.length; dim++) count *= shape[dim];
  return count;
}

export function sameShape(a: Shape, b: Shape): boolean {
  if (a.length !== b.length) return false;
  for (let dim = 0; dim < a.length; dim++) if (a[dim] !== b[dim]) return false;
  return true;
}

/** Strides that pack the dims in `order`, outermost first: by default, row-major. */
export function denseStrides(shape: Shape, order?: readonly number[]): number[] {
  const strides = new Array<number>(shape.length);
  for (let place = shape.length - 1, stride = 1; place >= 0; place--) {
    const dim = order ? order[place] : place;
    strides[dim] = stride;
    stride *= Math.max(shape[dim], 1);
  }
  return strides;
}

/** A dense view of a new storage, which has no memory yet. */
export function newView(device: Device, shape: Shape, dtype: DType): View {
  const storage = new Storage(device, countOf(shape) * BYTES[dtype]);
  return { storage, dtype, offset: 0, shape, strides: denseStrides(shape) };
}

export function isContiguous({ shape, strides }: Layout): boolean {
  for (let dim = shape.length - 1, expected = 1; dim >= 0; expected *= shape[dim--]) {
    if (shape[dim] !== 1 && strides[dim] !== expected) return countOf(shape) === 0;
  }
  return true;
}

/** How many elements lie from the first to the last, both included. */
export function spanOf(shape: Shape, strides: Shape): number {
  let span = 1;
  for (let dim = 0; dim < shape.length; dim++) span += (shape[dim] - 1) * strides[dim];
  return countOf(shape) === 0 ? 0 : span;
}

export function repeatsElements({ shape, strides }: Layout): boolean {
  return shape.some((size, dim) => size > 1 && strides[dim] === 0);
}

/** Whether no two elements share memory: each dim, from the innermost out, steps past those within it. */
export function keepsElementsApart(shape: Shape, strides: Shape): boolean {
  let span = 1;
  for (const dim of [...shape.keys()].sort((a, b) => strides[a] - strides[b])) {
    if (shape[dim] > 1 && strides[dim] < span) return shape.includes(0);
    span += Math.max(shape[dim] - 1, 0) * strides[dim];
  }
  return true;
}

/** A dim counted from either end, as one counted from the front. */
export function axis(where: string, name: string, dim: number, rank: number): number {
  if (Number.isInteger(dim) && dim >= -rank && dim < rank) return dim < 0 ? dim + rank : dim;
  throw badArgument(
    where,
    name,
    rank ? `a dim from ${-rank} to ${rank - 1}` : 'left out for a scalar',
    dim,
  );
}

export function broadcastShapes(where: string, shapes: readonly Shape[]): Shape {
  if (shapes.every((shape) => sameShape(shape, shapes[0]))) return shapes[0] ?? [];
  const result = new Array<number>(Math.max(...shapes.map((shape) => shape.length))).fill(1);
  for (const shape of shapes) {
    shape.forEach((size, dim) => {
      const place = result.length - shape.length + dim;
      if (result[place] === 1) result[place] = size;
      if (size === 1 || size === result[place]) return;
      const list = shapes.map(formatShape).join(' and ');
      throw new FlashtraceError(
        'SHAPE_MISMATCH',
        `${where}: shapes ${list} do not broadcast: counted from the end, sizes must be equal or 1`,
      );
    });
  }
  return result;
}

export function broadcastsTo(from: Shape, to: Shape): boolean {
  const added = to.length - from.length;
  return added >= 0 && from.every((size, dim) => size === 1 || size === to[added + dim]);
}

/** `view`, repeated to fill a shape that it broadcasts to. */
export function broadcastView(view: View, shape: Shape): View {
  if (sameShape(view.shape, shape)) return view;
  const added = shape.length - view.shape.length;
  const strides = shape.map((size, dim) =>
    view.shape[dim - added] === size ? view.strides[dim - added] : 0,
  );
  return viewOf(view, { shape, strides });
}

/** Strides that give the same elements, in the same order, the new `shape`, if any do. */
export function viewStrides(layout: Layout, shape: Shape): Shape | undefined {
  if (isContiguous(layout)) return denseStrides(shape);
  const strides = new Array<number>(shape.length);
  // From the inside out, each new dim is cut from a run of evenly spaced elements.
  let source = layout.shape.length;
  let run = 1;
  let stride = 1;
  for (let dim = shape.length - 1; dim >= 0; dim--) {
    while (run % shape[dim] !== 0) {
      const size = layout.shape[--source];
      if (size === 1) continue;
      if (run === 1) stride = layout.strides[source];
      else if (layout.strides[source] !== stride * run) return undefined;
      run *= size;
    }
    strides[dim] = stride;
    stride *= shape[dim];
    run /= shape[dim];
  }
  return strides;
}
