// From a body to its launch, on any device. A shape with no points has none.
import { backendOf } from '../backend/device';
import { FlashtraceError, formatShape } from '../backend/errors';
import type { Launch } from '../backend/kernels/launch';
import { viewOf, type Shape, type View } from '../backend/view';
import { fitsInt32 } from '../core/dtype';
import { mode } from '../core/mode';
import { broadcastView, countOf, viewStrides } from '../core/shape';
import { described } from './bundle';
import { compiledLaunch } from './emit-points';
import type { Expression } from './expr';
import { programOf } from './program';
import {
  fold,
  like,
  read,
  trace,
  traceElements,
  write,
  type Point,
  type Scalar,
  type Term,
} from './trace';

function launchesOf(expression: Expression, ordered = false): Launch[] {
  if (countOf(expression.shape) === 0) return [];
  const tooLong = expression.tensors.find(({ shape }) => !shape.every(fitsInt32));
  if (tooLong) {
    throw new FlashtraceError(
      'NOT_SUPPORTED',
      `this op takes dims of fewer than 2^31 elements, but got a tensor of shape ${formatShape(tooLong.shape)}`,
    );
  }
  const { device } = expression.tensors[0].storage;
  if (backendOf(device) === 'cpu') return [programOf(expression, ordered)];
  const launch = compiledLaunch([[expression]], device);
  return [described(launch, (tensors) => ({ ...expression, tensors }))];
}

/** Runs `body` at each point of `shape`. No two points may write one element. */
export function eachPoint(shape: Shape, body: (at: Point) => void): Launch[] {
  return launchesOf(trace(shape, body));
}

/** Runs `body` once for each line along `dim`, at its first point. */
export function eachLine(shape: Shape, dim: number, body: (at: Point) => void): Launch[] {
  return eachPoint(shape.with(dim, Math.min(shape[dim], 1)), body);
}

/**
 * Runs `body` at each point of `points`. Those of one line along `dim` may write one element of the
 * target: in order on the CPU and under `setDeterministic`, and otherwise in any order.
 */
export function scatterLaunch(points: View, dim: number, body: (at: Point) => void): Launch[] {
  const { shape, storage } = points;
  if (!mode.deterministic || backendOf(storage.device) === 'cpu')
    return launchesOf(trace(shape, body), shape[dim] > 1);
  return eachLine(shape, dim, (at) => fold(shape[dim], [], (i) => (body(at.with(dim, i)), [])));
}

/** The fewest dims that show all of `views`, which have one shape. */
function mergedShape(views: readonly View[]): Shape {
  const merged = [1];
  let previous: number | undefined;
  views[0].shape.forEach((size, dim) => {
    if (size === 1) return;
    const follows = ({ strides }: View): boolean =>
      previous === undefined || strides[previous] === strides[dim] * size;
    if (views.every(follows) && fitsInt32(merged[merged.length - 1] * size))
      merged[merged.length - 1] *= size;
    else merged.push(size);
    previous = dim;
  });
  return merged;
}

/** A launch that gives each element of its last tensor from those of the others, by `body`. */
export type ElementwiseLaunch = Launch & { readonly body: (...values: Scalar[]) => Scalar };

export function isElementwise(launch: Launch): launch is ElementwiseLaunch {
  return 'body' in launch;
}

/** `out = body(...inputs)`, with broadcasting. The compiler can fuse it. */
export function eachElement(
  out: View,
  inputs: readonly View[],
  body: (...values: Scalar[]) => Term,
): ElementwiseLaunch[] {
  const whole = [...inputs.map((input) => broadcastView(input, out.shape)), out];
  const shape = mergedShape(whole);
  const views = whole.map((view) => viewOf(view, { shape, strides: viewStrides(view, shape) }));
  const element = (...values: Scalar[]): Scalar => {
    const result = body(...values);
    return typeof result === 'number' ? like(out, result) : result;
  };
  const expression = traceElements(shape, () =>
    write(views[inputs.length], element(...views.slice(0, -1).map(read))),
  );
  return launchesOf(expression).map((launch) => ({ ...launch, body: element }));
}
