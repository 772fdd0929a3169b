// Resizing tensors of the form [batch, channels, ...spatial].
import { badArgument } from '../../backend/errors';
import { check, KINDS, oneOf, readOptions } from '../../core/checks';
import { listOf } from '../../core/dispatch/arguments';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { arange } from '../creation';
import { where } from '../pointwise/binary';
import { expectLayout, floatOperand, operand } from '../shared/operands';
import { eachDim, type Extent } from './spatial';

/** Keys's cubic, with the -0.75 that PyTorch has, at distances from 0 to 2. */
function cubic(distance: Tensor): Tensor {
  const near = distance.mul(1.25).sub(2.25).mul(distance.square()).add(1);
  const far = distance.sub(5).mul(distance).add(8).mul(distance).sub(4).mul(-0.75);
  return where(distance.le(1), near, far);
}

/** For each mode: its count of spatial dims, and the neighbours that it weighs, from the one below. */
const FILTERS = {
  linear: { rank: 1, taps: [0, 1] },
  bilinear: { rank: 2, taps: [0, 1] },
  bicubic: { rank: 2, taps: [-1, 0, 1, 2] },
};

export interface InterpolateOptions {
  /** One of `size` and `scaleFactor` is needed. */
  size?: Extent;
  scaleFactor?: Extent;
  mode?: 'nearest' | keyof typeof FILTERS;
  /** Maps the centres of the corner elements to each other, and not their outer edges. */
  alignCorners?: boolean;
}

const each = (expected: string, test: (value: unknown) => boolean) =>
  check<Extent>(`${expected}, or an array of them`, (value) => [...listOf(value)].every(test));

export const INTERPOLATE_OPTIONS = {
  size: each(KINDS.count.expected, (value) => KINDS.count.test(value)),
  scaleFactor: each('a number above 0', (value) => KINDS.finite.test(value) && value > 0),
  mode: oneOf('nearest', 'linear', 'bilinear', 'bicubic'),
  alignCorners: KINDS.boolean,
};

/** Gives `dim` a new `size`. `scale` is the distance in `x` between neighbours of the result. */
function resized(
  x: Tensor,
  dim: number,
  size: number,
  scale: number,
  options: InterpolateOptions,
): Tensor {
  const { mode = 'nearest', alignCorners } = options;
  const last = x.shape[dim] - 1;
  const read = (places: Tensor): Tensor => x.indexSelect(dim, places.clamp(0, last).to('int32'));
  const places = arange(size, { dtype: 'float32', device: x.device });
  if (mode === 'nearest') return read(places.mul(scale));
  const centres = alignCorners
    ? places.mul(last / Math.max(size - 1, 1))
    : places.add(0.5).mul(scale).sub(0.5);
  const below = centres.floor();
  const fractions = centres.sub(below).view(x.shape.map((_, d) => (d === dim ? size : 1)));
  const terms = FILTERS[mode].taps.map((tap) => {
    const distance = fractions.sub(tap).abs();
    return read(below.add(tap)).mul(mode === 'bicubic' ? cubic(distance) : distance.neg().add(1));
  });
  return terms.reduce((sum, term) => sum.add(term));
}

/** Resizes the dims after `[batch, channels]`. The default mode is 'nearest'. */
export function interpolate(x: Tensor, options: InterpolateOptions): Tensor {
  const name = 'interpolate';
  const given = readOptions(name, options, INTERPOLATE_OPTIONS);
  const { size, scaleFactor, mode = 'nearest', alignCorners } = given;
  const spatial = (mode === 'nearest' ? operand : floatOperand)(name, 'x', x).shape.slice(2);
  const rank = mode === 'nearest' ? Math.max(spatial.length, 1) : FILTERS[mode].rank;
  const fits = spatial.length === rank && !spatial.includes(0);
  expectLayout(
    name,
    'x',
    x,
    fits,
    `[batch, channels, and ${rank} sizes above 0] in mode '${mode}'`,
  );
  if (mode === 'nearest' && alignCorners !== undefined)
    throw badArgument(name, 'alignCorners', "left out in mode 'nearest'", alignCorners);
  const extent = size ?? scaleFactor;
  if (extent === undefined || (size && scaleFactor) || eachDim(rank, extent).length !== rank)
    throw badArgument(name, 'just one of size and scaleFactor', `given, for ${rank} dims`, options);
  return temporaries(() => {
    const result = eachDim(rank, extent).reduce((y, amount, i) => {
      const length = size ? amount : Math.floor(spatial[i] * amount);
      if (length === 0)
        throw badArgument(name, 'scaleFactor', 'one that leaves an element', amount);
      // As in PyTorch, a factor that leaves the size as it is, or for 'nearest' doubles it, does just that.
      const ratio = length / spatial[i];
      const isWhole =
        mode === 'nearest' ? ratio === 1 || ratio === 2 : ratio === 1 && mode !== 'bicubic';
      return resized(y, 2 + i, length, size || isWhole ? spatial[i] / length : 1 / amount, given);
    }, x);
    return result.to(x.dtype);
  });
}
