// The losses that compare two tensors element by element.
import type { DType } from '../../backend/view';
import { expectShape, KINDS, oneOf, readOptions } from '../../core/checks';
import { temporaries } from '../../core/scope';
import { broadcastsTo } from '../../core/shape';
import type { Tensor } from '../../core/tensor';
import { logSigmoid } from '../pointwise/activations';
import { where } from '../pointwise/binary';
import { commonDtype, floating } from '../shared/elementwise';
import { expectLayout, operand } from '../shared/operands';
import { widened } from '../shared/precision';

export interface LossOptions {
  reduction?: 'mean' | 'sum' | 'none';
}

export const LOSS_OPTIONS = { reduction: oneOf('mean', 'sum', 'none') };

export function reduced(losses: Tensor, reduction: LossOptions['reduction'], dtype: DType): Tensor {
  return reduction === 'none' ? losses.to(dtype) : losses[reduction ?? 'mean'](null, { dtype });
}

/** `x` and `y` must have one shape: broadcasting here is nearly always a mistake. `lossOf` gets `x` in float32. */
function elementwiseLoss(
  name: string,
  x: Tensor,
  y: Tensor,
  reduction: LossOptions['reduction'],
  lossOf: (x: Tensor) => Tensor,
): Tensor {
  expectShape(name, 'y', operand(name, 'y', y), operand(name, 'x', x).shape, 'like x');
  const dtype = widened(floating(commonDtype([x, y])));
  return temporaries(() => reduced(lossOf(x.to('float32')), reduction, dtype));
}

/** `x` and `y` must have one shape, here and in the losses below. */
export function mseLoss(x: Tensor, y: Tensor, options?: LossOptions): Tensor {
  const { reduction = 'mean' } = readOptions('mseLoss', options, LOSS_OPTIONS);
  return elementwiseLoss('mseLoss', x, y, reduction, (wide) => wide.sub(y).pow(2));
}

export function l1Loss(x: Tensor, y: Tensor, options?: LossOptions): Tensor {
  const { reduction } = readOptions('l1Loss', options, LOSS_OPTIONS);
  return elementwiseLoss('l1Loss', x, y, reduction, (wide) => wide.sub(y).abs());
}

/** Quadratic where the difference is below `beta` (1), and `l1Loss` less `beta / 2` elsewhere. */
export function smoothL1Loss(
  x: Tensor,
  y: Tensor,
  options?: LossOptions & { beta?: number },
): Tensor {
  const spec = { ...LOSS_OPTIONS, beta: KINDS.nonNegative };
  const { reduction, beta = 1 } = readOptions('smoothL1Loss', options, spec);
  return elementwiseLoss('smoothL1Loss', x, y, reduction, (wide) => {
    const difference = wide.sub(y);
    const size = difference.abs();
    if (beta === 0) return size;
    return where(
      size.lt(beta),
      difference
        .clamp(-beta, beta)
        .square()
        .div(2 * beta),
      size.sub(beta / 2),
    );
  });
}

export interface KlDivOptions {
  /** 'batchmean' divides the sum by the first dim's size, and is the divergence itself. */
  reduction?: LossOptions['reduction'] | 'batchmean';
  /** Whether `y` holds log-probabilities too. */
  logTarget?: boolean;
}

/** `y (log y - x)`, for log-probabilities `x` and probabilities `y`. */
export function klDiv(x: Tensor, y: Tensor, options?: KlDivOptions): Tensor {
  const spec = { reduction: oneOf('mean', 'batchmean', 'sum', 'none'), logTarget: KINDS.boolean };
  const { reduction, logTarget } = readOptions('klDiv', options, spec);
  const isByBatch = reduction === 'batchmean';
  return elementwiseLoss('klDiv', x, y, isByBatch ? 'sum' : reduction, (wide) => {
    const target = y.to('float32');
    const losses = logTarget
      ? target.exp().mul(target.sub(wide))
      : target.mul(target.maskedFill(target.eq(0), 1).log().sub(wide));
    return isByBatch ? losses.div(Math.max(x.shape[0] ?? 1, 1)) : losses;
  });
}

export interface BinaryLossOptions extends LossOptions {
  /** Multiplies each element's loss. It broadcasts, as `posWeight` does. */
  weight?: Tensor;
  /** Multiplies the part for the positive class. */
  posWeight?: Tensor;
}

/** For logits `x`, and the probabilities `y` of the positive class. */
export function binaryCrossEntropyWithLogits(
  x: Tensor,
  y: Tensor,
  options?: BinaryLossOptions,
): Tensor {
  const name = 'binaryCrossEntropyWithLogits';
  const spec = { ...LOSS_OPTIONS, weight: KINDS.tensor, posWeight: KINDS.tensor };
  const { reduction, weight, posWeight } = readOptions(name, options, spec);
  return elementwiseLoss(name, x, y, reduction, (wide) => {
    for (const [key, factor] of Object.entries({ weight, posWeight })) {
      if (!factor) continue;
      const fits = broadcastsTo(operand(name, key, factor, x).shape, x.shape);
      expectLayout(name, key, factor, fits, 'one that broadcasts to the shape of x');
    }
    const target = y.to('float32');
    const positive = logSigmoid(wide).mul(posWeight ? target.mul(posWeight) : target);
    const losses = logSigmoid(wide.neg()).mul(target.sub(1)).sub(positive);
    return weight ? losses.mul(weight) : losses;
  });
}
