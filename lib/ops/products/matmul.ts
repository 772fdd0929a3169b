import { badArgument, formatShape } from '../../backend/errors';
import { viewOf, type Layout, type Shape, type View } from '../../backend/view';
import { expectDtype, expectFloating, expectShape, expectTensor } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { temporaries } from '../../core/scope';
import { broadcastShapes, countOf, isContiguous, viewStrides } from '../../core/shape';
import { defineMethods, type Tensor } from '../../core/tensor';
import { dense } from '../layout/copies';
import { broadcasting, numbered } from '../sharding/labels';
import { byDims } from '../sharding/rules';
import { expectLayout, floatOperand, laidOutLike } from '../shared/operands';
import { lowered } from '../shared/precision';
import { float8Linear, multipliesInFloat8 } from './float8-linear';

/** The kernel's [batch, rows, columns], from a stack of matrices. */
function asBatch({ shape }: Layout): Shape {
  return [countOf(shape.slice(0, -2)), ...shape.slice(-2)];
}

/** The same, with all the leading dims as rows. */
function asRows({ shape }: Layout): Shape {
  return [1, countOf(shape.slice(0, -1)), ...shape.slice(-1)];
}

function viewedAs(view: View, as: typeof asBatch): View {
  const shape = as(view);
  return viewOf(view, { shape, strides: viewStrides(view, shape) });
}

function viewableAs(x: Tensor, as: typeof asBatch): Tensor {
  return isContiguous(x) || viewStrides(x, as(x)) ? x : x.clone();
}

const matmul = register({
  name: 'matmul',
  schema: { x: 'tensor', y: 'tensor' },
  prepare({ x, y }) {
    if (x.ndim < 2 || y.ndim < 2)
      throw badArgument(
        'matmul',
        'x and y',
        'matrices or stacks of them',
        [x, y],
        'SHAPE_MISMATCH',
      );
    const batch = broadcastShapes('matmul (leading dims)', [
      x.shape.slice(0, -2),
      y.shape.slice(0, -2),
    ]);
    const ready = (operand: Tensor): Tensor =>
      viewableAs(lowered(operand).expand([...batch, -1, -1]), asBatch);
    return { x: ready(x), y: ready(y) };
  },
  meta({ x, y }) {
    expectFloating('matmul', 'x', x);
    expectDtype('matmul', 'y', y, x.dtype, 'x');
    expectInnerMatch(x, y);
    return { shape: [...x.shape.slice(0, -1), y.shape[y.ndim - 1]], dtype: x.dtype };
  },
  sharding: byDims(({ x, y }) => {
    const [left, right] = [x, y].map(({ shape }) => shape.slice(0, -2));
    const batch = broadcastShapes('matmul', [left, right]);
    return {
      args: {
        x: [...broadcasting(left, batch), 'rows', 'inner'],
        y: [...broadcasting(right, batch), 'inner', 'columns'],
      },
      out: [...numbered(batch), 'rows', 'columns'],
      sums: 'inner',
      gathers: 'lowered',
    };
  }),
  launches: ({ x, y }, out) => ({
    kernel: 'Matmul',
    a: viewedAs(x, asBatch),
    b: viewedAs(y, asBatch),
    out: viewedAs(out, asBatch),
  }),
  saves: (needs) => [needs.x && 'y', needs.y && 'x'],
  backward: (grad, { x, y }, needs) => ({
    x: needs.x && grad.matmul(y.transpose(-1, -2)),
    y: needs.y && laidOutLike(y, x, grad, (a, b) => a.transpose(-1, -2).matmul(b)),
  }),
});

/** `total += x y` for matrices, with one rounding. `total` is dense, and may be float32 where they are not. */
export const addProduct = register({
  name: 'addProduct',
  schema: { total: 'tensor', x: 'tensor', y: 'tensor' },
  mutates: ['total'],
  meta({ total, x, y }) {
    const name = 'addProduct';
    expectLayout(name, 'x', x, floatOperand(name, 'x', x).ndim === 2, 'a matrix');
    expectLayout(name, 'y', y, y.ndim === 2 && y.shape[0] === x.shape[1], `[${x.shape[1]}, n]`);
    expectDtype(name, 'y', y, x.dtype, 'x');
    expectShape(name, 'total', total, [x.shape[0], y.shape[1]]);
    expectLayout(name, 'total', total, isContiguous(total), 'contiguous');
    if (total.dtype !== 'float32') expectDtype(name, 'total', total, x.dtype, 'x');
    return [];
  },
  launches({ total, x, y }) {
    const [out, a, b] = [total, x, y].map((matrix) => viewedAs(matrix, asBatch));
    return { kernel: 'AddMatmul', product: { a, b, out } };
  },
});

function expectInnerMatch(x: Tensor, y: Tensor): void {
  if (x.ndim > 0 && x.shape.at(-1) === y.shape.at(y.ndim > 1 ? -2 : 0)) return;
  throw badArgument(
    'matmul',
    'y',
    `a tensor with as many rows as ${formatShape(x.shape)} has columns`,
    y,
    'SHAPE_MISMATCH',
  );
}

const linearOp = register({
  name: 'linear',
  schema: { x: 'tensor', weight: 'tensor', bias: 'tensor?' },
  prepare: ({ x, weight, bias }) => ({
    x: viewableAs(lowered(x), asRows),
    weight: lowered(weight),
    bias: dense(lowered(bias)),
  }),
  meta({ x, weight, bias }) {
    if (weight.ndim !== 2)
      throw badArgument('linear', 'weight', '[outFeatures, inFeatures]', weight, 'SHAPE_MISMATCH');
    const [outFeatures, inFeatures] = weight.shape;
    if (x.shape.at(-1) !== inFeatures) {
      throw badArgument(
        'linear',
        'x',
        `[..., ${inFeatures}], for a weight of ${formatShape(weight.shape)}`,
        x,
        'SHAPE_MISMATCH',
      );
    }
    expectFloating('linear', 'weight', weight);
    expectDtype('linear', 'x', x, weight.dtype, 'weight');
    if (bias) expectShape('linear', 'bias', bias, [outFeatures]);
    if (bias) expectDtype('linear', 'bias', bias, weight.dtype, 'weight');
    return { shape: x.shape.with(-1, outFeatures), dtype: x.dtype };
  },
  sharding: byDims(({ x, weight }) => {
    const rows = numbered(x.shape.slice(0, -1));
    return {
      args: { x: [...rows, 'in'], weight: ['out', 'in'], bias: ['out'] },
      out: [...rows, 'out'],
      sums: 'in',
      gathers: 'lowered',
      // Of the terms that the ranks add up, only the first has the bias.
      run({ call, args: { bias }, splitOf }) {
        const terms = splitOf('in');
        const own = terms ? bias?.mul(terms.index === 0 ? 1 : 0) : bias;
        if (!multipliesInFloat8(x, weight, 1)) return call({ bias: own });
        return call({ bias: own }, (local) => float8Linear(local, true));
      },
    };
  }),
  launches({ x, weight, bias }, out) {
    const transposed = viewOf(weight, {
      shape: [1, ...weight.shape.toReversed()],
      strides: [0, ...weight.strides.toReversed()],
    });
    return {
      kernel: 'Matmul',
      a: viewedAs(x, asRows),
      b: transposed,
      bias,
      out: viewedAs(out, asRows),
    };
  },
  saves: (needs) => [needs.x && 'weight', needs.weight && 'x'],
  backward(grad, { x, weight }, needs) {
    const rows = grad.reshape(asRows(grad).slice(1));
    return {
      x: needs.x && rows.matmul(weight).view(x.shape),
      weight: needs.weight && rows.transpose(0, 1).matmul(x.view(asRows(x).slice(1))),
      bias: rows,
    };
  },
});

/** `x` times the transpose of `weight`, which is `[outFeatures, inFeatures]`, plus `bias`. */
export function linear(x: Tensor, weight: Tensor, bias?: Tensor | null): Tensor {
  const args = { x, weight, bias: bias ?? undefined };
  const isLocal = !x?.sharding && !weight?.sharding && !bias?.sharding;
  return isLocal && multipliesInFloat8(x, weight, 1) ? float8Linear(args) : linearOp(args);
}

declare module '../../core/tensor' {
  interface Tensor {
    /** The matrix product. Leading dims broadcast, and either side may be a vector. */
    matmul(y: Tensor): Tensor;
  }
}

defineMethods({
  matmul(y) {
    expectInnerMatch(this, expectTensor('matmul', 'y', y));
    return temporaries(() => {
      if (this.ndim === 1)
        return this.unsqueeze(0)
          .matmul(y)
          .squeeze(y.ndim === 1 ? -1 : -2);
      if (y.ndim === 1) return this.matmul(y.unsqueeze(1)).squeeze(-1);
      if (multipliesInFloat8(this, y, 0)) return linear(this, y.transpose(0, 1));
      if (y.ndim > 2 || this.ndim === 2 || this.sharding?.slice(1, -1).some(Boolean))
        return matmul({ x: this, y });
      // One tall product beats a batch of short ones, and its gradient needs no sum.
      return matmul({ x: this.flatten(0, -2), y }).view(this.shape.with(-1, y.shape[1]));
    });
  },
});
