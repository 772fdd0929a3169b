// Builds an attention problem, and then its tensors, from a short description.
import * as ft from 'flashtrace';
import { sequencesOf } from './reference.mjs';
import { rounder } from './rounding.mjs';

export const FLOATS = ['float32', 'float16', 'bfloat16'];

function runningSums(lengths, start) {
  return lengths.reduce((sums, length) => [...sums, sums.at(-1) + length], [start]);
}

/**
 * Leaves a few distinct products in each row, the largest of which is `logits` once scaled. Tied
 * scores stay tied in any arithmetic, so plain attention's error, and with it the bound, stays small.
 */
function tieScores(p, logits) {
  const shared = Math.floor(p.dim / 4);
  const part = Math.sqrt(logits / shared / Math.abs(p.scale ?? p.dim ** -0.5));
  const rounded = rounder(p.dtype)(part);
  const tie = (values, heads, factors, parity) =>
    values.map((x, i) => {
      const [dim, position] = [i % p.dim, Math.floor(i / p.dim / heads)];
      if (Number.isNaN(x)) return x;
      return dim < shared ? rounded * factors[position % 3] : dim % 2 === parity ? x : 0;
    });
  p.q = tie(p.q, p.heads, [1, -1, 0], 0);
  p.k = tie(p.k, p.kvHeads, [0.5, 1, 0.25], 1);
}

/** A bias of `padding` wherever the query or the key is in the last quarter. */
function pad(p, padding) {
  const isPadding = (i) =>
    i / p.keys >= Math.floor(0.75 * p.queries) || i % p.keys >= 0.75 * p.keys;
  p.bias = Float32Array.from({ length: p.queries * p.keys }, (_, i) =>
    isPadding(i) ? padding : 0,
  );
  Object.assign(p, { biasShape: [p.queries, p.keys], biasDtype: 'float32' });
}

/**
 * Host data for a description. `packed` is [query lengths, key lengths], with a few stray rows on each
 * side. `segments` counts runs of ids, or is 'mixed'. `bias` is a shape whose -1 means the full size.
 * `logits` and `padding` are as above. Whatever no sequence owns holds NaN.
 */
export function problemOf(description, dtype) {
  const {
    packed,
    segments,
    alibi,
    sinks,
    bias,
    biasDtype = dtype,
    dLse,
    seed = 1,
    ...rest
  } = description;
  const p = { batch: 2, queries: 33, heads: 2, dim: 64, dtype, seed, ...rest };
  Object.assign(p, {
    keys: p.keys ?? p.queries,
    kvHeads: p.kvHeads ?? p.heads,
    valueDim: p.valueDim ?? p.dim,
  });
  if (packed) {
    p.offsets = { q: runningSums(packed[0], 2), kv: runningSums(packed[1], 1) };
    Object.assign(p, { batch: 1, queries: p.offsets.q.at(-1) + 3, keys: p.offsets.kv.at(-1) + 5 });
  }
  ft.manualSeed(seed);
  const draw = (count, as = dtype) => ft.scope(() => ft.randn([count], { dtype: as }).dataSync());
  const sequences = sequencesOf(p);
  const owned = (length, first, count, width) => {
    const [values, fresh] = [
      new Float32Array(p.batch * length * width).fill(NaN),
      draw(p.batch * length * width),
    ];
    for (const s of sequences) {
      const start = (s.entry * length + s[first]) * width;
      values.set(fresh.subarray(start, start + s[count] * width), start);
    }
    return values;
  };
  [p.q, p.dOut] = [p.dim, p.valueDim].map((dims) =>
    owned(p.queries, 'firstQuery', 'rows', p.heads * dims),
  );
  [p.k, p.v] = [p.dim, p.valueDim].map((dims) =>
    owned(p.keys, 'firstKey', 'columns', p.kvHeads * dims),
  );

  if (dLse) p.dLse = draw(p.batch * p.heads * p.queries, 'float32');
  if (sinks) p.sinks = draw(p.heads).map((x) => 2 * x);
  if (alibi)
    p.slopes = draw(p.heads * (alibi === 'each' ? sequences.length : 1), 'float32').map(
      (x) => Math.abs(x) / 8,
    );
  if (segments) {
    const ids = (length) =>
      segments === 'mixed'
        ? Array.from(draw(p.batch * length), (x) => Math.round(x) | 0)
        : Array.from({ length: p.batch * length }, (_, i) =>
            Math.floor(((i % length) * segments + 7 * Math.floor(i / length)) / length),
          );
    p.segments = { q: ids(p.queries), kv: ids(p.keys) };
  }
  if (bias) {
    const full = [p.batch, p.heads, p.queries, p.keys].slice(4 - bias.length);
    p.biasShape = bias.map((size, dim) => (size < 0 ? full[dim] : size));
    const count = p.biasShape.reduce((a, b) => a * b, 1);
    Object.assign(p, {
      biasDtype,
      bias: biasDtype === 'bool' ? draw(count).map((x) => x > -0.5) : draw(count, biasDtype),
    });
  }
  if (p.logits !== undefined) tieScores(p, p.logits);
  if (p.padding) pad(p, p.padding);
  return p;
}

/** The same values, lying in memory in one of the ways that users' tensors do. */
const ARRANGEMENTS = {
  dense: (x) => x,
  transposed: (x) => x.transpose(-2, -3).contiguous().transpose(-2, -3),
  sliced: (x) => ft.stack([x.mul(NaN), x, x.mul(NaN)], -3).select(-3, 1),
  misaligned: (x) =>
    ft.cat([x.newFull(x.shape.with(-1, 1), NaN), x], -1).narrow(-1, 1, x.shape.at(-1)),
  dimStrided: (x) => ft.stack([x, x.mul(NaN)], -1).select(-1, 0),
};
export const ARRANGEMENT_NAMES = Object.keys(ARRANGEMENTS);

/** The arguments of the raw ops. */
export function tensorsOf(p, device) {
  const layout = p.offsets ? 'thd' : (p.layout ?? 'bshd');
  const make = (values, shape, dtype) => values && ft.tensor(values, { shape, dtype, device });
  const ints = (values, shape) => make(values, shape, 'int32');
  const leading = p.offsets ? [] : [p.batch];
  const heads = (values, ...shape) => {
    const x = make(values, [...leading, ...shape], p.dtype);
    return ARRANGEMENTS[p.arrangement ?? 'dense'](
      layout === 'bhsd' ? x.transpose(1, 2).contiguous() : x,
    );
  };
  const { causal, window, scale, softcap, dropout, deterministic } = p;
  return {
    ...{ layout, causal, window, scale, softcap, dropout, deterministic },
    q: heads(p.q, p.queries, p.heads, p.dim),
    k: heads(p.k, p.keys, p.kvHeads, p.dim),
    v: heads(p.v, p.keys, p.kvHeads, p.valueDim),
    dOut: heads(p.dOut, p.queries, p.heads, p.valueDim),
    dLse: make(p.dLse, [...leading, p.heads, p.queries], 'float32'),
    bias: make(p.bias, p.biasShape, p.biasDtype),
    sinks: make(p.sinks, undefined, p.dtype),
    alibiSlopes: make(
      p.slopes,
      p.slopes?.length === p.heads ? [p.heads] : [sequencesOf(p).length, p.heads],
      'float32',
    ),
    segmentIdsQ: ints(p.segments?.q, [...leading, p.queries]),
    segmentIdsKv: ints(p.segments?.kv, [...leading, p.keys]),
    cuSeqlensQ: ints(p.offsets?.q),
    cuSeqlensKv: ints(p.offsets?.kv),
    kvLengths: ints(p.kvLengths),
    kvStarts: ints(p.kvStarts),
  };
}

/** What the mods capture. */
export function tablesOf({ tables }, device) {
  const make = ({ values, shape, dtype }) => ft.tensor(values, { shape, dtype, device });
  return Object.fromEntries(Object.entries(tables).map(([name, table]) => [name, make(table)]));
}
