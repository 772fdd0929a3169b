// The language of op bodies. A body is called once, on scalars that note each step that it takes.
import { viewOf, type DType, type Shape, type View } from '../backend/view';
import { fitsInt32, holdsFloats } from '../core/dtype';
import type {
  Expression,
  ModOperation,
  Operation,
  ProductOperation,
  RowOperation,
  Step,
} from './expr';

/** A whole number takes the type of the scalars beside it. No number is written into source. */
export type Term = Scalar | number;
export type Point = readonly Scalar[];

// Of the body that is being traced.
let steps: Step[] = [];
let tensors: View[] = [];

export function note(
  operation: Operation | RowOperation | ProductOperation | ModOperation,
  exact: boolean,
  operands: readonly Scalar[] = [],
): Scalar {
  const step = { ...operation, exact, operands: operands.map((operand) => operand.step) };
  return new Scalar(steps.push(step) - 1, exact);
}

const isExact = (term: Term): boolean => (typeof term === 'number' ? fitsInt32(term) : term.exact);

function typed(term: Term, exact: boolean): Scalar {
  if (typeof term === 'number') return note({ kind: 'constant', value: term }, exact);
  return term.exact === exact ? term : note({ kind: 'convert' }, exact, [term]);
}

export const int = (term: Term): Scalar => typed(term, true);
export const float = (term: Term): Scalar => typed(term, false);

/** `term` in the type that `tensor` is computed in. */
export const like = (tensor: View, term: Term): Scalar => typed(term, !holdsFloats(tensor.dtype));

/** A function of native/common/scalar.h: in int32 if all the terms are, and else in float32. */
export function apply(fn: string, ...terms: Term[]): Scalar {
  const exact = terms.every(isExact);
  const operands = terms.map((term) => typed(term, exact));
  return note({ kind: 'apply', fn }, exact, operands);
}

/** Both choices are computed. */
export function select(condition: Scalar, ifTrue: Term, ifFalse: Term): Scalar {
  return apply('where', typed(condition, isExact(ifTrue) && isExact(ifFalse)), ifTrue, ifFalse);
}

const REAL = ['div', 'exp', 'expm1', 'log', 'log1p', 'sqrt'] as const;
const EITHER = [
  ...(['add', 'sub', 'mul', 'truncDiv', 'neg', 'abs', 'minimum', 'maximum'] as const),
  ...(['eq', 'ne', 'lt', 'le', 'gt', 'ge', 'logicalAnd', 'logicalOr'] as const),
];

class Value {
  constructor(
    readonly step: number,
    readonly exact: boolean,
  ) {}
}

type Methods = Record<(typeof REAL | typeof EITHER)[number], (y?: Term) => Scalar>;

/** An int32 or a float32. A comparison gives 0 or 1. */
export interface Scalar extends Value, Methods {}
const Scalar = Value as new (step: number, exact: boolean) => Scalar;

for (const fn of [...REAL, ...EITHER]) {
  const isReal = REAL.some((name) => name === fn);
  (Value.prototype as Scalar)[fn] = function (this: Scalar, y?: Term) {
    return apply(fn, isReal ? float(this) : this, ...(y === undefined ? [] : [y]));
  };
}

/** `index`, and a fault unless it is from 0 to below `size`. */
export function checked(index: Scalar, size: number): Scalar {
  return note({ kind: 'check' }, true, [index, int(size)]);
}

export function slotOf(tensor: View): number {
  return tensors.includes(tensor) ? tensors.indexOf(tensor) : tensors.push(tensor) - 1;
}

/** The point's own element of a tensor that has the expression's shape. */
export function read(from: View): Scalar {
  return note({ kind: 'read', tensor: slotOf(from) }, !holdsFloats(from.dtype));
}

export function write(to: View, value: Scalar): void {
  note({ kind: 'write', tensor: slotOf(to) }, value.exact, [value]);
}

/** What a tensor of `dtype` would hold of `value`. */
export function rounded(dtype: DType, value: Scalar): Scalar {
  return note({ kind: 'round', dtype }, !holdsFloats(dtype), [value]);
}

function access(tensor: View, index: readonly Term[]): [slot: number, index: Scalar[]] {
  return [slotOf(tensor), (index.length > 0 ? index : [0]).map(int)];
}

/** Outside the tensor it gives 0. */
export function load(from: View, at: readonly Term[]): Scalar {
  const [tensor, index] = access(from, at);
  return note({ kind: 'load', tensor }, !holdsFloats(from.dtype), index);
}

/** Outside the tensor it does nothing. */
export function store(to: View, at: readonly Term[], term: Term): void {
  const value = typeof term === 'number' ? like(to, term) : term;
  const [tensor, index] = access(to, at);
  note({ kind: 'store', tensor }, value.exact, [value, ...index]);
}

/** Stores `fn` of the element and `term`, in a float32 or int32 tensor. Only for `scatterLaunch`. */
export function update(to: View, at: readonly Term[], fn: string, term: Term): void {
  const value = like(to, term);
  const [tensor, index] = access(to, at);
  note({ kind: 'update', fn, tensor }, value.exact, [value, ...index]);
}

/**
 * A loop, which may hold no other: `next` gives each turn's state from the last one's. It is a
 * reduction, or with a `store` in it a scan.
 */
export function fold(
  count: number,
  initial: readonly Scalar[],
  next: (turn: Scalar, ...state: Scalar[]) => readonly Scalar[],
): Scalar[] {
  const state = initial.map((value) => note({ kind: 'variable' }, value.exact, [value]));
  const results = next(note({ kind: 'loop', count }, true), ...state).map((value, i) =>
    typed(state.includes(value) ? apply('copy', value) : value, state[i].exact),
  );
  results.forEach((value, i) => note({ kind: 'assign' }, value.exact, [state[i], value]));
  note({ kind: 'end' }, true);
  return state;
}

export function trace(shape: Shape, body: (at: Point) => void): Expression {
  return traceElements(shape, () =>
    body(shape.map((_, dim) => note({ kind: 'coordinate', dim }, true))),
  );
}

/** For a body that needs no coordinates, since it only reads and writes its own elements. */
export function traceElements(shape: Shape, body: () => void): Expression {
  [steps, tensors] = [[], []];
  try {
    body();
    return {
      shape: shape.length > 0 ? shape : [1],
      tensors: tensors.map((view) =>
        view.shape.length > 0 ? view : viewOf(view, { shape: [1], strides: [1] }),
      ),
      steps,
    };
  } finally {
    [steps, tensors] = [[], []];
  }
}
