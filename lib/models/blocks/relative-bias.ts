// T5's bias on attention's scores, learned for each head and each bucket of distances.
import * as ft from '../..';

export interface Buckets {
  readonly count: number;
  readonly maxDistance: number;
  /** Whether half of the buckets are for later tokens. */
  readonly bidirectional: boolean;
}

/** `offset` is the key's position less the query's. Near ones have a bucket each, and far ones share. */
function bucketOf(offset: number, { count, maxDistance, bidirectional }: Buckets): number {
  const side = bidirectional ? count >> 1 : count;
  const distance = bidirectional ? Math.abs(offset) : Math.max(-offset, 0);
  const exact = side >> 1;
  // In float32, as the model was trained: some distances lie on a boundary.
  const { fround, log } = Math;
  const share = fround(fround(log(fround(distance / exact))) / fround(log(maxDistance / exact)));
  const far = Math.min(exact + Math.floor(fround(share * (side - exact))), side - 1);
  return (bidirectional && offset > 0 ? side : 0) + (distance < exact ? distance : far);
}

/** `[1, heads, queries, keys]`, where the queries are the last of the keys. */
export function relativeBias(
  table: ft.nn.Embedding,
  buckets: Buckets,
  queries: number,
  keys: number,
): ft.Tensor {
  const { device } = table.weight;
  const ids = Int32Array.from({ length: keys + queries - 1 }, (_, i) =>
    bucketOf(i - keys + 1, buckets),
  );
  const byOffset = table.forward(ft.tensor(ids, { device }));
  const offsets = ft.arange(keys, { device }).sub(ft.arange(queries, { device }).unsqueeze(1));
  return ft
    .embedding(offsets.add(queries - 1), byOffset)
    .permute([2, 0, 1])
    .contiguous()
    .unsqueeze(0);
}
