// Sampling's stages, on the device. Each takes float32 scores `[rows, vocabulary]`, and settings
// `[rows, 1]`. A row whose setting is off passes through unchanged, so no row depends on another.
import * as ft from '../..';

/** A bound that keeps every token. */
export const KEEP_ALL = 2 ** 31 - 1;

/** Probabilities are added up as whole multiples of 1 over this, so that their order is no matter. */
export const WHOLE_MASS = 2 ** 30;

const DIGIT_BITS = 12;
const BINS = 2 ** DIGIT_BITS;

const BLOCK = 256;

const gapsOf = (scores: ft.Tensor): ft.Tensor => scores.max(1, { keepdim: true }).sub(scores);

export function penalise(
  scores: ft.Tensor,
  history: Record<'tokens' | 'last' | 'promptLengths' | 'lengths', ft.Tensor>,
  by: Record<'repetition' | 'presence' | 'frequency', ft.Tensor>,
): ft.Tensor {
  const places = ft.arange(history.tokens.shape[1], { device: scores.device });
  const tokens = ft.where(places.eq(history.lengths.sub(1)), history.last, history.tokens);
  const count = (which: ft.Tensor): ft.Tensor =>
    ft.zerosLike(scores).scatterAdd(1, tokens, which.to('float32'));
  const isToken = places.lt(history.lengths);
  const answered = count(isToken.and(places.ge(history.promptLengths)));
  const lowered = ft.where(scores.gt(0), scores.div(by.repetition), scores.mul(by.repetition));
  return ft
    .where(count(isToken).gt(0), lowered, scores)
    .sub(ft.where(answered.gt(0), by.presence.add(answered.mul(by.frequency)), 0))
    .nanToNum();
}

/** `allowed` is int32, with a bit for each token. */
export function constrain(scores: ft.Tensor, allowed: ft.Tensor): ft.Tensor {
  const shifts = ft.arange(32, { device: scores.device });
  const bits = allowed.unsqueeze(2).bitwiseRightShift(shifts).bitwiseAnd(1).flatten(1);
  return scores.maskedFill(bits.narrow(1, 0, scores.shape[1]).eq(0), -Infinity);
}

/**
 * Keeps the fewest of the best tokens whose `amounts` reach `wanted`, and those that tie with the last.
 *
 * This is a radix selection, which needs no sort. A token's key is its gap to the best score, in 24
 * bits, and a histogram for each of the key's two digits finds where the sum is reached. The keys
 * span 32 temperatures, past which a token has less than 1e-13 of the best one's probability.
 */
function keepBest(
  scores: ft.Tensor,
  temperature: ft.Tensor,
  amounts: ft.Tensor,
  wanted: ft.Tensor,
): ft.Tensor {
  const span = temperature.mul(32).minimum(256);
  const keys = gapsOf(scores)
    .div(span)
    .minimum(1)
    .mul(BINS * BINS - 1)
    .to('int32');
  const digitWhere = (digits: ft.Tensor, counted: ft.Tensor, left: ft.Tensor): ft.Tensor[] => {
    const bins = ft.zeros([scores.shape[0], BINS], { dtype: 'int32', device: scores.device });
    const sums = bins.scatterAdd(1, digits, counted);
    const isShort = sums.cumsum(1).lt(left);
    const passed = ft.where(isShort, sums, 0).sum(1, { keepdim: true });
    return [isShort.sum(1, { keepdim: true }), left.sub(passed)];
  };
  const highs = keys.bitwiseRightShift(DIGIT_BITS);
  const [high, left] = digitWhere(highs, amounts, wanted);
  const [low] = digitWhere(keys.bitwiseAnd(BINS - 1), ft.where(highs.eq(high), amounts, 0), left);
  return scores.maskedFill(keys.gt(high.mul(BINS).add(low)), -Infinity);
}

export const keepTopK = (scores: ft.Tensor, temperature: ft.Tensor, k: ft.Tensor): ft.Tensor =>
  keepBest(scores, temperature, ft.onesLike(scores, { dtype: 'int32' }), k);

export function keepTopP(scores: ft.Tensor, temperature: ft.Tensor, mass: ft.Tensor): ft.Tensor {
  const shares = gapsOf(scores).div(temperature).neg().softmax(1);
  return keepBest(scores, temperature, shares.mul(WHOLE_MASS).round().to('int32'), mass);
}

/**
 * Gives int32 `[rows]`. A draw depends only on its row's scores, `seed` and `offset`. It picks a block
 * of tokens and then a token of that block, which takes far fewer random numbers than there are tokens.
 */
export function draw(
  scores: ft.Tensor,
  settings: Record<'temperature' | 'minP' | 'isGreedy' | 'seed' | 'offset', ft.Tensor>,
): ft.Tensor {
  const { temperature, minP, isGreedy, seed, offset } = settings;
  const [rows, vocabulary] = scores.shape;
  const pick = (weights: ft.Tensor, by: ft.Tensor): ft.Tensor =>
    ft.sampleLogits(weights.log(), { seed: by.squeeze(1), offset: offset.squeeze(1) });
  const weights = gapsOf(scores).div(temperature).neg().exp();
  const kept = weights.maskedFill(weights.lt(minP), 0);
  const blocks = ft.pad(kept, [0, -vocabulary & (BLOCK - 1)]).view([rows, -1, BLOCK]);
  const block = pick(blocks.sum(2), seed);
  const within = pick(
    blocks.at(ft.arange(rows, { device: scores.device }), block),
    seed.bitwiseNot(),
  );
  const drawn = block.mul(BLOCK).add(within);
  return ft.where(isGreedy.squeeze(1).ne(0), scores.argmax(1), drawn);
}

/** All that the host reads, as float32 `[rows, 2, 1 + top]`: tokens, and their log-probabilities. */
export function summarise(logits: ft.Tensor, tokens: ft.Tensor, top: number): ft.Tensor {
  const drawn = tokens.unsqueeze(1);
  const listed = top > 0 ? ft.cat([drawn, logits.topk(top).indices], 1) : drawn;
  return ft.stack([listed.to('float32'), logits.logSoftmax(1).gather(1, listed)], 1);
}
