// Dropout, whose backward pass draws the mask again.
import { badArgument } from '../../backend/errors';
import { expectFloating, expectTensor, KINDS, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { temporaries } from '../../core/scope';
import { denseStrides } from '../../core/shape';
import { type Tensor } from '../../core/tensor';
import { dense } from '../layout/copies';
import { where } from '../pointwise/binary';
import { numbered } from '../sharding/labels';
import { byDims } from '../sharding/rules';
import { SHARE } from '../shared/operands';
import { drawState } from './generator';

/** Where `dropout` keeps the elements of a whole that lie from `first` on, at `strides`. */
const dropoutMask = register({
  name: 'dropoutMask',
  schema: { state: 'tensor', p: 'probability', shape: 'shape', first: 'size', strides: 'shape' },
  meta({ shape, strides }) {
    if (strides.length === shape.length) return { shape, dtype: 'bool' };
    throw badArgument(
      'dropoutMask',
      'strides',
      `one for each of the ${shape.length} dims`,
      strides,
    );
  },
  launches: ({ state, p, first, strides }, out) => ({
    kernel: 'DropoutMask',
    state,
    kept: out,
    p,
    first,
    strides,
  }),
});

// The mask is never stored, but for a shard's: the backward pass draws it again from the same state.
const dropoutOp = register({
  name: 'dropout',
  schema: { x: 'tensor', state: 'tensor', p: 'probability' },
  prepare: ({ x }) => ({ x: dense(x) }),
  meta({ x }) {
    expectFloating('dropout', 'x', x);
    return { shape: x.shape, dtype: x.dtype };
  },
  sharding: byDims(({ x: whole }) => ({
    args: { x: numbered(whole.shape) },
    out: numbered(whole.shape),
    run({ args: { x, state, p }, splitOf }) {
      const [{ shape }, strides] = [x, denseStrides(whole.shape)];
      const starts = shape.map((size, dim) => (splitOf(dim)?.index ?? 0) * size * strides[dim]);
      const first = starts.reduce((sum, start) => sum + start, 0);
      return where(dropoutMask({ state, p, shape, first, strides }), x.mul(1 / (1 - p)), 0);
    },
  })),
  launches: ({ x, state, p }, out) => ({ kernel: 'Dropout', x, state, out, p }),
  saves: ['state'],
  backward: (grad, { state, p }): { x: Tensor } => ({ x: dropoutOp({ x: grad, state, p }) }),
});

export const DROPOUT_P = SHARE;

/** Zeroes each element with probability `p` (0.5), and scales the rest by 1 / (1 - p). */
export function dropout(x: Tensor, options?: { p?: number; training?: boolean }): Tensor {
  const { p = 0.5, training = true } = readOptions('dropout', options, {
    p: DROPOUT_P,
    training: KINDS.boolean,
  });
  expectFloating('dropout', 'x', expectTensor('dropout', 'x', x));
  if (p === 0 || !training) return x.expand(x.shape);
  return p === 1 ? x.mul(0) : temporaries(() => dropoutOp({ x, state: drawState(x.device), p }));
}
