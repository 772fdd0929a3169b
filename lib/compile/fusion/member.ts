// The built-in kernels that can join a fused one, each as work on the elements of one shape.
import { isView, viewsOf, type Kernel, type Launch } from '../../backend/kernels/launch';
import { FLOAT8, viewOf, type Shape, type View } from '../../backend/view';
import { isFloating } from '../../core/dtype';
import { broadcastView, countOf, denseStrides } from '../../core/shape';
import { isElementwise, type ElementwiseLaunch } from '../../ir/expr';
import type { Task } from '../passes/task';
import type { Code, Value } from './code';
import { MAX_COLUMNS } from './geometry';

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
  compute(code: Code, inputs: readonly Value[]): Value[];
}

type Tensors = readonly (View | undefined)[];
type Describe<K extends Kernel> = (launch: Launch<K>) => Member | undefined;

const present = <T>(items: readonly (T | undefined)[]): T[] =>
  items.filter((item) => item !== undefined);

/** Puts `values` back in the places of the `views` that are present. */
function aligned(views: Tensors, values: readonly Value[]): (Value | undefined)[] {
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
  compute(code, loaded) {
    let next = 0;
    const values = inputs.map((input) =>
      isView(input) ? loaded[next++] : code.number(input, exact),
    );
    return [code.apply(fn, values, exact)];
  },
});

/** An op's body, whose steps become the fused kernel's. */
function elementwise(launch: ElementwiseLaunch): Member {
  const views = viewsOf([launch]);
  return {
    shape: views[0].shape,
    reads: views.slice(0, -1),
    writes: views.slice(-1),
    compute(code, inputs) {
      const values: Value[] = [];
      for (const step of launch.body) {
        const { exact, operands } = step;
        const given = operands.map((operand) => values[operand]);
        if (step.kind === 'load') values.push(inputs[step.tensor]);
        else if (step.kind === 'constant') values.push(code.number(step.value, exact));
        else if (step.kind === 'apply') values.push(code.apply(step.fn, given, exact));
        else if (step.kind === 'convert') values.push(code.apply('copy', given, exact));
        // Nothing reads the coordinates, and the last step is the store of its first operand.
        else values.push(given[0]);
      }
      return values.slice(-1);
    },
  };
}

const dropout: Describe<'Dropout'> = ({ x, state, out, p }) => ({
  shape: x.shape,
  positional: true,
  reads: [x],
  writes: [out],
  compute: (code, [value]) => [code.drop(value, state, p)],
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
      compute: (_, inputs) => [...inputs],
    };
  }
  const shape = [outer, length];
  if (inner > 1) return undefined;
  return alongRows(shape, {
    reads: [viewOf(x, { shape, strides: x.strides.slice(0, 2) })],
    writes: present([perRow(out, shape)]),
    compute: (code, [value]) => [
      code.apply('mul', [code.alongRow(combine, value), code.number(scale)]),
    ],
  });
};

const softmax: Describe<'Softmax'> = ({ x, out, log }) => {
  return alongRows(x.shape, {
    reads: [x],
    writes: [out],
    compute(code, [value]) {
      const shifted = code.apply('sub', [value, code.alongRow('Max', value)]);
      const weights = code.apply('exp', [shifted]);
      const sum = code.alongRow('Sum', weights);
      if (log) return [code.apply('sub', [shifted, code.apply('log', [sum])])];
      return [code.apply('mul', [weights, code.apply('div', [code.number(1), sum])])];
    },
  });
};

function rowMean(code: Code, value: Value, shape: Shape): Value {
  return code.apply('div', [code.alongRow('Sum', value), code.number(shape[shape.length - 1])]);
}

const norm: Describe<'Norm'> = ({ x: given, weight, bias, out, rstd, mean, eps }) => {
  const { shape } = given;
  const reads = [given, weight, bias].map((view) => view && broadcastView(view, shape));
  return alongRows(shape, {
    reads: present(reads),
    writes: present([out, perRow(rstd, shape), perRow(mean, shape)]),
    compute(code, inputs) {
      const [x = '', gain = code.number(1), shift = code.number(0)] = aligned(reads, inputs);
      const centre = mean && rowMean(code, x, shape);
      const centred = centre ? code.apply('sub', [x, centre]) : x;
      const scale = code.inverseRootMeanSquare(centred, eps);
      const result = code.multiplyAdd(code.apply('mul', [centred, scale]), gain, shift);
      return present([result, scale, centre]);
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
    compute(code, inputs) {
      const [x = '', grad = '', scale = '', gain, centre] = aligned(reads, inputs);
      const y = code.apply('mul', [centre ? code.apply('sub', [x, centre]) : x, scale]);
      const g = gain ? code.apply('mul', [grad, gain]) : grad;
      const centred = centre ? code.apply('sub', [g, rowMean(code, g, shape)]) : g;
      const slope = code.apply('neg', [rowMean(code, code.apply('mul', [g, y]), shape)]);
      const result = code.apply('mul', [scale, code.multiplyAdd(y, slope, centred)]);
      return present([result, dWeight && code.apply('mul', [grad, y]), dBias && grad]);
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
