// From a row of logits to a token, with one request's settings and its own random numbers.
import * as ft from '../..';
import { seededRandom } from '../random';

export interface Sampling {
  /** Divides the logits. 0 takes the likeliest token. */
  temperature: number;
  /** Draws among this many of the likeliest tokens, and any that tie with the last. 0 is off. */
  topK: number;
  /** Draws among the fewest tokens whose probabilities add up to this. */
  topP: number;
  /** Leaves out tokens that are less likely than this share of the likeliest. */
  minP: number;
  /** Divides the positive logits of tokens in the prompt or the answer, and multiplies the negative. */
  repetitionPenalty: number;
  /** Is taken from the logit of each token in the answer. */
  presencePenalty: number;
  /** Is taken from a token's logit for each time that it is in the answer. */
  frequencyPenalty: number;
  /** The same seed gives the same answer. By default one is drawn from `ft.manualSeed`'s generator. */
  seed: number;
}

export interface Candidate {
  token: number;
  logprob: number;
}

export function likeliest(logits: Float32Array, count: number): Candidate[] {
  const [left, normaliser] = [logits.slice(), logSumExp(logits)];
  return Array.from({ length: Math.min(count, logits.length) }, () => {
    const token = argmax(left);
    left[token] = -Infinity;
    return { token, logprob: logits[token] - normaliser };
  });
}

/** Typed arrays' own methods call back too slowly for a vocabulary, so this file has plain loops. */
function argmax(scores: Float32Array): number {
  let best = 0;
  for (let i = 1; i < scores.length; i++) if (scores[i] > scores[best]) best = i;
  return best;
}

function logSumExp(logits: Float32Array): number {
  const largest = logits[argmax(logits)];
  let sum = 0;
  for (let i = 0; i < logits.length; i++) sum += Math.exp(logits[i] - largest);
  return largest + Math.log(sum);
}

/** The least weight that stays after top-k, top-p and min-p, in that order. The largest weight is 1. */
function cutoff(weights: Float32Array, { topK, topP, minP }: Sampling): number {
  if (!topK && topP === 1) return minP;
  const kept = weights
    .slice()
    .sort()
    .reverse()
    .subarray(0, topK || weights.length);
  let wanted = 0;
  for (let i = 0; i < kept.length; i++) wanted += topP * kept[i];
  let last = topP === 1 ? kept.length - 1 : 0;
  for (let sum = kept[0]; sum < wanted && last < kept.length - 1;) sum += kept[++last];
  return Math.max(kept[last], minP);
}

export class Sampler {
  readonly #random: () => number;
  readonly #seen: Set<number>;
  readonly #counts = new Map<number, number>();

  constructor(
    private readonly settings: Sampling,
    prompt: readonly number[],
    choice: number,
  ) {
    this.#random = seededRandom(settings.seed, choice);
    this.#seen = new Set(prompt);
  }

  /** `logprob` is the model's own, before penalties, temperature and cuts. */
  next(logits: Float32Array): { token: number; logprob: number } {
    const normaliser = logSumExp(logits);
    if (!Number.isFinite(normaliser))
      throw new ft.FlashtraceError(
        'INVALID_ARGUMENT',
        "generate: the model's logits are not finite. Its weights are damaged, or overflow their dtype",
      );
    const scores = this.#penalised(logits);
    const token = this.settings.temperature === 0 ? argmax(scores) : this.#draw(scores);
    this.#seen.add(token);
    this.#counts.set(token, (this.#counts.get(token) ?? 0) + 1);
    return { token, logprob: logits[token] - normaliser };
  }

  #penalised(logits: Float32Array): Float32Array {
    const { repetitionPenalty: by, presencePenalty, frequencyPenalty } = this.settings;
    const scores = logits.slice();
    if (by !== 1) for (const token of this.#seen) scores[token] *= scores[token] > 0 ? 1 / by : by;
    for (const [token, count] of this.#counts)
      scores[token] -= presencePenalty + count * frequencyPenalty;
    return scores;
  }

  #draw(scores: Float32Array): number {
    const { temperature } = this.settings;
    const best = argmax(scores);
    const weights = new Float32Array(scores.length);
    for (let i = 0; i < scores.length; i++)
      weights[i] = Math.exp((scores[i] - scores[best]) / temperature);
    const least = cutoff(weights, this.settings);
    let left = 0;
    for (let i = 0; i < weights.length; i++) if (weights[i] >= least) left += weights[i];
    left *= this.#random();
    for (let i = 0; i < weights.length; i++)
      if (weights[i] >= least && (left -= weights[i]) < 0) return i;
    return best;
  }
}
