// A stable sort of keys that have few values. Counting takes five kernels, where merging takes one for
// each doubling of the length.
import type { View } from '../../backend/view';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';
import { checked, fold, int, load, type Scalar, type Term } from '../../ir/trace';
import { registerBody } from '../shared/bodies';
import { expectLayout, indexOperand } from '../shared/operands';

/** The keys that one thread counts. */
const CHUNK = 32;

const chunksOf = ({ shape: [length] }: Tensor): number => Math.max(Math.ceil(length / CHUNK), 1);

function expectKeys(name: string, keys: Tensor): void {
  expectLayout(name, 'keys', keys, indexOperand(name, 'keys', keys).ndim === 1, 'a vector');
}

/** How many keys of the chunk are `key`, from the place `first` on. */
function countIn(keys: View, chunk: Scalar, key: Scalar, first: Term): Scalar {
  const start = chunk.mul(CHUNK);
  const [count] = fold(Math.min(CHUNK, keys.shape[0]), [int(0)], (turn, sum) => {
    const place = start.add(turn);
    const counts = place.ge(first).logicalAnd(place.lt(keys.shape[0]));
    return [sum.add(load(keys, [place]).eq(key).logicalAnd(counts))];
  });
  return count;
}

/** Gives `[values, chunks]`. */
const countsByChunk = registerBody({
  name: 'countsByChunk',
  schema: { keys: 'tensor', values: 'count' },
  meta({ keys, values }) {
    expectKeys('countsByChunk', keys);
    return { shape: [values, chunksOf(keys)], dtype: 'int32' };
  },
  body: ({ keys }, [key, chunk]) => countIn(keys, chunk, key, 0),
});

/** `ends`, `[values, chunks]`, has the place after the last of each value's keys in each chunk. */
const placesByChunk = registerBody({
  name: 'placesByChunk',
  schema: { keys: 'tensor', ends: 'tensor' },
  meta({ keys, ends }) {
    expectKeys('placesByChunk', keys);
    const fits = indexOperand('placesByChunk', 'ends', ends, keys).ndim === 2;
    expectLayout('placesByChunk', 'ends', ends, fits, '[values, chunks]');
    return { shape: keys.shape, dtype: 'int32' };
  },
  body({ keys, ends }, [place]) {
    const [key, chunk] = [checked(load(keys, [place]), ends.shape[0]), place.truncDiv(CHUNK)];
    return load(ends, [key, chunk])
      .sub(countIn(keys, chunk, key, place))
      .maximum(0);
  },
});

/**
 * Where each key goes, and the place at which the keys of each value end. A key that is not from 0 to
 * below `values` is a fault.
 */
export function countingSort(keys: Tensor, values: number): Record<'places' | 'ends', Tensor> {
  return temporaries(() => {
    const soFar = countsByChunk({ keys, values }).cumsum(1);
    const totals = soFar.select(1, -1);
    const ends = totals.cumsum(0);
    return {
      places: placesByChunk({ keys, ends: soFar.add(ends.sub(totals).unsqueeze(1)) }),
      ends,
    };
  });
}
