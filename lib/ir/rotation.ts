// A rotary embedding as the epilogue of the product that gives its heads.
import type { Launch } from '../backend/kernels/launch';
import { viewOf, type Shape, type View } from '../backend/view';
import { isContiguous } from '../core/shape';
import type { Expression } from './expr';
import { TILE_COLUMNS, TILE_ROWS } from './product';
import { note, read, rounded, slotOf, traceElements, write, type Scalar } from './trace';

/** For heads of twice `pairs` columns: minus the second half of each, and then the first. */
const rotateHalf = (value: Scalar, pairs: number): Scalar =>
  note({ kind: 'rotateHalf', pairs }, false, [value]);

/** The point's element of a float32 matrix that is repeated down and along. */
const readTiled = (table: View): Scalar =>
  note({ kind: 'readTiled', tensor: slotOf(table) }, false);

/** Over the product's `shape`, if each tile has whole heads, and tokens of only one sequence. */
export function rotationOver(rotary: Launch<'Rotary'>, shape: Shape): Expression | undefined {
  const { x, cos, sin, out, interleaved, backwards } = rotary;
  const [[batch, length, heads, dims], pairs] = [x.shape, cos.shape[3]];
  const [bySequence, byToken, byHead] = cos.strides;
  const isShared = batch > 1 && bySequence === 0 && length % TILE_ROWS === 0;
  const hasRows = isShared || batch === 1 || bySequence === length * byToken;
  const hasHeads = dims === 2 * pairs && heads * dims === shape[1] && TILE_COLUMNS % dims === 0;
  const isAligned = [pairs, byToken, cos.offset, sin.offset, out.offset].every((n) => n % 8 === 0);
  const isPlain = !interleaved && (byHead === 0 || heads === 1) && [x, out].every(isContiguous);
  if (!hasRows || !hasHeads || !isAligned || !isPlain) return undefined;
  const table = { shape: [isShared ? length : shape[0], pairs], strides: [byToken, 1] };
  const matrix = (view: View): View => viewOf(view, { shape, strides: [shape[1], 1] });
  return traceElements(shape, () => {
    const value = read(matrix(x));
    const [c, s] = [cos, sin].map((angles) => readTiled(viewOf(angles, table)));
    const [own, other] = [value.mul(c), rotateHalf(value, pairs).mul(s)];
    write(matrix(out), rounded(out.dtype, backwards ? own.sub(other) : own.add(other)));
  });
}
