// The losses over classes: cross-entropy and negative log-likelihood.
import { badArgument } from '../../backend/errors';
import { firstGradient } from '../../core/autograd/record';
import {
  expectDtype,
  expectFloating,
  expectShape,
  KINDS,
  numberThat,
  readOptions,
} from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import type { Spec } from '../../core/dispatch/registry';
import { fitsInt32, isFloating } from '../../core/dtype';
import { mode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { arange } from '../creation';
import { embedding } from '../indexing/lookup';
import { dense } from '../layout/copies';
import { where } from '../pointwise/binary';
import { numbered } from '../sharding/labels';
import { byDims } from '../sharding/rules';
import { expectLayout, floatOperand, indexOperand, operand, SHARE } from '../shared/operands';
import { LOSS_OPTIONS, reduced, type LossOptions } from './losses';

const INT32 = numberThat('a whole number that fits int32', fitsInt32);

export const crossEntropyBackward = register({
  name: 'crossEntropyBackward',
  schema: {
    grad: 'tensor',
    logits: 'tensor',
    targets: 'tensor',
    lse: 'tensor',
    residuals: 'tensor',
    ignoreIndex: INT32,
  },
  prepare: ({ grad }) => ({ grad: dense(grad) }),
  meta: ({ logits }) => ({ shape: logits.shape, dtype: logits.dtype }),
  launches: ({ grad, ...args }, dLogits) => ({
    kernel: 'CrossEntropyBackward',
    ...args,
    dLosses: grad,
    dLogits,
  }),
});

/** What `crossEntropyBackward` gives, in ops that have derivatives, for a backward pass that is recorded. */
function recordedGradient(
  grad: Tensor,
  logits: Tensor,
  targets: Tensor,
  ignoreIndex: number,
): Tensor {
  const chosen = targets.unsqueeze(-1);
  const counts = chosen.ne(ignoreIndex);
  const isTarget = chosen.eq(arange(logits.shape[logits.ndim - 1], { device: logits.device }));
  const shares = where(counts, logits.to('float32'), 0).softmax();
  return where(counts, shares.sub(isTarget.to('float32')).mul(grad.unsqueeze(-1)), 0);
}

function lossesOf({ logits, targets }: Record<'logits' | 'targets', Tensor>): Spec[] {
  expectFloating('crossEntropy', 'logits', logits);
  if (!logits.shape.at(-1))
    throw badArgument('crossEntropy', 'logits', '[..., classes]', logits, 'SHAPE_MISMATCH');
  expectDtype('crossEntropy', 'targets', targets, 'int32');
  expectShape(
    'crossEntropy',
    'targets',
    targets,
    logits.shape.slice(0, -1),
    "since the classes are on the logits' last dim",
  );
  const perRow: Spec = { shape: targets.shape, dtype: 'float32' };
  return [perRow, perRow, perRow];
}

/** Gives each row's loss, and for the backward pass its log-sum-exp and what rounding took from that. */
export const crossEntropyOp = register({
  name: 'crossEntropy',
  schema: { logits: 'tensor', targets: 'tensor', ignoreIndex: INT32 },
  prepare: ({ logits, targets }) => ({ logits: dense(logits), targets: dense(targets) }),
  meta: lossesOf,
  sharding: byDims(({ targets }) => {
    const rows = numbered(targets.shape);
    return { args: { logits: rows, targets: rows }, out: rows };
  }),
  launches: (args, [losses, lse, residuals]) => ({
    kernel: 'CrossEntropy',
    ...args,
    losses,
    lse,
    residuals,
  }),
  saves: ['logits', 'targets', 'out[1]', 'out[2]'],
  backward(grads, { logits, targets, ignoreIndex, out: [, lse, residuals] }) {
    const grad = firstGradient('crossEntropy', grads);
    if (mode.grad) return { logits: recordedGradient(grad, logits, targets, ignoreIndex) };
    return { logits: crossEntropyBackward({ grad, logits, targets, lse, residuals, ignoreIndex }) };
  },
});

/** `crossEntropyOp`, which also overwrites the dense `logits` with their gradient. `grad` is the losses'. */
export const crossEntropyInPlace = register({
  name: 'crossEntropyInPlace',
  schema: { logits: 'tensor', targets: 'tensor', grad: 'tensor', ignoreIndex: INT32 },
  mutates: ['logits'],
  prepare: ({ targets, grad }) => ({ targets: dense(targets), grad: dense(grad) }),
  meta: lossesOf,
  launches: ({ grad, ...args }, [losses, lse, residuals]) => ({
    kernel: 'CrossEntropyAndGradient',
    loss: { ...args, losses, lse, residuals },
    dLosses: grad,
    dLogits: args.logits,
  }),
});

export interface ClassLossOptions extends LossOptions {
  /** A target that does not count: -100 by default. */
  ignoreIndex?: number;
  /** `[classes]`: how much each class counts. */
  weight?: Tensor;
}

const CLASS_LOSS_OPTIONS = { ...LOSS_OPTIONS, ignoreIndex: INT32, weight: KINDS.tensor };
export const CROSS_ENTROPY_OPTIONS = { ...CLASS_LOSS_OPTIONS, labelSmoothing: SHARE };

function expectClasses(name: string, key: string, x: Tensor, weight: Tensor | undefined): number {
  const classes = floatOperand(name, key, x).shape.at(-1) ?? 0;
  expectLayout(name, key, x, classes > 0, '[..., classes]');
  if (weight) expectShape(name, 'weight', floatOperand(name, 'weight', weight, x), [classes]);
  return classes;
}

/** How much each target counts, in float32. */
export function weightsOf(targets: Tensor, ignoreIndex: number, weight: Tensor): Tensor {
  const isIgnored = targets.eq(ignoreIndex);
  const weights = embedding(targets.maskedFill(isIgnored, 0), weight.to('float32').unsqueeze(1));
  return weights.squeeze(-1).maskedFill(isIgnored, 0);
}

/** A mean is over what the targets count for. */
export function overTargets(losses: Tensor, targets: Tensor, options: ClassLossOptions): Tensor {
  const { ignoreIndex = -100, reduction = 'mean', weight } = options;
  if (reduction !== 'mean') return reduction === 'none' ? losses : losses.sum();
  const counts = weight ? weightsOf(targets, ignoreIndex, weight) : targets.ne(ignoreIndex);
  return losses.sum().div(counts.sum());
}

/**
 * The classes are on the last dim. `targets` are int32 classes, or probabilities of the logits' shape.
 * It is computed in float32; the mean is over the targets that count.
 */
export function crossEntropy(
  logits: Tensor,
  targets: Tensor,
  options?: ClassLossOptions & { labelSmoothing?: number },
): Tensor {
  const name = 'crossEntropy';
  const given = readOptions(name, options, CROSS_ENTROPY_OPTIONS);
  const { ignoreIndex = -100, reduction = 'mean', weight, labelSmoothing = 0 } = given;
  const classes = expectClasses(name, 'logits', logits, weight);
  const isSoft =
    isFloating(operand(name, 'targets', targets, logits).dtype) && targets.ndim === logits.ndim;
  return temporaries(() => {
    /** What each class would lose as the target. */
    const byClass = (): Tensor => {
      const losses = logits.to('float32').logSoftmax(-1).neg();
      return weight ? losses.mul(weight) : losses;
    };
    if (isSoft) {
      expectShape(name, 'targets', targets, logits.shape, 'like logits, as they are probabilities');
      const shares = targets
        .to('float32')
        .mul(1 - labelSmoothing)
        .add(labelSmoothing / classes);
      return reduced(byClass().mul(shares).sum(-1), reduction, 'float32');
    }
    let [losses] = crossEntropyOp({ logits, targets, ignoreIndex });
    if (weight) losses = losses.mul(weightsOf(targets, ignoreIndex, weight));
    if (labelSmoothing > 0) {
      const spread = byClass().mean(-1).maskedFill(targets.eq(ignoreIndex), 0);
      losses = losses.mul(1 - labelSmoothing).add(spread.mul(labelSmoothing));
    }
    return overTargets(losses, targets, given);
  });
}

/** `crossEntropy` for log-probabilities. The classes are on the last dim, and the result is float32. */
export function nllLoss(x: Tensor, targets: Tensor, options?: ClassLossOptions): Tensor {
  const given = readOptions('nllLoss', options, CLASS_LOSS_OPTIONS);
  const { ignoreIndex = -100, weight } = given;
  expectClasses('nllLoss', 'x', x, weight);
  indexOperand('nllLoss', 'targets', targets, x);
  expectShape(
    'nllLoss',
    'targets',
    targets,
    x.shape.slice(0, -1),
    'since the classes are on the last dim',
  );
  return temporaries(() => {
    const isIgnored = targets.eq(ignoreIndex);
    const chosen = x.gather(-1, targets.maskedFill(isIgnored, 0).unsqueeze(-1)).squeeze(-1);
    const losses = chosen.to('float32').neg().maskedFill(isIgnored, 0);
    return overTargets(
      weight ? losses.mul(weightsOf(targets, ignoreIndex, weight)) : losses,
      targets,
      given,
    );
  });
}
