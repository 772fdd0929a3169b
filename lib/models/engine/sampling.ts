// From a step's logits to its tokens, with each request's own settings and seed.
import * as ft from '../..';
import {
  constrain,
  draw,
  KEEP_ALL,
  keepTopK,
  keepTopP,
  penalise,
  summarise,
  WHOLE_MASS,
} from './draw';
import type { Sequence, Unread } from './runner';
import { columnOf, lastTokensOf, lengthOf, tableOf } from './upload';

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

/** A sequence, and how its next token is drawn. */
export interface Row extends Sequence {
  readonly sampling: Sampling;
  /** Two numbers below 2 ** 30, which fix all of its draws. */
  readonly key: readonly [number, number];
  readonly topLogprobs: number;
  /** Under a schema: a bit for each token that may come next. */
  readonly allowed?: Int32Array;
}

export interface Drawn {
  /** int32 `[rows]`. */
  readonly tokens: ft.Tensor;
  /** For each row, its token and then the likeliest ones. Log-probabilities are the model's own. */
  readonly candidates: Promise<Candidate[][]>;
}

/** What float32 can divide by. A lower temperature takes the likeliest token. */
const [COLDEST, HOTTEST] = [1e-30, 1e30];

const isGreedy = ({ sampling }: Row): boolean => sampling.temperature < COLDEST;

const isPenalised = ({ sampling }: Row): boolean =>
  sampling.repetitionPenalty !== 1 ||
  sampling.presencePenalty !== 0 ||
  sampling.frequencyPenalty !== 0;

async function readCandidates(summary: ft.Tensor): Promise<Candidate[][]> {
  const [rows, , count] = summary.shape;
  const values = await summary.data();
  return Array.from({ length: rows }, (_, row) =>
    Array.from({ length: count }, (_, i) => ({
      token: values[2 * row * count + i],
      logprob: values[(2 * row + 1) * count + i],
    })),
  );
}

/** The scope frees the temporaries, so the compiler need not ask the collector which are in use. */
const compiled = <A extends unknown[]>(
  stage: (...args: A) => ft.Tensor,
): ((...args: A) => ft.Tensor) => ft.compile((...args: A) => ft.scope(() => stage(...args)));

/** A stage runs only if a row needs it. Each is compiled by itself, so their traces do not multiply. */
export class Sampler {
  readonly #penalise = compiled(penalise);
  readonly #constrain = compiled(constrain);
  readonly #keepTopK = compiled(keepTopK);
  readonly #keepTopP = compiled(keepTopP);
  readonly #draw = compiled(draw);

  /** Queues the work, and waits for none of it. */
  sample(logits: ft.Tensor, rows: readonly Row[], unread?: Unread): Drawn {
    // A row of NaN must not fail the others. Its log-probability tells its own request.
    let scores = logits.nanToNum();
    if (rows.some(isPenalised)) scores = this.#penalised(scores, rows, unread);
    if (rows.some(({ allowed }) => allowed)) scores = this.#constrained(scores, rows);
    const tokens = rows.every(isGreedy) ? scores.argmax(1) : this.#drawn(scores, rows, unread);
    const top = Math.min(Math.max(...rows.map((row) => row.topLogprobs)), logits.shape[1]);
    return { tokens, candidates: readCandidates(summarise(logits, tokens, top)) };
  }

  #penalised(scores: ft.Tensor, rows: readonly Row[], unread?: Unread): ft.Tensor {
    const { device } = scores;
    const setting = (name: keyof Sampling): ft.Tensor =>
      columnOf(
        rows.map(({ sampling }) => sampling[name]),
        'float32',
        device,
      );
    // The last place is for a token that is still on the device.
    const histories = rows.map((row) => (isPenalised(row) ? row.tokens.concat(0) : []));
    return this.#penalise(
      scores,
      {
        tokens: tableOf(histories, device),
        last: lastTokensOf(rows, unread, device),
        promptLengths: columnOf(
          rows.map((row) => row.promptLength),
          'int32',
          device,
        ),
        lengths: columnOf(
          rows.map((row) => lengthOf(row, unread)),
          'int32',
          device,
        ),
      },
      {
        repetition: setting('repetitionPenalty'),
        presence: setting('presencePenalty'),
        frequency: setting('frequencyPenalty'),
      },
    );
  }

  #constrained(scores: ft.Tensor, rows: readonly Row[]): ft.Tensor {
    const words = Math.ceil(scores.shape[1] / 32);
    const bits = new Int32Array(rows.length * words).fill(-1);
    rows.forEach(({ allowed = [] }, row) => bits.set(allowed, row * words));
    const shape = [rows.length, words];
    return this.#constrain(scores, ft.tensor(bits, { shape, device: scores.device }));
  }

  #drawn(scores: ft.Tensor, rows: readonly Row[], unread?: Unread): ft.Tensor {
    const { device } = scores;
    const ints = (values: number[]): ft.Tensor => columnOf(values, 'int32', device);
    const floats = (values: number[]): ft.Tensor => columnOf(values, 'float32', device);
    const settings = rows.map(({ sampling }) => sampling);
    const temperature = floats(
      settings.map((one) => Math.min(Math.max(one.temperature, COLDEST), HOTTEST)),
    );
    const counts = settings.map(({ topK }) => Math.min(topK || KEEP_ALL, KEEP_ALL));
    const masses = settings.map(({ topP }) =>
      topP === 1 ? KEEP_ALL : Math.max(Math.ceil(topP * WHOLE_MASS), 1),
    );
    const cuts = (bounds: number[]): boolean => bounds.some((bound) => bound < KEEP_ALL);
    if (cuts(counts)) scores = this.#keepTopK(scores, temperature, ints(counts));
    if (cuts(masses)) scores = this.#keepTopP(scores, temperature, ints(masses));
    return this.#draw(scores, {
      temperature,
      minP: floats(settings.map(({ minP }) => minP)),
      isGreedy: ints(rows.map((row) => Number(isGreedy(row)))),
      seed: ints(rows.map(({ key }) => key[0])),
      offset: ints(rows.map((row) => row.key[1] + lengthOf(row, unread))),
    });
  }
}
