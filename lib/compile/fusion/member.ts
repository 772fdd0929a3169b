// The built-in kernels that can join a fused one, each as work on the elements of one shape.
import { viewsOf, type Kernel, type Launch } from '../../backend/kernels/launch';
import { FLOAT8, viewOf, type Shape, type View } from '../../backend/view';
import { isFloating } from '../../core/dtype';
import { broadcastView, countOf, denseStrides } from '../../core/shape';
import { MAX_COLUMNS } from '../../ir/geometry';
import { isElementwise, type ElementwiseLaunch } from '../../ir/launch';
import { alongRow, dropped, inverseRootMeanSquare, multiplyAdd } from '../../ir/rows';
import { apply, float, int, type Scalar } from '../../ir/trace';
import { isView } from '../graph/node';
import type { Task } from '../passes/task';

/** A sum that a second kernel finishes: of each column, or of everything. */
export interface Sum {
  readonly out: View;
  readonly of: 'columns' | 'all';
  readonly scale: number;
}

export interface Member {
  readonly shape: Shape;
  /** Set where it matters which elements form a row: the last dim's size. */
  readonly columns?: number;
  /** Whether it reduces along rows, which must then fit a block. */
  readonly reducesRows?: boolean;
  /** Whether it depends on each element's position. */
  readonly positional?: boolean;
  /** All of `shape`. One with a last stride of 0 has a value for each row. */
  readonly reads: readonly View[];
  readonly writes: readonly View[];
  readonly sums?: readonly Sum[];
  /** From a value for each of `reads` to one for each of `writes`, and then of `sums`. */
  readonly body: (...inputs: Scalar[]) => Scalar[];
}

type Tensors = readonly (View | undefined)[];
type Describe<K extends Kernel> = (launch: Launch<K>) => Member | undefined;

const present = <T>(items: readonly (T | undefined)[]): T[] =>
  items.filter((item) => item !== undefined);

/** Puts `values` back in the places of the `views` that are present. */
function aligned(views: Tensors, values: readonly Scalar[]): (Scalar | undefined)[] {
  let next = 0;
  return views.map((view) => view && values[next++]);
}

/** A dense tensor with an element for each row of `shape`, spread along the rows. */
function perRow(view: View | undefined, shape: Shape): View | undefined {
  return view && viewOf(view, { shape, strides: [...denseStrides(shape.slice(0, -1)), 0] });
}

function alongRows(shape: Shape, member: Omit<Member, 'shape'>): Member | undefined {
  const columns = shape[shape.length - 1];
  if (columns < 2 || columns > MAX_COLUMNS) return undefined;
  return { shape, columns, reducesRows: true, ...member };
}

const pointwise: Describe<'Pointwise'> = ({ fn, exact, out, inputs }) => ({
  shape: out.shape,
  reads: inputs.filter(isView),
  writes: [out],
  body(...loaded) {
    const terms = inputs.map((input) => (isView(input) ? (loaded.shift() as Scalar) : input));
    return [apply(fn, ...terms.map(exact ? int : float))];
  },
});

function elementwise(launch: ElementwiseLaunch): Member {
  const views = viewsOf([launch]);
  const [reads, writes] = [views.slice(0, -1), views.slice(-1)];
  return { shape: views[0].shape, reads, writes, body: (...inputs) => [launch.body(...inputs)] };
}

const dropout: Describe<'Dropout'> = ({ x, state, out, p }) => ({
  shape: x.shape,
  positional: true,
  reads: [x],
  writes: [out],
  body: (value) => [dropped(value, state, p)],
});

const COMBINES = { sum: 'Sum', max: 'Max', min: 'Min', argmax: undefined } as const;

const reduce: Describe<'Reduce'> = ({ kind, x, out, scale }) => {
  const [outer, length, inner] = x.shape;
  const combine = COMBINES[kind];
  if (!combine || !isFloating(x.dtype)) return undefined;
  if (combine === 'Sum' && outer === 1) {
    return {
      shape: x.shape,
      columns: inner > 1 ? inner : undefined,
      reads: [x],
      writes: [],
      sums: [{ out, of: inner > 1 ? 'columns' : 'all', scale }],
      body: (value) => [value],
    };
  }
  const shape = [outer, length];
  if (inner > 1) return undefined;
  return alongRows(shape, {
    reads: [viewOf(x, { shape, strides: x.strides.slice(0, 2) })],
    writes: present([perRow(out, shape)]),
    body: (value) => [alongRow(combine, value).mul(scale)],
  });
};

const softmax: Describe<'Softmax'> = ({ x, out, log }) => {
  return alongRows(x.shape, {
    reads: [x],
    writes: [out],
    body(value) {
      const shifted = value.sub(alongRow('Max', value));
      const weights = shifted.exp();
      const sum = alongRow('Sum', weights);
      return [log ? shifted.sub(sum.log()) : weights.mul(float(1).div(sum))];
    },
  });
};

function rowMean(value: Scalar, shape: Shape): Scalar {
  return alongRow('Sum', value).div(shape[shape.length - 1]);
}

const norm: Describe<'Norm'> = ({ x: given, weight, bias, out, rstd, mean, eps }) => {
  const { shape } = given;
  const reads = [given, weight, bias].map((view) => view && broadcastView(view, shape));
  return alongRows(shape, {
    reads: present(reads),
    writes: present([out, perRow(rstd, shape), perRow(mean, shape)]),
    body(x, ...affine) {
      const [gain = float(1), shift = float(0)] = aligned(reads.slice(1), affine);
      const centre = mean && rowMean(x, shape);
      const centred = centre ? x.sub(centre) : x;
      const scale = inverseRootMeanSquare(centred, eps);
      return present([multiplyAdd(centred.mul(scale), gain, shift), scale, centre]);
    },
  });
};

// With y the normalised row and g = dOut * weight: dx = rstd (g - mean(g) - y mean(g y)).
const normBackward: Describe<'NormBackward'> = (launch) => {
  const { x: given, dOut, weight, rstd, mean, dx, dWeight, dBias } = launch;
  const { shape } = given;
  const reads = [
    given,
    dOut,
    perRow(rstd, shape),
    weight && broadcastView(weight, shape),
    perRow(mean, shape),
  ];
  return alongRows(shape, {
    reads: present(reads),
    writes: [dx],
    sums: present([dWeight, dBias]).map((out) => ({ out, of: 'columns', scale: 1 })),
    body(x, grad, scale, ...optional) {
      const [gain, centre] = aligned([weight, mean], optional);
      const y = (centre ? x.sub(centre) : x).mul(scale);
      const g = gain ? grad.mul(gain) : grad;
      const centred = centre ? g.sub(rowMean(g, shape)) : g;
      const result = scale.mul(multiplyAdd(y, rowMean(g.mul(y), shape).neg(), centred));
      return present([result, dWeight && grad.mul(y), dBias && grad]);
    },
  });
};

const KERNELS: { readonly [K in Kernel]?: Describe<K> } = {
  Pointwise: pointwise,
  Dropout: dropout,
  Reduce: reduce,
  Softmax: softmax,
  Norm: norm,
  NormBackward: normBackward,
};

export function memberOf({ launches }: Task): Member | undefined {
  if (launches.length !== 1) return undefined;
  const [launch] = launches;
  if (isElementwise(launch)) return elementwise(launch);
  if (viewsOf(launches).some(({ dtype }) => dtype === FLOAT8)) return undefined;
  const member = (KERNELS[launch.kernel] as Describe<Kernel> | undefined)?.(launch);
  return member && countOf(member.shape) > 0 ? member : undefined;
}
