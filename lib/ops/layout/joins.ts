// Ops that join tensors.
import { badArgument, formatShape } from '../../backend/errors';
import { viewOf } from '../../backend/view';
import { expect, KINDS } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { temporaries } from '../../core/scope';
import { axis, sameShape } from '../../core/shape';
import { type Tensor } from '../../core/tensor';
import { numbered } from '../sharding/labels';
import { byDims } from '../sharding/rules';
import { commonDtype, copy } from '../shared/elementwise';

const catOp = register({
  name: 'cat',
  schema: { tensors: 'tensors', dim: 'int' },
  takesFloat8: ['tensors'],
  meta({ tensors, dim: given }) {
    if (tensors.length === 0) throw badArgument('cat', 'tensors', 'at least one tensor', tensors);
    const { shape } = tensors[0];
    const dim = axis('cat', 'dim', given, shape.length);
    let size = 0;
    tensors.forEach((tensor, index) => {
      if (!sameShape(tensor.shape, shape.with(dim, tensor.shape[dim]))) {
        throw badArgument(
          'cat',
          `tensors[${index}]`,
          `of shape ${formatShape(shape)}, but for dim ${dim}`,
          tensor,
          'SHAPE_MISMATCH',
        );
      }
      size += tensor.shape[dim];
    });
    return { shape: shape.with(dim, size), dtype: commonDtype(tensors) };
  },
  sharding: byDims(({ tensors, dim }) => {
    const labels = numbered(tensors[0].shape, dim);
    return { args: { tensors: labels }, out: labels };
  }),
  launches({ tensors, dim: given }, out) {
    const dim = axis('cat', 'dim', given, out.shape.length);
    let offset = out.offset;
    return tensors.map((tensor) => {
      const part = viewOf(out, { offset, shape: tensor.shape });
      offset += tensor.shape[dim] * out.strides[dim];
      return copy(part, tensor);
    });
  },
  backward: (grad, { tensors, dim }) => ({
    tensors: grad.split(
      tensors.map(({ shape }) => shape.at(dim) ?? 0),
      dim,
    ),
  }),
});

/** Joins tensors along a dim that they have. */
export function cat(tensors: readonly Tensor[], dim = 0): Tensor {
  return catOp({ tensors, dim });
}

/** Joins tensors of one shape along a new dim. */
export function stack(tensors: readonly Tensor[], dim = 0): Tensor {
  expect('stack', 'tensors', tensors, KINDS.tensors).forEach((tensor, index) => {
    tensor.expectUsable('stack', `tensors[${index}]`);
    if (sameShape(tensor.shape, tensors[0].shape)) return;
    throw badArgument(
      'stack',
      `tensors[${index}]`,
      `of shape ${formatShape(tensors[0].shape)}`,
      tensor,
      'SHAPE_MISMATCH',
    );
  });
  if (tensors.length === 0) throw badArgument('stack', 'tensors', 'at least one tensor', tensors);
  axis('stack', 'dim', dim, tensors[0].ndim + 1);
  return temporaries(() =>
    cat(
      tensors.map((tensor) => tensor.unsqueeze(dim)),
      dim,
    ),
  );
}
