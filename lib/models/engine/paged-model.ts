// A causal model's pass over one step's tokens, with its keys and values in a pool of pages. The
// tokens lie end to end in one row: first those that are decoded, and then the chunks of prompts.
import * as ft from '../..';
import { windowOf, type Attend } from '../blocks/attention';
import type { CausalModel } from '../blocks/decoder';
import { Snapshot } from '../snapshot';
import { Replayed } from './replayed';
import { withUnread } from './runner';
import { Packed, rowOf, tableOf, vectorOf, type HostArray } from './upload';

/** A sequence's tokens that one step computes. */
export interface Chunk {
  readonly pages: readonly number[];
  /** How many of the sequence's tokens are in those pages already. */
  readonly start: number;
  /** The last may be as `lastTokenOf` gives it. */
  readonly ids: readonly number[];
  /** Of the whole sequence. A chunk that reaches it gets logits. */
  readonly length: number;
}

type OfTokens = 'ids' | 'positions' | 'lengths' | 'slots' | 'logitsAt';
type OfChunks = `${'decoded' | 'prompt'}${'Keys' | 'Pages'}` | 'promptStarts';
type Inputs = Record<OfTokens | OfChunks, ft.Tensor>;

const endOf = ({ start, ids }: Chunk): number => start + ids.length;

export const endsSequence = (chunk: Chunk): boolean => endOf(chunk) === chunk.length;

/** Each count of rows needs a trace, and up to 128 rows a GPU waits on the weights anyway. */
const paddedRows = (rows: number): number =>
  rows > 128 ? Math.ceil(rows / 64) * 64 : 2 ** Math.ceil(Math.log2(rows));

function arraysOf(
  decoded: readonly Chunk[],
  prompts: readonly Chunk[],
  pageSize: number,
): Record<keyof Inputs, HostArray> {
  const [ids, positions, lengths, slots, logitsAt]: number[][] = [[], [], [], [], []];
  for (const chunk of [...decoded, ...prompts]) {
    chunk.ids.forEach((id, i) => {
      const position = chunk.start + i;
      ids.push(id);
      positions.push(position);
      lengths.push(chunk.length);
      slots.push(chunk.pages[Math.floor(position / pageSize)] * pageSize + (position % pageSize));
    });
    if (endsSequence(chunk)) logitsAt.push(ids.length - 1);
  }
  const promptStarts = [0];
  for (const [i, chunk] of prompts.entries()) promptStarts.push(promptStarts[i] + chunk.ids.length);
  const usedPages = (chunk: Chunk): number[] =>
    chunk.pages.slice(0, Math.ceil(endOf(chunk) / pageSize));
  return {
    ids: rowOf(ids),
    positions: rowOf(positions),
    lengths: rowOf(lengths),
    slots: { values: slots, shape: [1, slots.length, 1, 1] },
    logitsAt: vectorOf(logitsAt),
    decodedKeys: vectorOf(decoded.map(endOf)),
    decodedPages: tableOf(decoded.map(({ pages }) => pages)),
    promptStarts: vectorOf(promptStarts),
    promptKeys: vectorOf(prompts.map(endOf)),
    promptPages: tableOf(prompts.map(usedPages), 2),
  };
}

export class PagedModel {
  /** Each layer's keys and values, as `[pages, pageSize, kvHeads, dim]` and as one row of slots. */
  readonly #pool: { pages: ft.Tensor; slots: ft.Tensor }[][];
  readonly #replayed: Replayed<keyof Inputs, [drawn: ft.Tensor]>;
  /** The model as the last decoding step found it. */
  #snapshot: Snapshot | undefined;
  /** A row that stands for no sequence. It writes to a page past the others. */
  readonly #padding: Chunk;

  constructor(
    private readonly model: CausalModel,
    pageCount: number,
    private readonly pageSize: number,
  ) {
    const { device, dtype } = model;
    const { layers, kvHeads, headDim, valueDim = headDim } = model.cacheShape;
    this.#pool = Array.from({ length: layers }, () =>
      [headDim, valueDim].map((dim) => {
        const pages = ft.empty([pageCount + 1, pageSize, kvHeads, dim], { device, dtype });
        return { pages, slots: pages.view([1, -1, kvHeads, dim]) };
      }),
    );
    for (const tensor of this.#tensors()) ft.keep(tensor);
    this.#replayed = new Replayed(ft.compile(this.#forward.bind(this)));
    this.#padding = { pages: [pageCount], start: 0, ids: [0], length: 1 };
  }

  /** False once the model has been moved or converted. */
  get isCurrent(): boolean {
    const { device, dtype } = this.#pool[0][0].pages;
    return device === this.model.device && dtype === this.model.dtype;
  }

  /**
   * Float32 logits for each chunk that ends its sequence, and perhaps more rows. A step with prompts has
   * a new shape each time, and enough work to hide its launches, so only the others are compiled.
   */
  logits(decoded: readonly Chunk[], prompts: readonly Chunk[], drawn: ft.Tensor): ft.Tensor {
    const { device } = drawn;
    const inputsOf = (rows: readonly Chunk[]): Packed<keyof Inputs> =>
      new Packed(arraysOf(rows, prompts, this.pageSize), device);
    if (prompts.length > 0) return this.#forward(inputsOf(decoded).views(), drawn);
    if (!this.#snapshot?.isCurrent) {
      this.#replayed.forget();
      this.#snapshot = new Snapshot(this.model);
    }
    const length = device === 'cpu' ? decoded.length : paddedRows(decoded.length);
    const inputs = inputsOf(Array.from({ length }, (_, i) => decoded.at(i) ?? this.#padding));
    return this.#snapshot.isOwn
      ? this.#replayed.run(inputs, drawn)
      : this.#replayed.compiled(inputs.views(), drawn);
  }

  dispose(): void {
    this.#replayed.forget();
    for (const tensor of this.#tensors()) tensor.dispose();
  }

  #tensors(): ft.Tensor[] {
    return this.#pool.flat().flatMap(({ pages, slots }) => [pages, slots]);
  }

  #forward(inputs: Inputs, drawn: ft.Tensor): ft.Tensor {
    const { ids, positions, lengths } = inputs;
    const logitsAt = inputs.logitsAt.numel() < ids.numel() ? inputs.logitsAt : undefined;
    return ft.scope(() => {
      const pass = { positions, lengths, logitsAt, attention: this.#attention(inputs) };
      return this.model.run(withUnread(ids, drawn), pass).flatten(0, -2).to('float32');
    });
  }

  #attention(inputs: Inputs): (layer: number) => Attend {
    const [[decoded], [, count]] = [inputs.decodedKeys.shape, inputs.ids.shape];
    const places = this.#pool[0].map(({ slots }) =>
      inputs.slots.expand(slots.shape.with(1, count)),
    );
    return (layer) => (q, k, v, scoring) => {
      const [keys, values] = this.#pool[layer];
      keys.slots.scatter_(1, places[0], k);
      values.slots.scatter_(1, places[1], v);
      const { scale, softcap, sinks } = scoring;
      const window = windowOf(scoring);
      const decode = (queries: ft.Tensor): ft.Tensor =>
        ft
          .attention(queries.transpose(0, 1), keys.pages, values.pages, {
            causal: true,
            window,
            scale,
            softcap,
            sinks,
            kvLengths: inputs.decodedKeys,
            blockTable: inputs.decodedPages,
          })
          .transpose(0, 1);
      if (decoded === count) return decode(q);
      const [first, rest] = q.split([decoded, count - decoded], 1);
      const prefilled = ft
        .attention(rest.squeeze(0), keys.pages, values.pages, {
          causal: true,
          window,
          scale,
          softcap,
          sinks,
          layout: 'thd',
          cuSeqlens: { q: inputs.promptStarts },
          kvLengths: inputs.promptKeys,
          blockTable: inputs.promptPages,
        })
        .unsqueeze(0);
      return decoded > 0 ? ft.cat([decode(first), prefilled], 1) : prefilled;
    };
  }
}
