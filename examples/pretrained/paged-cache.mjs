// Keys and values in pages. Sequences take them from one pool as they grow.
import * as ft from 'flashtrace';

export class PagedCache {
  #tables;
  #taken = 0;

  /** `limits` has the most tokens that each sequence will hold. */
  constructor({ layers, kvHeads, headDim }, limits, { pageSize = 16, device, dtype }) {
    const counts = limits.map((limit) => Math.ceil(limit / pageSize));
    const pages = counts.reduce((sum, count) => sum + count);
    this.pageSize = pageSize;
    this.pool = ft.empty([layers, 2, pages, pageSize, kvHeads, headDim], { device, dtype });
    this.blockTable = ft.zeros([limits.length, Math.max(...counts)], { device, dtype: 'int32' });
    this.lengths = ft.zeros([limits.length], { device, dtype: 'int32' });
    this.#tables = limits.map(() => []);
  }

  /** Makes room for `length` tokens in a sequence. The table changes in place, so graphs go on. */
  reserve(sequence, length) {
    const table = this.#tables[sequence];
    for (; table.length * this.pageSize < length; table.push(this.#taken++))
      this.blockTable.select(0, sequence).select(0, table.length).fill_(this.#taken);
  }

  /** Runs `model` on the next ids `[count, length]` of the sequences from `first` on. Gives their last logits. */
  advance(model, ids, first = 0) {
    const [count, length] = ids.shape;
    const [blockTable, lengths] = [this.blockTable, this.lengths].map((t) =>
      t.narrow(0, first, count),
    );
    const view = {
      positions: () => lengths.unsqueeze(1).add(ft.arange(length, { device: ids.device })),
      layer: (index) => (q, k, v, softmaxScale) => {
        const [keys, values] = this.pool.select(0, index).unbind(0);
        const options = { k, v, blockTable, cacheSeqlens: lengths, causal: true, softmaxScale };
        return ft.flashAttnWithKvcache(q, keys, values, options);
      },
    };
    const logits = ft.noGrad(() => model.forward(ids, view));
    lengths.add_(length);
    return logits;
  }
}
