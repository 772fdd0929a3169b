import { badArgument } from '../../backend/errors';
import {
  expectFloating,
  expectShape,
  expectTensor,
  KINDS,
  oneOf,
  readOptions,
} from '../../core/checks';
import { temporaries } from '../../core/scope';
import { broadcastsTo } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import { cat, stack } from '../layout/copies';

export interface RotaryOptions {
  /** Pairs are neighbours (GPT-J), and not the two halves (GPT-NeoX, Llama). */
  interleaved?: boolean;
  /** int32 `[S]` or `[B, S]`; `[T]` when packed. By default 0, 1, 2, … */
  positions?: Tensor;
  layout?: 'bshd' | 'bhsd' | 'thd';
}

const OPTIONS = {
  interleaved: KINDS.boolean,
  positions: KINDS.tensor,
  layout: oneOf('bshd', 'bhsd', 'thd'),
};

/**
 * Rotary position embedding. `cos` and `sin` are `[positions, pairs]`; the first `2 * pairs` of each
 * head's dims are turned, in float32, and the rest pass through.
 */
export function rotary(x: Tensor, cos: Tensor, sin: Tensor, options?: RotaryOptions): Tensor {
  const {
    interleaved = false,
    positions,
    layout = 'bshd',
  } = readOptions('rotary', options, OPTIONS);
  for (const [name, tensor] of Object.entries({ x, cos, sin }))
    expectFloating('rotary', name, expectTensor('rotary', name, tensor));
  if (x.ndim !== layout.length)
    throw badArgument(
      'rotary',
      'x',
      `of rank ${layout.length}, for layout '${layout}'`,
      x,
      'SHAPE_MISMATCH',
    );
  const headAxis = layout.indexOf('h');
  const tokens = x.shape.slice(0, -1).toSpliced(headAxis, 1);
  const [length, dims] = [tokens[tokens.length - 1], x.shape[x.ndim - 1]];
  const [rows, pairs] = cos.shape;
  if (cos.ndim !== 2 || 2 * pairs > dims || (!positions && rows < length)) {
    throw badArgument(
      'rotary',
      'cos',
      `[${positions ? 'positions' : `${length} or more`}, at most ${dims >> 1}]`,
      cos,
      'SHAPE_MISMATCH',
    );
  }
  expectShape('rotary', 'sin', sin, cos.shape, 'like cos');
  if (positions && !broadcastsTo(positions.shape, tokens))
    expectShape('rotary', 'positions', positions, tokens);

  return temporaries(() => {
    const [c, s] = [cos, sin].map((table) =>
      (positions ? table.at(positions) : table.narrow(0, 0, length))
        .to('float32')
        .expand([...tokens, pairs])
        .unsqueeze(headAxis),
    );
    const [turned, passed] = x.split([2 * pairs, dims - 2 * pairs], -1);
    const [a, b] = interleaved
      ? turned.view([...x.shape.slice(0, -1), pairs, 2]).unbind(-1)
      : turned.split([pairs, pairs], -1);
    const halves = [a.mul(c).sub(b.mul(s)), a.mul(s).add(b.mul(c))].map((half) => half.to(x.dtype));
    return cat([...(interleaved ? [stack(halves, -1).flatten(-2)] : halves), passed], -1);
  });
}
