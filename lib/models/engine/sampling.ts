// From a step's logits to its tokens, with each request's own settings and seed.
import * as ft from '../..';
import { constrain, penalise, type Penalties } from './penalties';
import { Replayed } from './replayed';
import { lastTokenOf, lengthOf, type Sequence, type Unread } from './runner';
import { columnOf, Packed, tableOf, type HostArray } from './upload';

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
export async function readCandidates(summary: ft.Tensor): Promise<Candidate[][]> {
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

/** In float32, which holds every token and length, so that one transfer takes them all. */
function arraysOf(rows: readonly Row[], unread?: Unread): Record<string, HostArray> {
  const values = rows.flatMap((row) => {
    const { temperature, topK, topP, minP } = row.sampling;
    const uniform = row.uniformAt(lengthOf(row, unread));
    return [Math.min(temperature, HOTTEST), topK, topP, minP, uniform];
  });
  const settings = { values, shape: [rows.length, 5] };
  if (!rows.some(isPenalised)) return { settings };
  const column = (pick: (row: Row) => number): HostArray => columnOf(rows.map(pick));
  const penalties: Penalties<HostArray> = {
    // The last place is for a token that is still on the device.
    tokens: tableOf(rows.map((row) => (isPenalised(row) ? row.tokens.concat(0) : []))),
    last: column((row) => lastTokenOf(row, unread)),
    promptLengths: column((row) => row.promptLength),
    lengths: column((row) => lengthOf(row, unread)),
    repetition: column(({ sampling }) => sampling.repetitionPenalty),
    presence: column(({ sampling }) => sampling.presencePenalty),
    frequency: column(({ sampling }) => sampling.frequencyPenalty),
  };
  return { settings, ...penalties };
}

/** A bit for each token that each row may draw. */
function allowedBits(rows: readonly Row[], { shape, device }: ft.Tensor): ft.Tensor {
  const words = Math.ceil(shape[1] / 32);
  const bits = new Int32Array(rows.length * words).fill(-1);
  rows.forEach(({ allowed = [] }, row) => bits.set(allowed, row * words));
  return ft.tensor(bits, { shape: [rows.length, words], device });
}

/** Each count of rows that is replayed needs a trace, and with more the model's own pass hides the host. */
const MOST_REPLAYED_ROWS = 16;

/** Each length needs traces of its own. */
const LEAST_DRAWN = 1024;

/** A stage runs only if a row needs it. Each is compiled by itself, so their traces do not multiply. */
export class Sampler {
  readonly #penalise = compiled(penalise);
  readonly #constrain = compiled(constrain);
  readonly #replayed = new Replayed(compiled(this.#draw.bind(this)));
  #drawn: ft.Tensor | undefined;
  #lastLogits: ft.Tensor | undefined;

  /** int32, with the last step's tokens first. It keeps its address while it has room for the rows. */
  drawnFor(rows: number, device: ft.Device): ft.Tensor {
    const old = this.#drawn;
    if (old?.device === device && old.shape[0] >= rows) return old;
    const length = Math.max(2 ** Math.ceil(Math.log2(rows)), old?.shape[0] ?? LEAST_DRAWN);
    this.#drawn = ft.keep(ft.zeros([length], { dtype: 'int32', device }));
    if (old) this.#drawn.narrow(0, 0, old.shape[0]).copy_(old);
    old?.dispose();
    return this.#drawn;
  }

  /** Queues the work, and waits for none of it. Gives a summary for `readCandidates`. */
  sample(logits: ft.Tensor, rows: readonly Row[], drawn: ft.Tensor, unread?: Unread): ft.Tensor {
    const packed = new Packed(arraysOf(rows, unread), logits.device, Float32Array);
    const top = Math.min(Math.max(0, ...rows.map((row) => row.topLogprobs)), logits.shape[1]);
    const args = [logits, drawn, top] as const;
    const bits = rows.some(({ allowed }) => allowed) ? allowedBits(rows, logits) : undefined;
    // Only a pass that was replayed itself gives the same tensor twice.
    const isRepeat = logits === this.#lastLogits && rows.length <= MOST_REPLAYED_ROWS;
    this.#lastLogits = logits;
    if (isRepeat && !bits) return this.#replayed.run(packed, ...args).detach();
    return this.#draw(packed.views(), ...args, bits);
  }

  dispose(): void {
    this.#replayed.forget();
    this.#drawn?.dispose();
    this.#drawn = undefined;
  }

  #draw(
    arrays: Record<string, ft.Tensor>,
    padded: ft.Tensor,
    drawn: ft.Tensor,
    top: number,
    allowed?: ft.Tensor,
  ): ft.Tensor {
    const { settings, ...penalties } = arrays;
    const [rows] = settings.shape;
    const logits = padded.narrow(0, 0, rows);
    let scores = logits;
    if ('tokens' in penalties)
      scores = this.#penalise(logits, penalties as Penalties<ft.Tensor>, drawn);
    if (allowed) scores = this.#constrain(scores, allowed);
    // A row of NaN must not fail the others. Its log-probability tells its own request.
    const tokens = ft.sampleRows(scores, settings).maximum(0);
    drawn.narrow(0, 0, rows).copy_(tokens);
    return summarise(logits, tokens, top);
  }
}
