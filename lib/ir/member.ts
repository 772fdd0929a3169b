// The built-in kernels that can join a fused one, each as work on the elements of one shape.
import { viewsOf, type Kernel, type Launch } from '../backend/kernels/launch';
import { FLOAT8, isView, viewOf, type Shape, type View } from '../backend/view';
import { fitsInt32, isFloating } from '../core/dtype';
import { broadcastView, countOf, denseStrides } from '../core/shape';
import { MAX_COLUMNS } from './emit-rows';
import { isElementwise, type ElementwiseLaunch } from './launch';
import { alongRow, dropped, inverseRootMeanSquare, multiplyAdd } from './rows';
import { atColumn, column, gatherRow, sumOfExponentials, type Sum } from './rows';
import { apply, checked, float, int, select, type Scalar } from './trace';

export interface Member {
  readonly shape: Shape;
  /** Set where it matters which elements form a row: the last dim's size. */
  readonly columns?: number;
  /** Whether it reduces along rows. */
  readonly reducesRows?: boolean;
  /** Whether it needs so little of what it reads that it may only follow work that reads the rest. */
  readonly isSparse?: boolean;
  /** Whether its launches would store what it does not, so that it gains even alone. */
  readonly isSeveralKernels?: boolean;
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
export function perRow(view: View | undefined, shape: Shape): View | undefined {
  return view && viewOf(view, { shape, strides: [...denseStrides(shape.slice(0, -1)), 0] });
}

/** A long row takes a whole block, so fewer of them would leave most of a GPU idle. */
const LEAST_LONG_ROWS = 64;
/** Of elements, for a sum over each batch of rows, which also takes a block. */
const LEAST_BATCH = 1024;
/** Of a table's columns. Shorter rows are not worth a team of threads. */
const LEAST_GATHERED = 8;

function alongRows(shape: Shape, member: Omit<Member, 'shape'>): Member | undefined {
  const columns = shape[shape.length - 1];
  if (columns < 2 || !fitsInt32(columns)) return undefined;
  if (columns > MAX_COLUMNS && countOf(shape) < LEAST_LONG_ROWS * columns) return undefined;
  return { shape, columns, reducesRows: true, ...member };
}

const pointwise: Describe<'Pointwise'> = ({ fn, exact, out, inputs }) => ({
  shape: out.shape,
  reads: inputs.filter(isView),
  writes: [out],
  body(...loaded) {
    const terms = inputs.map((input) => (isView(input) ? (loaded.shift() as Scalar) : input));
    const [first, ...others] = terms.map(exact ? int : float);
    // The same bits, without the general power's code and registers.
    const isSquare = fn === 'pow' && !exact && inputs[1] === 2;
    return [isSquare ? first.mul(first) : apply(fn, first, ...others)];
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
  if (combine === 'Sum' && (outer === 1 || (inner > 1 && length * inner >= LEAST_BATCH))) {
    return {
      shape: x.shape,
      columns: inner > 1 ? inner : undefined,
      reads: [x],
      writes: [],
      sums: [{ out, of: inner > 1 ? 'columns' : 'all', batches: outer, scale }],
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
      const peak = alongRow('Max', value);
      const shifted = value.sub(peak);
      const weights = shifted.exp();
      const isLong = x.shape[x.shape.length - 1] > MAX_COLUMNS;
      const sum = isLong ? sumOfExponentials(value, peak) : alongRow('Sum', weights);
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
    sums: present([dWeight, dBias]).map((out) => ({ out, of: 'columns', batches: 1, scale: 1 })),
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

const gather: Describe<'Gather'> = ({ table, rows, indices: [index, ...others] }) => {
  const [count, columns] = [table.shape[0], countOf(table.shape.slice(1))];
  if (others.length > 0 || columns < LEAST_GATHERED || !fitsInt32(count)) return undefined;
  const shape = [countOf(index.shape), columns];
  const matrix = viewOf(table, { shape: [count, columns], strides: [columns, 1] });
  return {
    shape,
    columns,
    reads: present([perRow(index, shape)]),
    writes: [viewOf(rows, { shape, strides: [columns, 1] })],
    body: (row) => [gatherRow(matrix, row)],
  };
};

const KERNELS: { readonly [K in Kernel]?: Describe<K> } = {
  Pointwise: pointwise,
  Dropout: dropout,
  Gather: gather,
  Reduce: reduce,
  Softmax: softmax,
  Norm: norm,
  NormBackward: normBackward,
};

/** `x`'s element of each row at that row's `index`, as `gather` along the last dim gives it. */
export function pickingMember(x: View, index: View, out: View): Member | undefined {
  const { shape } = x;
  return alongRows(shape, {
    isSparse: true,
    reads: [x, broadcastView(index, shape)],
    writes: [broadcastView(out, shape)],
    body: (value, place) => [atColumn(value, checked(place, shape[shape.length - 1]))],
  });
}

/** `x` with each row's `src` at that row's `index`, as `scatter` along the last dim gives it. */
export function placingMember(x: View, index: View, src: View, out: View): Member | undefined {
  const { shape } = x;
  const columns = shape[shape.length - 1];
  if (columns < 2 || !fitsInt32(columns)) return undefined;
  return {
    shape,
    columns,
    positional: true,
    reads: [x, ...[index, src].map((view) => broadcastView(view, shape))],
    writes: [out],
    body: (value, place, placed) => [select(column().eq(checked(place, columns)), placed, value)],
  };
}

export function swapped(member: Member, swap: (view: View) => View): Member {
  return { ...member, reads: member.reads.map(swap), writes: member.writes.map(swap) };
}

type AsMember = (launches: readonly Launch[]) => Member | undefined;

/** The same launches, which fuse as what `describe` gives. Passes may have moved their tensors by then. */
export function fusible(launches: Launch[], describe: () => Member | undefined): Launch[] {
  const asMember: AsMember = (now) => {
    const [before, after, member] = [viewsOf(launches), viewsOf(now), describe()];
    const moved = new Map(before.map(({ storage }, i) => [storage, after[i].storage]));
    const swap = (view: View): View => ({
      ...viewOf(view),
      storage: moved.get(view.storage) ?? view.storage,
    });
    return member && swapped(member, swap);
  };
  return launches.map((launch) => ({ ...launch, asMember }));
}

function describedBy(launches: readonly Launch[]): Member | undefined {
  const [launch] = launches;
  if ('asMember' in launch) return (launch.asMember as AsMember)(launches);
  if (launches.length > 1) return undefined;
  if (isElementwise(launch)) return elementwise(launch);
  return (KERNELS[launch.kernel] as Describe<Kernel> | undefined)?.(launch);
}

export function memberOf(launches: readonly Launch[]): Member | undefined {
  const hasFloat8 = viewsOf(launches).some(({ dtype }) => dtype === FLOAT8);
  const member = launches.length > 0 && !hasFloat8 ? describedBy(launches) : undefined;
  return member && countOf(member.shape) > 0 ? member : undefined;
}
