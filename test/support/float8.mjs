// e4m3 in plain JavaScript, and attention on it in float64, with the error that a kernel may have.
import { spacing, stored } from './numbers.mjs';

export const FLOAT8 = 'float8_e4m3';

/** What each of the 256 bytes stands for. */
export const FLOAT8_VALUES = Array.from({ length: 256 }, (_, byte) => {
  const [exponent, fraction] = [(byte >> 3) & 15, byte & 7];
  if (exponent === 15 && fraction === 7) return NaN;
  const size = exponent === 0 ? fraction / 512 : (1 + fraction / 8) * 2 ** (exponent - 7);
  return byte < 128 ? size : -size;
});

/** To nearest even, and to at most 448. */
export function roundedToFloat8(value) {
  const size = Math.min(Math.abs(value), 448);
  const step = 2 ** (Math.max(Math.floor(Math.log2(size)), -6) - 3);
  const steps = size / step;
  const whole = steps % 1 === 0.5 ? 2 * Math.round(steps / 2) : Math.round(steps);
  return Math.sign(value) * step * whole;
}

/**
 * What a kernel may lose. `term`: of each term of a product, as a share of the largest term or
 * partial sum. `weight`: of each weight, as a share of itself; or `least`, of the row's largest.
 */
export const PRECISIONS = {
  cpu: { term: 2 ** -24, weight: 2 ** -20, least: 0 },
  // The tensor cores keep 14 bits. Weights are rounded to e4m3, with the largest at 64 or more.
  sm90: { term: 2 ** -13, weight: 2 ** -4, least: 2 ** -16 },
};

/** The keys that `query` sees, as [first, last]. */
function visibleKeys(query, queries, keys, { causal, window: [left, right] = [-1, -1] }) {
  const diagonal = query + (causal === 'top-left' ? 0 : keys - queries);
  const ahead = causal ? 0 : right < 0 ? Infinity : right;
  return [left < 0 ? 0 : Math.max(diagonal - left, 0), Math.min(diagonal + ahead, keys - 1)];
}

/** A score, and how far off it may be. */
function scoreOf(query, key, factor, { term }) {
  let [sum, largest] = [0, 0];
  for (let i = 0; i < query.length; i++) {
    const product = query[i] * key[i];
    sum += product;
    largest = Math.max(largest, Math.abs(sum), Math.abs(product));
  }
  // The partial sum is cut short too, once in 32 terms; and scaling takes a few float32 roundings.
  const error = largest * (query.length * (1 + 1 / 16) * term + 2 ** -21);
  return { score: factor * sum, error: Math.abs(factor) * error };
}

function attendRow(scores, values, dims, descale, precision) {
  const [out, rounded, bound] = [0, 1, 2].map(() => new Float64Array(dims));
  if (scores.length === 0) return { out, rounded, bound, lse: -Infinity, lseBound: 0 };
  const top = Math.max(...scores.map(({ score }) => score));
  const weights = scores.map(({ score }) => Math.exp(score - top));
  const total = weights.reduce((sum, weight) => sum + weight);
  const totalError = Math.log(
    weights.reduce((sum, weight, j) => sum + weight * Math.exp(scores[j].error), 0) / total,
  );
  const unit = descale / total;
  weights.forEach((weight, j) => {
    const narrowed = roundedToFloat8(256 * weight) / 256;
    const drift = Math.exp(scores[j].error + totalError);
    const share = drift * (1 + precision.weight) * (1 + 2 * scores.length * precision.term) - 1;
    const slack = (weight * share + precision.least * drift) * Math.abs(unit);
    const value = values[j];
    for (let i = 0; i < dims; i++) {
      out[i] += unit * weight * value[i];
      rounded[i] += unit * narrowed * value[i];
      bound[i] += slack * Math.abs(value[i]);
    }
  });
  const lse = top + Math.log(total);
  return {
    out,
    rounded: rounded.map((value) => stored('bfloat16', value)),
    bound: bound.map(
      (slack, i) => slack && slack + spacing('bfloat16', Math.abs(out[i]) + slack) / 2,
    ),
    lse,
    lseBound: totalError + 2 ** -18 * (1 + Math.abs(lse)),
  };
}

/** The rows of one head of a `'bshd'` tensor. */
function headsOf(tensor) {
  const [values, [, length, heads, dims]] = [tensor.dataSync(), tensor.shape];
  return (b, h) =>
    Array.from({ length }, (_, position) => {
      const start = ((b * length + position) * heads + h) * dims;
      return values.subarray(start, start + dims);
    });
}

/**
 * For each row of `'bshd'` attention, in the order of `lse`: its place `b`, `h` and `query`; `out` and
 * `lse`, with their `bound` and `lseBound`; and `rounded`, the result with e4m3 weights, in bfloat16.
 */
export function* referenceRows(q, k, v, options, precision) {
  const [[batch, queries, heads, dims], [, keys, kvHeads, valueDims]] = [q.shape, v.shape];
  const { scale = dims ** -0.5, descale = {} } = options;
  const [queriesOf, keysOf, valuesOf] = [q, k, v].map(headsOf);
  const descales = [descale.q, descale.k, descale.v].map((factors) => factors?.dataSync());
  for (let b = 0; b < batch; b++) {
    for (let h = 0; h < heads; h++) {
      const kvHead = Math.floor(h / (heads / kvHeads));
      const [ofQ, ofK, ofV] = descales.map((factors) => factors?.[b * kvHeads + kvHead] ?? 1);
      const [keyRows, valueRows] = [keysOf(b, kvHead), valuesOf(b, kvHead)];
      for (const [query, row] of queriesOf(b, h).entries()) {
        const [first, last] = visibleKeys(query, queries, keys, options);
        const seen = (rows) => (last < first ? [] : rows.slice(first, last + 1));
        const scores = seen(keyRows).map((key) => scoreOf(row, key, scale * ofQ * ofK, precision));
        yield { b, h, query, ...attendRow(scores, seen(valueRows), valueDims, ofV, precision) };
      }
    }
  }
}
