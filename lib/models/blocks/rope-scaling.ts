// The ways of stretching a rotary embedding past the length of pretraining.
import { kind, KINDS, listOf } from '../checks';
import { Settings } from '../settings';

export interface Scaled {
  readonly frequencies: readonly number[];
  /** Multiplies the cosines and sines. */
  readonly gain?: number;
  /** Other frequencies, for sequences of more than `after` tokens. */
  readonly long?: { readonly after: number; readonly frequencies: readonly number[] };
}

type Scaling = (plain: readonly number[], rope: Settings, context: number) => Scaled;

export const ORIGINAL = 'original_max_position_embeddings';
const clamp = (share: number): number => Math.min(Math.max(share, 0), 1);
const blend = (frequency: number, kept: number, factor: number): number =>
  frequency * (kept + (1 - kept) / factor);

export const yarnGain = (factor: number, weight = 1): number =>
  factor <= 1 ? 1 : 1 + 0.1 * weight * Math.log(factor);

const linear: Scaling = (plain, rope) => ({
  frequencies: plain.map((frequency) => frequency / rope.get('factor', KINDS.positive)),
});

/** Slows the long waves, leaves the short ones, and blends those between by their count of turns. */
const llama3: Scaling = (plain, rope) => {
  const [factor, low] = ['factor', 'low_freq_factor'].map((name) => rope.get(name, KINDS.positive));
  const above = kind<number>(
    `a number above low_freq_factor, ${low}`,
    (x) => KINDS.finite.test(x) && x > low,
  );
  const high = rope.get('high_freq_factor', above);
  const turnsOf = (frequency: number): number => (rope.count(ORIGINAL) * frequency) / (2 * Math.PI);
  return {
    frequencies: plain.map((f) => blend(f, clamp((turnsOf(f) - low) / (high - low)), factor)),
  };
};

/** As `llama3`, but it blends by the pair's index, and sharpens attention. */
const yarn: Scaling = (plain, rope, context) => {
  const number = (name: string): number | undefined => rope.optional(name, KINDS.nonNegative);
  const original = rope.count(ORIGINAL);
  const factor = rope.optional('factor', KINDS.positive) ?? context / original;
  const pairWith = (turns: number): number =>
    (plain.length * Math.log(original / (2 * Math.PI * turns))) /
    Math.log(rope.get('rope_theta', KINDS.positive));
  const [fast, slow] = [pairWith(number('beta_fast') || 32), pairWith(number('beta_slow') || 1)];
  const whole = rope.optional('truncate', KINDS.boolean) ?? true;
  const first = Math.max(whole ? Math.floor(fast) : fast, 0);
  const last = Math.min(whole ? Math.ceil(slow) : slow, 2 * plain.length - 1);
  const [own, all] = [number('mscale'), number('mscale_all_dim')];
  return {
    frequencies: plain.map((f, pair) =>
      blend(f, 1 - clamp((pair - first) / (last - first || 0.001)), factor),
    ),
    gain:
      number('attention_factor') ??
      (own && all ? yarnGain(factor, own) / yarnGain(factor, all) : yarnGain(factor)),
  };
};

/** Each pair has a factor for short sequences and one for long ones. */
const longrope: Scaling = (plain, rope, context) => {
  const after = rope.count(ORIGINAL);
  const factor = rope.optional('factor', KINDS.positive) ?? context / after;
  const factors = kind<number[]>(
    `an array of ${plain.length} numbers above 0`,
    (value) => listOf(KINDS.positive).test(value) && value.length === plain.length,
  );
  const slowed = (name: string): number[] =>
    rope.get(name, factors).map((by, pair) => plain[pair] / by);
  rope.refuse({ short_mscale: null, long_mscale: null });
  return {
    frequencies: slowed('short_factor'),
    long: { after, frequencies: slowed('long_factor') },
    gain:
      rope.optional('attention_factor', KINDS.positive) ??
      Math.sqrt(1 + Math.log(Math.max(factor, 1)) / Math.log(after)),
  };
};

export const SCALINGS: Record<string, Scaling> = {
  default: (frequencies) => ({ frequencies }),
  linear,
  llama3,
  yarn,
  longrope,
};
