import { badArgument } from '../backend/errors';
import { expectFloating, expectTensor, KINDS, readOptions } from '../core/checks';
import { temporaries } from '../core/scope';
import type { Tensor } from '../core/tensor';
import { where } from './binary';
import { checkedDraw } from './random';

export interface SamplingOptions {
  /** Divides the logits: 1 by default. 0 takes the largest. */
  temperature?: number;
  /** Draws only among this many of the largest, and any that tie with the last of them. */
  topK?: number;
}

/** From logits `[..., classes]` to one drawn class each: int32 `[...]`. It reads nothing to the host. */
export function sampleLogits(logits: Tensor, options?: SamplingOptions): Tensor {
  const { temperature = 1, topK = Infinity } = readOptions('sampleLogits', options, {
    temperature: KINDS.nonNegative,
    topK: KINDS.count,
  });
  expectFloating('sampleLogits', 'logits', expectTensor('sampleLogits', 'logits', logits));
  const classes = logits.shape.at(-1);
  if (!classes)
    throw badArgument('sampleLogits', 'logits', '[..., classes]', logits, 'SHAPE_MISMATCH');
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
    const weights = scores
      .sub(scores.max(-1, { keepdim: true }))
      .div(temperature)
      .exp();
    return weights.multinomial(1).squeeze(-1);
  });
}
