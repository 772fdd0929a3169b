// An output layer and its cross-entropy together, a block of classes at a time. The backward pass
// computes each block's logits again, and so needs one product more than the two ops apart. Most
// large losses avoid that with loss-by-rows.ts.
import { badArgument } from '../../backend/errors';
import { recordFunction } from '../../core/autograd/custom-gradient';
import { vjp } from '../../core/autograd/grad';
import { recomputing } from '../../core/autograd/recomputation';
import { expectDtype, expectShape, KINDS, readOptions } from '../../core/checks';
import { mode, withMode } from '../../core/mode';
import { temporaries } from '../../core/scope';
import type { Origin, Tensor } from '../../core/tensor';
import { arange, empty, ones } from '../creation';
import { stack } from '../layout/joins';
import { where } from '../pointwise/binary';
import { scaleAll } from '../pointwise/scale-all';
import { linear } from '../products/matmul';
import { expectLayout, floatOperand, operand } from '../shared/operands';
import { lowered } from '../shared/precision';
import {
  CROSS_ENTROPY_OPTIONS,
  crossEntropy,
  crossEntropyBackward,
  crossEntropyOp,
  overTargets,
  weightsOf,
  type ClassLossOptions,
} from './cross-entropy';
import { blockRowsOf, lossAndGradients } from './loss-by-rows';

export interface LinearCrossEntropyOptions extends ClassLossOptions {
  labelSmoothing?: number;
  /** Turns each logit x into `softcap * tanh(x / softcap)`. 0, the default, is none. */
  softcap?: number;
}

const NAME = 'linearCrossEntropy';

/** A block is a sixteenth of the classes, or fewer if it would have more logits than this. */
const MAX_BLOCK_LOGITS = 2 ** 26;
/** Products are fastest on whole tiles. */
const BLOCK_UNIT = 128;

/** For the kernels: targets that no class has, however a block shifts the others. */
const [IGNORED, NO_CLASS] = [-(2 ** 31), 2 ** 31 - 1];

interface Block {
  readonly start: number;
  readonly size: number;
}

interface Settings {
  readonly blocks: readonly Block[];
  readonly ignoreIndex: number;
  readonly labelSmoothing: number;
  readonly softcap: number;
}

/** `[rows, width]`, `[classes, width]`, `[rows]` and float32 `[classes]`. */
type Operands = readonly [hidden: Tensor, weight: Tensor, targets: Tensor, classWeights: Tensor];

function blocksOf(rows: number, classes: number): Block[] {
  const most = Math.min(classes / 16, MAX_BLOCK_LOGITS / rows);
  const size = Math.max(Math.floor(most / BLOCK_UNIT), 1) * BLOCK_UNIT;
  return Array.from({ length: Math.ceil(classes / size) }, (_, i) => ({
    start: i * size,
    size: Math.min(size, classes - i * size),
  }));
}

const partOf = (x: Tensor, { start, size }: Block): Tensor => x.narrow(0, start, size);

/** `[blocks, 1]`. What each block needs for each row is computed for all at once, in few launches. */
function startsOf(blocks: readonly Block[], { device }: Tensor): Tensor {
  return arange(blocks.length, { device }).mul(blocks[0].size).unsqueeze(1);
}

/** `weight` is converted here, so that autocast never holds a copy of the whole. */
function logitsOf(hidden: Tensor, weight: Tensor, softcap: number): Tensor {
  return temporaries(() => {
    const logits = linear(hidden, weight.to(hidden.dtype));
    return softcap ? logits.div_(softcap).tanh().mul(softcap) : logits;
  });
}

/** Each row's loss, and its log-sum-exp as the sum of a large part and a small one. */
function forward([hidden, weight, targets, classWeights]: Operands, settings: Settings): Tensor[] {
  const { blocks, ignoreIndex, labelSmoothing, softcap } = settings;
  const targetWeights = weightsOf(targets, ignoreIndex, classWeights);
  const shifted = targets
    .maskedFill(targets.eq(ignoreIndex), 0)
    .clamp(-1, weight.shape[0])
    .sub(startsOf(blocks, targets));
  const isOwn = shifted.ge(0).and(shifted.lt(blocks[0].size)).and(targets.lt(weight.shape[0]));
  const own = where(isOwn, shifted, 0);
  const parts = blocks.map((block, i) =>
    temporaries(() => {
      const logits = logitsOf(hidden, partOf(weight, block), softcap);
      const results = crossEntropyOp({ logits, targets: own.select(0, i), ignoreIndex: IGNORED });
      if (!labelSmoothing) return results;
      const byClass = results[1].unsqueeze(1).sub(logits);
      return [...results, byClass.matmul(partOf(classWeights, block))];
    }),
  );
  const [losses, lses, residuals, spreads] = parts[0].map((_, i) =>
    stack(parts.map((part) => part[i])),
  );
  const peak = lses.max(0);
  const logShares = lses.sub(peak).add(residuals);
  const rest = logShares.exp().sum(0).log();
  let loss = where(isOwn, losses.add(rest.sub(logShares)), 0)
    .sum(0)
    .mul(targetWeights);
  if (labelSmoothing) {
    const totals = stack(
      blocks.map((block) => partOf(classWeights, block).sum([0], { keepdim: true })),
    );
    const spread = spreads.add(peak.sub(lses).add(rest).mul(totals)).sum(0);
    loss = loss.mul(1 - labelSmoothing).add(spread.mul(labelSmoothing / weight.shape[0]));
  }
  return [loss.maskedFill(targets.eq(ignoreIndex), 0), peak, rest];
}

/** Gives the function from the logits of the i-th block to their gradient. It may change them. */
function logitGradients(
  grad: Tensor,
  [, , targets, classWeights, lse, residuals]: readonly Tensor[],
  { blocks, ignoreIndex, labelSmoothing, softcap }: Settings,
): (logits: Tensor, i: number) => Tensor {
  const isIgnored = targets.eq(ignoreIndex);
  const marked = (classes: Tensor): Tensor => where(isIgnored, IGNORED, classes);
  const own = marked(targets.maskedFill(isIgnored, 0).sub(startsOf(blocks, targets)));
  const ofTarget = grad.mul(weightsOf(targets, ignoreIndex, classWeights)).mul(1 - labelSmoothing);
  const ofAll = labelSmoothing ? grad.maskedFill(isIgnored, 0).mul(labelSmoothing) : undefined;
  const smoothing = ofAll && {
    ofLse: ofAll.mul(classWeights.mean()),
    ofClass: ofAll.div(classWeights.shape[0]),
    none: marked(targets.newFull(targets.shape, NO_CLASS)),
  };
  return (logits, i) => {
    const term = (of: Tensor, classes: Tensor): Tensor =>
      crossEntropyBackward({
        grad: of,
        logits,
        targets: classes,
        lse,
        residuals,
        ignoreIndex: IGNORED,
      });
    let result = term(ofTarget, own.select(0, i));
    if (smoothing) {
      const { ofLse, ofClass, none } = smoothing;
      const shares = linear(ofClass.unsqueeze(1), partOf(classWeights, blocks[i]).unsqueeze(1));
      result = shares.mul_(-1).add_(term(ofLse, none)).add_(result).to(logits.dtype);
    }
    return softcap ? result.mul_(logits.div_(softcap).mul_(logits).mul_(-1).add_(1)) : result;
  };
}

function backward(
  grad: Tensor,
  saved: readonly Tensor[],
  needed: readonly boolean[],
  settings: Settings,
): (Tensor | undefined)[] {
  const [hidden, weight] = saved;
  const { dtype, device } = weight;
  const gradientOf = logitGradients(grad, saved, settings);
  const dHidden = needed[0] ? hidden.newFull(hidden.shape, 0).to('float32') : undefined;
  const dWeight = needed[1] ? empty(weight.shape, { dtype, device }) : undefined;
  for (const [i, block] of settings.blocks.entries()) {
    temporaries(() => {
      const rows = partOf(weight, block).to(hidden.dtype);
      const dLogits = gradientOf(logitsOf(hidden, rows, settings.softcap), i);
      dHidden?.add_(dLogits.matmul(rows));
      if (dWeight) partOf(dWeight, block).copy_(dLogits.transpose(0, 1).matmul(hidden));
    });
  }
  return [dHidden, dWeight];
}

/** For a backward pass that is itself recorded, which would keep every block anyway. */
function recordedBackward(
  grad: Tensor,
  [hidden, weight, targets, classWeights]: readonly Tensor[],
  needed: readonly boolean[],
  { ignoreIndex, labelSmoothing, softcap }: Settings,
): (Tensor | undefined)[] {
  // Views, so that the pass stops at each even where one was computed from the other.
  const inputs = [hidden, weight].map((input) => input.view(input.shape));
  const options = { ignoreIndex, labelSmoothing, weight: classWeights, reduction: 'none' } as const;
  const losses = crossEntropy(logitsOf(inputs[0], inputs[1], softcap), targets, options);
  const wanted = inputs.filter((_, i) => needed[i]);
  const found = vjp([losses], [grad], wanted, true);
  return inputs.map((input) => found[wanted.indexOf(input)]);
}

function expectOperands(hidden: Tensor, weight: Tensor, targets: Tensor, weights?: Tensor): void {
  floatOperand(NAME, 'hidden', hidden);
  floatOperand(NAME, 'weight', weight, hidden);
  const [classes, width] = weight.shape;
  expectLayout(NAME, 'weight', weight, weight.ndim === 2 && classes > 0, '[classes, width]');
  expectLayout(
    NAME,
    'hidden',
    hidden,
    hidden.shape.at(-1) === width,
    `[..., ${width}], as weight is`,
  );
  if (!mode.autocast) expectDtype(NAME, 'hidden', hidden, weight.dtype, 'weight');
  expectDtype(NAME, 'targets', operand(NAME, 'targets', targets, hidden), 'int32');
  expectShape(NAME, 'targets', targets, hidden.shape.slice(0, -1), 'one for each row of hidden');
  const option = 'options.weight';
  if (weights) expectShape(NAME, option, floatOperand(NAME, option, weights, hidden), [classes]);
  if (weights?.requiresGrad && mode.grad)
    throw badArgument(NAME, option, 'a tensor without requiresGrad', weights, 'AUTOGRAD');
  for (const [name, given] of Object.entries({ hidden, weight, targets, [option]: weights }))
    if (given?.sharding)
      throw badArgument(NAME, name, 'a tensor that is not sharded', given, 'NOT_SUPPORTED');
}

/**
 * `crossEntropy(linear(hidden, weight), targets, options)` for int32 targets, without ever holding
 * the whole logits. It works in one of two ways:
 *
 * - A plain sum or mean over about 4,000 rows or more takes blocks of a quarter of the rows, or
 *   fewer to stay under 1 GiB. It computes the gradients in the forward pass and keeps them, so
 *   evaluate under `noGrad`. A bfloat16 weight's gradient is rounded once for each block, at most
 *   eight times.
 * - Otherwise it holds a few blocks of a sixteenth of the classes, each of at most 2²⁶ logits and at
 *   least 128 classes. That costs one more matrix product in the backward pass. It is the way for
 *   float16, `softcap`, `labelSmoothing`, and classes that are no multiple of 8.
 *
 * Under `createGraph` and `jvp` it does hold them all.
 */
export function linearCrossEntropy(
  hidden: Tensor,
  weight: Tensor,
  targets: Tensor,
  options?: LinearCrossEntropyOptions,
): Tensor {
  const given = readOptions(NAME, options, {
    ...CROSS_ENTROPY_OPTIONS,
    softcap: KINDS.nonNegative,
  });
  const { ignoreIndex = -100, labelSmoothing = 0, softcap = 0 } = given;
  expectOperands(hidden, weight, targets, given.weight);
  const [rows, [classes, width]] = [targets.numel(), weight.shape];
  const settings = { blocks: blocksOf(rows, classes), ignoreIndex, labelSmoothing, softcap };
  return temporaries(() => {
    const operands = [
      lowered(hidden).reshape([rows, width]),
      weight,
      targets.reshape([rows]),
      given.weight?.to('float32') ?? ones([classes], { device: weight.device }),
    ] as const;
    const isPlain = given.reduction !== 'none' && !labelSmoothing && !softcap;
    const isTrained = mode.grad && (hidden.requiresGrad || weight.requiresGrad);
    const size =
      isPlain &&
      isTrained &&
      !mode.tape &&
      !mode.batchInvariant &&
      blockRowsOf(operands[0], weight);
    if (size) return lossByRows(operands, settings, size, given.reduction !== 'sum');
    const [losses, ...lse] = withMode({ grad: false, autocast: undefined }, () =>
      forward(operands, settings),
    );
    recordFunction(NAME, [...operands, ...lse], [losses], derivativeOf(settings), false);
    return overTargets(losses.view(targets.shape), targets, given);
  });
}

type Derivative = Parameters<typeof recordFunction>[3];

// A function of its own, so that the closure holds no tensor.
function derivativeOf(settings: Settings): Derivative {
  return ([grad], saved, _, needed) =>
    recomputing(() =>
      (mode.grad ? recordedBackward : backward)(grad as Tensor, saved, needed, settings),
    );
}

/** The sum or the mean of the losses, with gradients that the backward pass only has to scale. */
function lossByRows(operands: Operands, settings: Settings, size: number, isMean: boolean): Tensor {
  const [hidden, weight, targets, classWeights] = operands;
  const needed = [hidden.requiresGrad, weight.requiresGrad];
  const [loss, ...saved] = withMode({ grad: false, autocast: undefined }, () => {
    const weights = weightsOf(targets, settings.ignoreIndex, classWeights);
    const divisor = isMean ? weights.sum() : weights.newFull([], 1);
    const inputs = [hidden, weight, targets, weights.div(divisor)];
    const { byRow, gradients } = lossAndGradients(inputs, needed, size, settings.ignoreIndex);
    const [losses, ...lse] = byRow;
    const ready = gradients.filter((gradient) => gradient !== undefined);
    return [losses.mul(weights).sum().div(divisor), ...lse, divisor, ...ready];
  });
  recordFunction(NAME, [...operands, ...saved], [loss], scalingOnce(settings, needed), false);
  for (const each of (loss.origin as Origin).node.saved.slice(FIRST_READY))
    each.version = undefined;
  return loss;
}

/** Where the gradients are among what `lossByRows` saves. */
const FIRST_READY = 7;

/** The first backward pass scales the gradients in place. Any other computes them by blocks of classes. */
function scalingOnce(settings: Settings, isReady: readonly boolean[]): Derivative {
  let isSpent = false;
  return ([given], saved, outputs, needed) => {
    const grad = given as Tensor;
    if (isSpent || mode.grad) {
      const byRow = grad.div(saved[FIRST_READY - 1]).expand(saved[2].shape);
      return derivativeOf(settings)([byRow], saved, outputs, needed);
    }
    isSpent = true;
    const ready = saved.slice(FIRST_READY);
    const gradients = isReady.map((exists) => (exists ? ready.shift() : undefined));
    scaleAll({ tensors: gradients.flatMap((each, i) => (needed[i] && each) || []), factor: grad });
    return gradients;
  };
}
