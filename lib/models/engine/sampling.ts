// From a step's logits to its tokens, with each request's own settings and seed.
import * as ft from '../..';
import { constrain, penalise } from './penalties';
import { lastTokenOf, lengthOf, withUnread, type Sequence, type Unread } from './runner';
import { columnOf, tableOf, upload, type HostArray } from './upload';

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
  /** The random number that decides the token at this place. */
  uniformAt(position: number): number;
  readonly topLogprobs: number;
  /** Under a schema: a bit for each token that may come next. */
  readonly allowed?: Int32Array;
}

export interface Drawn {
  /** int32 `[rows]`. */
  readonly tokens: ft.Tensor;
  /** For `readCandidates`. */
  readonly summary: ft.Tensor;
}

/** Float32 holds it, and no higher temperature draws otherwise. */
const HOTTEST = 1e30;

const isPenalised = ({ sampling }: Row): boolean =>
  sampling.repetitionPenalty !== 1 ||
  sampling.presencePenalty !== 0 ||
  sampling.frequencyPenalty !== 0;

/** All that the host reads, as float32 `[2, rows, 1 + top]`: tokens, and their negative log-probabilities. */
function summarise(logits: ft.Tensor, tokens: ft.Tensor, top: number): ft.Tensor {
  if (top === 0) {
    const losses = ft.crossEntropy(logits, tokens, { reduction: 'none' });
    return ft.stack([tokens, losses]).unsqueeze(2);
  }
  const listed = ft.cat([tokens.unsqueeze(1), logits.topk(top).indices], 1);
  return ft.stack([listed, logits.logSoftmax(1).gather(1, listed).neg()]);
}

/** For each row, its token and then the likeliest ones. Log-probabilities are the model's own. */
export async function readCandidates({ summary }: Drawn): Promise<Candidate[][]> {
  const [, rows, count] = summary.shape;
  const values = await summary.data().finally(() => summary.dispose());
  return Array.from({ length: rows }, (_, row) =>
    Array.from({ length: count }, (_, i) => ({
      token: values[row * count + i],
      logprob: 0 - values[(rows + row) * count + i],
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

  /** Queues the work, and waits for none of it. */
  sample(logits: ft.Tensor, rows: readonly Row[], unread?: Unread): Drawn {
    let scores = logits;
    if (rows.some(isPenalised)) scores = this.#penalised(scores, rows, unread);
    if (rows.some(({ allowed }) => allowed)) scores = this.#constrained(scores, rows);
    const settings = rows.map((row) => {
      const { topK, topP, minP } = row.sampling;
      const temperature = Math.min(row.sampling.temperature, HOTTEST);
      return { temperature, topK, topP, minP, uniform: row.uniformAt(lengthOf(row, unread)) };
    });
    // A row of NaN must not fail the others. Its log-probability tells its own request.
    const tokens = ft.sampleRows(scores, settings).maximum(0);
    const top = Math.min(Math.max(0, ...rows.map((row) => row.topLogprobs)), logits.shape[1]);
    return { tokens, summary: summarise(logits, tokens, top) };
  }

  #penalised(scores: ft.Tensor, rows: readonly Row[], unread?: Unread): ft.Tensor {
    const { device } = scores;
    const column = (pick: (row: Row) => number): HostArray => columnOf(rows.map(pick));
    // The last place is for a token that is still on the device.
    const histories = rows.map((row) => (isPenalised(row) ? row.tokens.concat(0) : []));
    const history = upload(
      {
        tokens: tableOf(histories),
        last: column((row) => lastTokenOf(row, unread)),
        promptLengths: column((row) => row.promptLength),
        lengths: column((row) => lengthOf(row, unread)),
      },
      device,
    );
    const by = {
      repetition: column(({ sampling }) => sampling.repetitionPenalty),
      presence: column(({ sampling }) => sampling.presencePenalty),
      frequency: column(({ sampling }) => sampling.frequencyPenalty),
    };
    if (unread) history.last = withUnread(history.last, unread.tokens.to(device));
    return this.#penalise(scores, history, upload(by, device, Float32Array));
  }

  #constrained(scores: ft.Tensor, rows: readonly Row[]): ft.Tensor {
    const words = Math.ceil(scores.shape[1] / 32);
    const bits = new Int32Array(rows.length * words).fill(-1);
    rows.forEach(({ allowed = [] }, row) => bits.set(allowed, row * words));
    const shape = [rows.length, words];
    return this.#constrain(scores, ft.tensor(bits, { shape, device: scores.device }));
  }
}
