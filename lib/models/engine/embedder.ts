// Texts as vectors, with the pooling that a folder of sentence-transformers asks for.
import { setImmediate as nextTurn } from 'node:timers/promises';
import * as ft from '../..';
import { meanOverTokens, type Encoder } from '../blocks/encoder';
import { expect, KINDS, listOf } from '../checks';
import { parseJson, parseObject } from '../files/json';
import { evaluating } from '../model';
import { Settings } from '../settings';
import type { Tokenizer } from '../tokenizer';

type Pool = (hidden: ft.Tensor, mask: ft.Tensor) => ft.Tensor;

const countOf = (mask: ft.Tensor): ft.Tensor => mask.sum(1, { keepdim: true });

/** In the order in which their results are joined. */
const POOLS: Record<string, Pool> = {
  cls: (hidden) => hidden.select(1, 0),
  max: (hidden, mask) => ft.where(mask.gt(0).unsqueeze(-1), hidden, -Infinity).max(1),
  mean: meanOverTokens,
  mean_sqrt_len: (hidden, mask) =>
    meanOverTokens(hidden, mask).mul(countOf(mask).to('float32').sqrt()),
  lasttoken: (hidden, mask) =>
    hidden.at(ft.arange(mask.shape[0], { device: mask.device }), mask.sum(1).sub(1)),
};

const BATCH_TOKENS = 4096;

export class Embedder {
  readonly maxLength: number;
  readonly #pools: Pool[];
  readonly #normalises: boolean;
  readonly #lowers: boolean;
  #lastBatch: Promise<unknown> = Promise.resolve();

  constructor(
    private readonly model: Encoder,
    private readonly tokenizer: Tokenizer,
  ) {
    const settingsIn = (name: string): Settings => {
      const bytes = model.origin?.files.get(name);
      return new Settings(name, bytes ? parseObject(name, bytes) : {});
    };
    const listed = model.origin?.files.get('modules.json');
    const modules = expect(
      'modules.json',
      'its contents',
      listed ? parseJson('modules.json', listed) : [],
      listOf(KINDS.object),
      'BAD_FILE',
    );
    const steps = modules.map((module) => {
      const settings = new Settings('modules.json', {
        ...module,
        type: String(module.type).split('.').at(-1),
      });
      const step = settings.choose('type', {
        Transformer: 'encode',
        Pooling: 'pool',
        Normalize: 'normalise',
      });
      if (step === 'pool') settings.refuse({ path: '1_Pooling' });
      return step;
    });
    this.#normalises = steps.includes('normalise');

    const pooling = settingsIn('1_Pooling/config.json');
    pooling.refuse({ pooling_mode_weightedmean_tokens: false });
    const isOn = (name: string): boolean =>
      ['', '_token', '_tokens'].some((end) => pooling.flag(`pooling_mode_${name}${end}`));
    const flagged = Object.keys(POOLS).filter(isOn);
    this.#pools =
      'pooling_mode' in pooling.values
        ? [pooling.choose('pooling_mode', POOLS)]
        : (flagged.length > 0 ? flagged : ['mean']).map((name) => POOLS[name]);

    const sentences = settingsIn('sentence_bert_config.json');
    this.maxLength = Math.min(
      sentences.optional('max_seq_length', KINDS.count) ?? Infinity,
      model.contextLength,
    );
    this.#lowers = sentences.flag('do_lower_case');
  }

  /** The length of each vector. */
  get width(): number {
    return this.#pools.length * this.model.inputEmbeddings.embeddingDim;
  }

  /** Texts of like length share a batch. */
  async embed(texts: readonly (readonly number[])[], signal?: AbortSignal): Promise<number[][]> {
    const rows = texts
      .map((ids, index) => ({ index, ids }))
      .sort((a, b) => b.ids.length - a.ids.length);
    const vectors = new Array<number[]>(texts.length);
    for (let first = 0; first < rows.length; await nextTurn()) {
      signal?.throwIfAborted();
      const batch = rows.slice(first, (first += Math.ceil(BATCH_TOKENS / rows[first].ids.length)));
      const values = await this.#inTurn(batch.map(({ ids }) => ids));
      const width = values.length / batch.length;
      batch.forEach(
        ({ index }, row) =>
          (vectors[index] = Array.from(values.subarray(row * width, (row + 1) * width))),
      );
    }
    return vectors;
  }

  encode(text: string): number[] {
    const ids = this.tokenizer.encode(this.#lowers ? text.trim().toLowerCase() : text.trim());
    if (ids.length === 0)
      throw new ft.FlashtraceError('INVALID_ARGUMENT', 'embed: a text has no tokens');
    return ids;
  }

  /** A long text is cut, and keeps the special token that ends it. */
  cut(ids: number[]): number[] {
    if (ids.length <= this.maxLength) return ids;
    const closing = this.tokenizer.encode('').slice(-1);
    return [...ids.slice(0, this.maxLength - closing.length), ...closing];
  }

  /** Batches take turns, since on the CPU one would hold the event loop while it waited for another. */
  #inTurn(rows: readonly (readonly number[])[]): Promise<Float32Array> {
    const run = async (): Promise<Float32Array> => {
      const pooled = await ft.inBackground(() => this.#pooled(rows));
      return (await pooled.data()) as Float32Array;
    };
    const values = this.#lastBatch.then(() => ft.scope(run));
    this.#lastBatch = values.catch(() => undefined);
    return values;
  }

  /** The first row is the longest. */
  #pooled(rows: readonly (readonly number[])[]): ft.Tensor {
    const { model } = this;
    const padded = (pick: (id?: number) => number): ft.Tensor =>
      ft.tensor(
        rows.map((row) => rows[0].map((_, i) => pick(row.at(i)))),
        { dtype: 'int32', device: model.device },
      );
    const attentionMask = padded((id) => Number(id !== undefined));
    const hidden = evaluating(model, () =>
      model.encode(
        padded((id) => id ?? 0),
        { attentionMask },
      ),
    ).to('float32');
    const pooled = ft.cat(
      this.#pools.map((pool) => pool(hidden, attentionMask)),
      1,
    );
    if (!this.#normalises) return pooled;
    return pooled.div(pooled.pow(2).sum(1, { keepdim: true }).sqrt().maximum(1e-12));
  }
}
