import { badArgument } from '../../backend/errors';
import { expectDtype, expectShape, KINDS, readOptions } from '../../core/checks';
import { register } from '../../core/dispatch/dispatch';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { arange } from '../creation';
import { pad } from '../layout/padding';
import { where } from '../pointwise/binary';
import { commonShape, expectHeld, pointwise, type Operand } from '../shared/elementwise';
import { floatOperand, indexOperand, SHARE } from '../shared/operands';
import { GENERATOR_OPTION, type GeneratorOption } from './generator';
import { checkedDraw, exponentialRace } from './multinomial';

export interface SamplingOptions extends GeneratorOption {
  /** Divides the logits: 1 by default. 0 takes the largest. */
  temperature?: number;
  /** Draws only among this many of the largest, and any that tie with the last of them. */
  topK?: number;
  /** Then only among the fewest of the largest whose probabilities reach this sum. */
  topP?: number;
  /** And only among those with at least this share of the largest probability. */
  minP?: number;
  /** int32 `[...]`, in place of a generator: a row's draw depends only on its logits, seed and offset. */
  seed?: Tensor;
  /** With `seed`: which of its draws to take, such as the token's position. 0 by default. */
  offset?: Operand;
}

const SAMPLING_OPTIONS = {
  temperature: KINDS.nonNegative,
  topK: KINDS.count,
  topP: SHARE,
  minP: SHARE,
  seed: KINDS.tensor,
  offset: KINDS.operand,
  ...GENERATOR_OPTION,
};

/** 24 bits for each element, which depend on its three int32 operands alone. */
const randomBits = register({
  name: 'randomBits',
  schema: { seed: 'tensor', offset: 'operand', index: 'tensor' },
  meta(args) {
    for (const [name, value] of Object.entries(args)) {
      if (typeof value === 'number') expectHeld('sampleLogits', name, value, 'int32');
      else expectDtype('sampleLogits', name, value, 'int32');
    }
    return { shape: commonShape('sampleLogits', Object.values(args)), dtype: 'int32' };
  },
  launches: ({ seed, offset, index }, out) =>
    pointwise('randomBits', 'int32', out, [seed, offset, index]),
});

/** Zeroes all but the fewest of the largest weights whose share of the sum reaches `topP`. */
function nucleus(weights: Tensor, topP: number): Tensor {
  const { values, indices } = weights.sort(-1, { descending: true });
  const before = pad(values.cumsum(-1), [1, -1]);
  const isBeyond = before.ge(values.sum(-1, { keepdim: true }).mul(topP)).and(before.gt(0));
  return weights.scatter(-1, indices, values.maskedFill(isBeyond, 0));
}

function drawSeeded(weights: Tensor, seed: Tensor, offset: Operand): Tensor {
  const bits = randomBits({
    seed: seed.unsqueeze(-1),
    offset: typeof offset === 'number' ? offset : offset.unsqueeze(-1),
    index: arange(weights.shape[weights.ndim - 1], { device: weights.device }),
  });
  const classes = exponentialRace(weights, bits.div(2 ** 24)).argmax(-1);
  return checkedDraw({ classes, valid: weights.max(-1).gt(0) });
}

/**
 * Draws one class from each row of logits `[..., classes]`, and returns int32 `[...]`. It reads
 * nothing to the host. A row is an error if it has NaN or only `-Infinity`, or if it has `Infinity`
 * and the temperature is above 0.
 */
export function sampleLogits(logits: Tensor, options?: SamplingOptions): Tensor {
  const name = 'sampleLogits';
  const given = readOptions(name, options, SAMPLING_OPTIONS);
  const { temperature = 1, topK = Infinity, topP = 1, minP = 0, seed, offset, generator } = given;
  const classes = floatOperand(name, 'logits', logits).shape.at(-1);
  if (!classes) throw badArgument(name, 'logits', '[..., classes]', logits, 'SHAPE_MISMATCH');
  if (seed && generator) throw badArgument(name, 'generator', 'left out with a seed', generator);
  if (!seed && offset !== undefined) throw badArgument(name, 'seed', 'given with an offset', seed);
  for (const [key, value] of Object.entries({ seed, offset })) {
    if (typeof value === 'object')
      expectShape(name, key, indexOperand(name, key, value, logits), logits.shape.slice(0, -1));
  }
  return temporaries(() => {
    let scores = logits.detach().to('float32');
    if (Math.fround(temperature) === 0)
      return checkedDraw({ classes: scores.argmax(-1), valid: scores.max(-1).gt(-Infinity) });
    if (topK < classes)
      scores = where(
        scores.lt(scores.topk(topK).values.narrow(-1, topK - 1, 1)),
        -Infinity,
        scores,
      );
    // The largest goes first, or a small temperature would overflow.
    let weights = scores
      .sub(scores.max(-1, { keepdim: true }))
      .div(temperature)
      .exp();
    if (topP < 1) weights = nucleus(weights, topP);
    if (minP > 0) weights = weights.maskedFill(weights.lt(minP), 0);
    if (seed) return drawSeeded(weights, seed, offset ?? 0);
    return weights.multinomial(1, { generator }).squeeze(-1);
  });
}
