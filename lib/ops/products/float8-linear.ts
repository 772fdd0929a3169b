// A linear layer whose three products take float8 operands, for `autocast('float8_e4m3')`.
// native/common/float8_blocks.h has the format.
import { badArgument, FlashtraceError } from '../../backend/errors';
import type { Launch } from '../../backend/kernels/launch';
import { FLOAT8, type Shape, type View } from '../../backend/view';
import { expectDtype, expectFloating, expectShape, oneOf } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import type { Spec } from '../../core/dispatch/registry';
import { isFloating } from '../../core/dtype';
import { refuseGradient } from '../../core/float8';
import { mode, withMode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import { countOf } from '../../core/shape';
import { Tensor } from '../../core/tensor';
import { dense } from '../layout/copies';
import { expectLayout, isTransposed } from '../shared/operands';
import { lowered } from '../shared/precision';

const [BLOCK, PADDING] = [128, 16];
/** With fewer rows or features, rounding the operands always costs more than it saves. */
const LEAST_SIZE = 256;

/** The codes and the scales. */
type Blocks = readonly Tensor[];

/** What shares a scale: 128 terms of one sum, or of each of 128 neighbouring sums. */
type Form = 'lines' | 'squares';
const FORM = oneOf(undefined, 'lines', 'squares');

/** For a matrix whose rows have the terms of the sums. With no form, both are empty. */
function specsOf(shape: Shape, form?: Form): Spec[] {
  const [lines, length] = shape.map((size) => (form ? Math.ceil(size / PADDING) * PADDING : 0));
  const [down, across] = [lines, length].map((size) => Math.ceil(size / BLOCK));
  const scales = form === 'squares' ? [down, Math.ceil(across / 4) * 4] : [across, lines];
  return [
    { shape: [lines, length], dtype: FLOAT8 },
    { shape: scales, dtype: 'float32' },
  ];
}

function expectBlocks(where: string, name: string, blocks: Blocks, shape: Shape, form: Form): void {
  if (blocks.length !== 2 || shape.includes(0))
    throw badArgument(where, name, 'the codes and scales of a matrix that is not empty', blocks);
  specsOf(shape, form).forEach((spec, i) => {
    expectDtype(where, `${name}[${i}]`, blocks[i], spec.dtype);
    expectShape(where, `${name}[${i}]`, blocks[i], spec.shape);
    refuseGradient(where, `${name}[${i}]`, blocks[i], 'codes and scales');
  });
}

const asMatrix = ({ shape }: View): Shape => [countOf(shape.slice(0, -1)), shape.at(-1) ?? 1];

const recordOf = ([codes, scales]: readonly View[], form: Form) => ({
  codes,
  scales,
  hasSquares: form === 'squares',
});

/** Gives the blocks of the rows of `x`, and then those of its columns. */
const toBlocks = register({
  name: 'float8Blocks',
  schema: { x: 'tensor', byRow: FORM, byColumn: FORM },
  prepare: ({ x }) => ({ x: dense(x) }),
  meta({ x, byRow, byColumn }): Spec[] {
    expectFloating('float8Blocks', 'x', x);
    expectLayout('float8Blocks', 'x', x, x.ndim === 2, 'a matrix');
    return [...specsOf(x.shape, byRow), ...specsOf(x.shape.toReversed(), byColumn)];
  },
  launches: ({ x, byRow, byColumn }, out) => ({
    kernel: 'ToFloat8Blocks',
    x,
    byRow: byRow && recordOf(out, byRow),
    byColumn: byColumn && recordOf(out.slice(2), byColumn),
  }),
});

function blocksOf(matrix: Tensor, byRow?: Form, byColumn?: Form): [Blocks, Blocks] {
  if (!matrix.isContiguous() && isTransposed(matrix)) {
    const [columns, rows] = blocksOf(matrix.transpose(0, 1), byColumn, byRow);
    return [rows, columns];
  }
  const all = withMode({ grad: false }, () => toBlocks({ x: matrix, byRow, byColumn }));
  return [all.slice(0, 2), all.slice(2)];
}

function productLaunch(
  [lines, squares]: readonly (readonly View[])[],
  out: View,
  { bias, transposed }: { bias?: View; transposed?: boolean },
): Launch {
  const operands = [recordOf(lines, 'lines'), recordOf(squares, 'squares')];
  const [a, b] = transposed ? operands.reverse() : operands;
  return { kernel: 'Float8Matmul', a, b, bias, out };
}

/** `lines`, from `[m, k]`, times the transpose of `squares`, from `[n, k]`; or that result `transposed`. */
const product = register({
  name: 'float8Product',
  schema: {
    ...({ lines: 'tensors', squares: 'tensors', m: 'size', n: 'size', k: 'size' } as const),
    transposed: 'boolean?',
  },
  takesFloat8: ['lines', 'squares'],
  prepare: ({ lines, squares }) => ({ lines: lines.map(dense), squares: squares.map(dense) }),
  meta({ lines, squares, m, n, k, transposed }) {
    expectBlocks('float8Product', 'lines', lines, [m, k], 'lines');
    expectBlocks('float8Product', 'squares', squares, [n, k], 'squares');
    return { shape: transposed ? [n, m] : [m, n], dtype: 'bfloat16' as const };
  },
  launches: (args, out) => productLaunch([args.lines, args.squares], out, args),
});

/** It multiplies the blocks. `x` and `weight`, which those stand for, take the gradients. */
const linearOp = register({
  name: 'float8Linear',
  schema: {
    ...({ x: 'tensor', weight: 'tensor', bias: 'tensor?' } as const),
    ...({ xRows: 'tensors', xColumns: 'tensors', weightRows: 'tensors' } as const),
    weightColumns: 'tensors',
  },
  takesFloat8: ['xRows', 'xColumns', 'weightRows', 'weightColumns'],
  hasUnreadArguments: true,
  prepare: ({ bias, xRows, weightRows }) => ({
    bias: dense(bias),
    xRows: xRows.map(dense),
    weightRows: weightRows.map(dense),
  }),
  meta({ x, weight, bias, xRows, weightRows }) {
    const fits = weight.ndim === 2 && weight.shape[1] === x.shape.at(-1);
    expectLayout('linear', 'weight', weight, fits, '[outFeatures, inFeatures]');
    if (bias) expectShape('linear', 'bias', bias, [weight.shape[0]]);
    if (bias) expectDtype('linear', 'bias', bias, 'bfloat16');
    expectBlocks('float8Linear', 'xRows', xRows, asMatrix(x), 'lines');
    expectBlocks('float8Linear', 'weightRows', weightRows, weight.shape, 'squares');
    return { shape: x.shape.with(-1, weight.shape[0]), dtype: 'bfloat16' as const };
  },
  launches: (args, out) => productLaunch([args.xRows, args.weightRows], out, args),
  saves: (needs) => [needs.x && 'weight', needs.x && 'weightColumns', needs.weight && 'xColumns'],
  backward(grad, { x, weight, xColumns, weightColumns }, needs) {
    if (mode.grad) {
      const message = `createGraph and jvp cannot follow a product in ${FLOAT8}. Use autocast('bfloat16')`;
      throw new FlashtraceError('NOT_SUPPORTED', message);
    }
    const [[rows], [outs, ins]] = [asMatrix(x), weight.shape];
    const matrix = grad.reshape([rows, outs]);
    // Gradients span the widest range, so they always have the finer scales.
    const forms = [needs.x, needs.weight].map((isNeeded) => (isNeeded ? 'lines' : undefined));
    const [byRow, byColumn] = blocksOf(matrix, ...forms);
    const ofX = (): Tensor => {
      const isKept = weightColumns[0].numel() > 0;
      const squares = isKept ? weightColumns : blocksOf(weight, undefined, 'squares')[1];
      const sizes = { m: rows, n: ins, k: outs };
      return product({ lines: byRow, squares, ...sizes }).view(x.shape);
    };
    const ofWeight = (): Tensor => {
      const [sizes, transposed] = [{ m: outs, n: ins, k: rows }, isTransposed(weight)];
      const operands = { lines: byColumn, squares: xColumns };
      const result = product({ ...operands, ...sizes, transposed }).to(weight.dtype);
      return transposed ? result.transpose(0, 1) : result;
    };
    return { x: needs.x && ofX(), weight: needs.weight && ofWeight(), bias: matrix };
  },
});

/** Whether autocast puts a product in float8. It sums over the weight's dim `inner`. */
export function multipliesInFloat8(x: unknown, weight: unknown, inner: 0 | 1): boolean {
  if (!mode.autocast || !mode.float8) return false;
  if (mode.batchInvariant) {
    const message = `autocast('${FLOAT8}') does not go with setBatchInvariant(true)`;
    throw new FlashtraceError('NOT_SUPPORTED', message);
  }
  if (!(x instanceof Tensor && weight instanceof Tensor)) return false;
  const [rows, columns] = asMatrix(x);
  const fits = weight.ndim === 2 && weight.shape[inner] === columns && x.device === weight.device;
  const areFloats = isFloating(x.dtype) && isFloating(weight.dtype);
  return fits && areFloats && Math.min(rows, ...weight.shape) >= LEAST_SIZE;
}

/**
 * A float32 weight is read once for both passes, and its columns are kept meanwhile. One that
 * `isGathered` from shards is not, since each rank would then hold a whole copy.
 */
export function float8Linear(
  given: { x: Tensor; weight: Tensor; bias?: Tensor },
  isGathered = false,
): Tensor {
  return temporaries(() => {
    const [x, weight, bias] = [lowered(given.x), given.weight, lowered(given.bias)];
    const kept = (isWanted: boolean): Form | undefined =>
      mode.grad && isWanted ? 'squares' : undefined;
    const [xRows, xColumns] = blocksOf(x.flatten(0, -2), 'lines', kept(weight.requiresGrad));
    const keepsWeight = x.requiresGrad && weight.dtype === 'float32' && !isGathered;
    const [weightRows, weightColumns] = blocksOf(weight, 'squares', kept(keepsWeight));
    return linearOp({ x, weight, bias, xRows, xColumns, weightRows, weightColumns });
  });
}
