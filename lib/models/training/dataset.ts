// The examples of a run, split and shuffled in bounded memory.
import { createHash } from 'node:crypto';
import { badFile } from '../checks';
import { seededRandom } from '../random';
import type { Example, ExampleReader } from './examples';
import type { Plan } from './options';
import type { Data } from './rows';

export interface Item {
  /** Its place among all of the run's examples. */
  readonly index: number;
  readonly example: Example;
}

const MOST_HELD_OUT = 256;
/** A smaller file has none held out, unless that is asked for. */
const LEAST_TO_SPLIT = 10;
const SHUFFLED_TOKENS = 1 << 22;

export const tokensIn = (example: Example): number =>
  example.reduce((sum, { ids, source }) => sum + ids.length + (source?.length ?? 0), 0);

export class Dataset {
  /** Counts of examples. */
  trainCount = 0;
  heldOutCount = 0;
  /** Tells whether a checkpoint is of this data. It is of the rows, since a template may add today's date. */
  digest = '';
  #inFile = 0;
  #sample: Item[] = [];

  private constructor(
    private readonly reader: ExampleReader,
    private readonly plan: Plan,
  ) {}

  /** Reads all the rows once, so that a bad one is found before training starts. */
  static async scan(reader: ExampleReader, plan: Plan): Promise<Dataset> {
    const dataset = new Dataset(reader, plan);
    const { data, evalData, heldOut, seed, signal } = plan;
    const hash = createHash('sha256').update(plan.tokenizer.chatTemplate ?? '');
    const plain = (_key: string, value: unknown): unknown =>
      typeof value === 'bigint' ? String(value) : value;
    const digest = (row: object): void => void hash.update(JSON.stringify(row, plain));
    const count = async (rows: Data, visit?: (item: Item) => void): Promise<number> => {
      let index = 0;
      for await (const example of reader.read(rows, digest)) {
        signal?.throwIfAborted();
        visit?.({ index, example });
        index++;
      }
      if (index === 0)
        throw badFile(`${typeof rows === 'string' ? rows : 'the data'} has nothing to learn from`);
      return index;
    };
    // A reservoir, in random order.
    const [random, sample] = [seededRandom(seed, -1), [] as Item[]];
    const total = await count(data, (item) => {
      const place = Math.floor(random() * (item.index + 1));
      if (item.index < MOST_HELD_OUT) sample.push(sample[place]);
      if (place < MOST_HELD_OUT) sample[place] = item;
    });
    const share = evalData === undefined ? (heldOut ?? (total < LEAST_TO_SPLIT ? 0 : 0.05)) : 0;
    dataset.#inFile = total;
    dataset.#sample = sample.slice(0, Math.min(Math.ceil(share * total), total - 1));
    dataset.trainCount = total - dataset.#sample.length;
    dataset.heldOutCount = evalData === undefined ? dataset.#sample.length : await count(evalData);
    dataset.digest = hash.digest('hex');
    return dataset;
  }

  async *heldOut(): AsyncGenerator<Item> {
    yield* this.#sample;
    let index = this.#inFile;
    if (this.plan.evalData !== undefined)
      for await (const example of this.reader.read(this.plan.evalData))
        yield { index: index++, example };
  }

  /** The training examples, in the file's order. */
  async *training(): AsyncGenerator<Item> {
    const held = new Set(this.#sample.map(({ index }) => index));
    let index = 0;
    for await (const example of this.reader.read(this.plan.data)) {
      if (!held.has(index)) yield { index, example };
      index++;
    }
    if (index !== this.#inFile) throw badFile('the data changed during training');
  }

  /** Batches from step `first` on, without end. The seed fixes their order. */
  async *batches(size: number, first: number): AsyncGenerator<Item[], never> {
    let [batch, skipped] = [[] as Item[], (first * size) % this.trainCount];
    for (let epoch = Math.floor((first * size) / this.trainCount); ; epoch++) {
      for await (const item of this.#shuffled(epoch)) {
        if (skipped-- > 0 || batch.push(item) < size) continue;
        yield batch;
        batch = [];
      }
    }
  }

  async *#shuffled(epoch: number): AsyncGenerator<Item> {
    const [random, buffer] = [seededRandom(this.plan.seed, epoch), [] as Item[]];
    let tokens = 0;
    const draw = (): Item => {
      const place = Math.floor(random() * buffer.length);
      const item = buffer[place];
      buffer[place] = buffer[buffer.length - 1];
      buffer.pop();
      tokens -= tokensIn(item.example);
      return item;
    };
    for await (const item of this.training()) {
      buffer.push(item);
      for (tokens += tokensIn(item.example); tokens > SHUFFLED_TOKENS;) yield draw();
    }
    while (buffer.length > 0) yield draw();
  }
}
