// `linearCrossEntropy` a block of rows at a time. A block's loss is whole as soon as it has its logits, so
// the gradients are computed in the forward pass, and no product runs twice.
import { BYTES } from '../../backend/view';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { empty, zerosLike } from '../creation';
import { cat } from '../layout/joins';
import { addProduct, linear } from '../products/matmul';
import { crossEntropyInPlace } from './cross-entropy';

/** For a block's logits, its rows' gradient and autocast's copy of the weight. The rest of 1 GiB is for the values of each row. */
const MOST_BYTES = 1012 * 2 ** 20;
/** Each block passes over the weight and its gradient, which with fewer rows takes longer than its products. */
const [LEAST_ROWS, ROW_UNIT] = [1024, 128];
/** A 16-bit weight's gradient is rounded once for each block, so it has no more blocks than the second. */
const [LEAST_BLOCKS, MOST_ROUNDINGS] = [4, 8];

/** How many rows a block has. Undefined where blocks of classes are faster or more accurate. */
export function blockRowsOf(hidden: Tensor, weight: Tensor): number | undefined {
  const [[rows, width], [classes], bytes] = [hidden.shape, weight.shape, BYTES[hidden.dtype]];
  // In float16, gradients need the loss's scale, which comes only with the backward pass.
  if (classes % 8 !== 0 || [hidden, weight].some(({ dtype }) => dtype === 'float16')) return;
  const room = MOST_BYTES - (weight.dtype === hidden.dtype ? 0 : weight.numel() * bytes);
  const units = Math.min(
    Math.ceil(rows / LEAST_BLOCKS / ROW_UNIT),
    Math.floor(room / ((classes + width) * bytes) / ROW_UNIT),
  );
  const size = units * ROW_UNIT;
  const isRounded = weight.requiresGrad && weight.dtype !== 'float32';
  return size >= LEAST_ROWS && !(isRounded && rows > MOST_ROUNDINGS * size) ? size : undefined;
}

export interface LossAndGradients {
  /** As `crossEntropyOp` gives them. */
  readonly byRow: readonly Tensor[];
  /** Of the hidden states and of the weight, where `needed`. */
  readonly gradients: readonly (Tensor | undefined)[];
}

/** The gradients are those of the sum of the losses, each times its row's `factors`. */
export function lossAndGradients(
  [hidden, weight, targets, factors]: readonly Tensor[],
  needed: readonly boolean[],
  size: number,
  ignoreIndex: number,
): LossAndGradients {
  const { shape, dtype, device } = hidden;
  const lowered = weight.to(dtype);
  const dHidden = needed[0] ? empty(shape, { dtype, device }) : undefined;
  // In the operands' dtype, the first block's term starts the sum.
  let dWeight = needed[1] && weight.dtype !== dtype ? zerosLike(weight) : undefined;
  const parts: Tensor[][] = [];
  for (let first = 0; first < shape[0]; first += size) {
    const partOf = (x: Tensor): Tensor => x.narrow(0, first, Math.min(size, shape[0] - first));
    const block = temporaries(() => {
      const logits = linear(partOf(hidden), lowered);
      const given = { logits, targets: partOf(targets), grad: partOf(factors), ignoreIndex };
      const results = crossEntropyInPlace(given);
      if (dHidden) partOf(dHidden).copy_(logits.matmul(lowered));
      const [x, y] = [logits.transpose(0, 1), partOf(hidden)];
      if (dWeight) addProduct({ total: dWeight, x, y });
      return { results, firstTerm: needed[1] && !dWeight ? x.matmul(y) : undefined };
    });
    parts.push(block.results);
    dWeight ??= block.firstTerm;
  }
  const byRow = parts[0].map((_, i) => cat(parts.map((part) => part[i])));
  return { byRow, gradients: [dHidden, dWeight] };
}
