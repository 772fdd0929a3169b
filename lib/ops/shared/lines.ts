// A tensor as the [outer, length, inner] that the kernels along one dim take.
import { viewOf, type Layout, type Shape, type View } from '../../backend/view';
import { axis, countOf, viewStrides } from '../../core/shape';
import { type Tensor } from '../../core/tensor';

/** [outer, length, inner] */
export function aroundDim({ shape }: Layout, given: number): Shape {
  const dim = given < 0 ? given + shape.length : given;
  return [countOf(shape.slice(0, dim)), shape[dim], countOf(shape.slice(dim + 1))];
}

export function lines(x: View, dim: number): View {
  const shape = aroundDim(x, dim);
  return viewOf(x, { shape, strides: viewStrides(x, shape) });
}

export function prepareLines(name: string): (args: { x: Tensor; dim: number }) => { x?: Tensor } {
  return ({ x, dim }) =>
    viewStrides(x, aroundDim(x, axis(name, 'dim', dim, x.ndim))) ? {} : { x: x.clone() };
}
