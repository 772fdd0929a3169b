// Adding elements at the ends of dims, or cutting them off.
import { badArgument } from '../../backend/errors';
import { expect, KINDS, oneOf, readOptions } from '../../core/checks';
import { temporaries } from '../../core/scope';
import { type Tensor } from '../../core/tensor';
import { arange, constantLike } from '../creation';
import { expectHeld } from '../shared/elementwise';
import { operand } from '../shared/operands';
import { unshared } from './copies';
import { cat } from './joins';

/** A negative amount cuts. With nothing to add it gives a view. */
export function padDim(x: Tensor, dim: number, before: number, after: number, value = 0): Tensor {
  const first = Math.max(-before, 0);
  const kept = x.narrow(dim, first, x.shape[dim] - first - Math.max(-after, 0));
  const margin = (size: number): Tensor[] =>
    size > 0 ? [constantLike(x, value, x.shape.with(dim, size))] : [];
  return before > 0 || after > 0 ? cat([...margin(before), kept, ...margin(after)], dim) : kept;
}

/** For each mode: the most that it can add to a dim of `size`, and the element that a place shows. */
const EXTENSIONS = {
  replicate: {
    most: (size: number) => (size > 0 ? Infinity : 0),
    source: (places: Tensor, size: number) => places.clamp(0, size - 1),
  },
  circular: {
    most: (size: number) => size,
    source: (places: Tensor, size: number) => places.remainder(Math.max(size, 1)),
  },
  reflect: {
    most: (size: number) => Math.max(size - 1, 0),
    source: (places: Tensor, size: number) =>
      places
        .abs()
        .sub(size - 1)
        .abs()
        .neg()
        .add(size - 1),
  },
};

export interface PadOptions {
  mode?: 'constant' | 'reflect' | 'replicate' | 'circular';
  /** For 'constant': 0 by default. */
  value?: number;
}

/** `pads` has the amounts before and after the last dim, then those of the one before, and so on. A negative one cuts. */
export function pad(x: Tensor, pads: readonly number[], options?: PadOptions): Tensor {
  const { mode = 'constant', value = 0 } = readOptions('pad', options, {
    mode: oneOf('constant', 'reflect', 'replicate', 'circular'),
    value: KINDS.number,
  });
  const rank = operand('pad', 'x', x).ndim;
  if (expect('pad', 'pads', pads, KINDS.ints).length % 2 !== 0 || pads.length > 2 * rank)
    throw badArgument('pad', 'pads', `two numbers for each of at most ${rank} dims`, pads);
  if (mode !== 'constant' && value !== 0)
    throw badArgument('pad', 'value', "left out, unless mode is 'constant'", value);
  expectHeld('pad', 'value', value, x.dtype);
  return temporaries(() => {
    let padded = x;
    for (let i = 0; i < pads.length; i += 2) {
      const dim = rank - 1 - i / 2;
      let [before, after, size] = [pads[i], pads[i + 1], x.shape[dim]];
      const most = mode === 'constant' ? Infinity : EXTENSIONS[mode].most(size);
      if (Math.min(before, 0) + Math.min(after, 0) < -size || Math.max(before, after) > most) {
        const expected = `amounts that fit the ${size} of dim ${dim}, in mode '${mode}'`;
        throw badArgument('pad', 'pads', expected, pads, 'SHAPE_MISMATCH');
      }
      if (mode === 'circular' && Math.min(before, after) < 0) {
        // What is left after the cut is what wraps around.
        padded = padDim(padded, dim, Math.min(before, 0), Math.min(after, 0));
        [before, after, size] = [Math.max(before, 0), Math.max(after, 0), padded.shape[dim]];
      }
      if (mode === 'constant' || Math.max(before, after) <= 0)
        padded = padDim(padded, dim, before, after, value);
      else {
        const places = arange(-before, size + after, { device: x.device });
        padded = padded.indexSelect(dim, EXTENSIONS[mode].source(places, size));
      }
    }
    return unshared(padded, x);
  });
}
