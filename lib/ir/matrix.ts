// Pointwise expressions over a matrix, for the kernels whose threads take runs of 8 from its rows:
// a product's epilogue, and what comes before a rounding to float8.
import type { Storage } from '../backend/storage';
import { BYTES, viewOf, type Shape, type View } from '../backend/view';
import { countOf, repeatsElements, viewStrides } from '../core/shape';
import { Emitter, Parameters, STORED } from './emitter';
import { noForm, viewsBy, type Expression, type Step } from './expr';
import { rangesOf } from './ranges';

const KINDS = [
  'read',
  'write',
  'constant',
  'apply',
  'convert',
  'round',
  'multiplyAdd',
  'accumulate',
  'measure',
  'column',
];

/** The same expression with a point for each element of a matrix, if such a kernel can run it. */
export function overMatrix(expression: Expression, shape: Shape): Expression | undefined {
  const { steps } = expression;
  const hasColumns = steps.some(({ kind }) => ['accumulate', 'measure', 'column'].includes(kind));
  if (hasColumns && expression.shape.at(-1) !== shape[1]) return undefined;
  const tensors = expression.tensors.flatMap((view) => {
    const strides = countOf(view.shape) === countOf(shape) && viewStrides(view, shape);
    return strides ? viewOf(view, { shape, strides }) : [];
  });
  const hasRuns = ({ offset, strides: [pitch, stride] }: View): boolean =>
    stride === 0 || (stride === 1 && pitch % 8 === 0 && offset % 8 === 0);
  const result = { ...expression, shape, tensors };
  const fits =
    shape[1] % 8 === 0 &&
    tensors.length === expression.tensors.length &&
    steps.every(({ kind }) => KINDS.includes(kind)) &&
    rangesOf(steps, tensors).fallible.size === 0 &&
    tensors.every(hasRuns) &&
    !viewsBy(result, 'write').some(repeatsElements);
  return fits ? result : undefined;
}

/** Of each point, leaving out values for a whole row. */
export const bytesAtPoint = (views: readonly View[]): number =>
  views.reduce((sum, { dtype, strides }) => sum + (strides[1] && BYTES[dtype]), 0);

export abstract class MatrixEmitter extends Emitter {
  /** `isAligned` says which storages are sure to start at a multiple of 16 bytes. */
  constructor(
    { steps, tensors }: Expression,
    private readonly isAligned: (storage: Storage) => boolean,
    protected readonly parameters = new Parameters(),
  ) {
    super(steps, tensors);
  }

  /** The value of the point's own element. */
  protected abstract loaded(view: View): string;

  /** Gives the name of a new parameter, a `Matrix` of native/gpu/matrix.cuh. */
  protected declared(view: View): string {
    const [pitch, stride] = view.strides;
    const type = `Matrix<${STORED[view.dtype]}, ${stride === 0}, ${this.isAligned(view.storage)}>`;
    return this.parameters.declare(type, ['pointer', view], ['int64', pitch]);
  }

  protected override checked(_result: string, step: Step): never {
    throw noForm(step);
  }

  protected override fetched(step: Step): string {
    if (step.kind === 'constant') return this.parameters.number(step.value, step.exact);
    if (step.kind !== 'read') throw noForm(step);
    return this.loaded(this.tensors[step.tensor]);
  }
}
