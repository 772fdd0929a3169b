// Builds an attention problem from a short description, runs it, and holds it to the reference.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { reference, rounder, sDmaskShape, sequencesOf, ulp } from './reference.mjs';

export const FLOATS = ['float32', 'float16', 'bfloat16'];

/** Calls `visit` with each of the device's paths forced in turn. */
export function onEachPath(device, visit, paths = ft.attentionPaths(device)) {
  try {
    for (const path of paths) {
      if (path !== 'cpu') ft.setAttentionPath(path);
      ft.scope(() => void visit(path));
    }
  } finally {
    ft.setAttentionPath('auto');
  }
}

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

/** Forward and backward through autograd, with the results in the reference's order. */
function bothPasses({ dOut, dLse, ...args }, [maxSeqlenQ, maxSeqlenK]) {
  const leaves = { q: 'dq', k: 'dk', v: 'dv', bias: 'dBias', sinks: 'dSinks' };
  const names = Object.keys(leaves).filter((name) => args[name] && args[name].dtype !== 'bool');
  for (const name of names) args[name] = Object.assign(args[name].detach(), { requiresGrad: true });
  const [out, lse, rngState, sDmask, lseResidual] = ft.ops.attentionForward({
    ...args,
    returnSDmask: true,
    maxSeqlenQ,
    maxSeqlenK,
  });
  const grads = ft.grad(
    dLse ? [out, lse] : [out],
    names.map((name) => args[name]),
    { gradOutputs: dLse ? [dOut, dLse] : [dOut] },
  );
  const [, , , softmaxD] = ft.noGrad(() =>
    ft.ops.attentionBackward({ ...args, dOut, dLse, out, lse, lseResidual, rngState }),
  );
  const results = {
    out,
    lse,
    sDmask,
    softmaxD,
    ...Object.fromEntries(names.map((name, i) => [leaves[name], grads[i]])),
  };
  if (args.layout === 'bhsd')
    for (const name of ['out', 'dq', 'dk', 'dv']) results[name] = results[name].transpose(1, 2);
  return Object.fromEntries(
    Object.entries(results).map(([name, tensor]) => [name, tensor.detach()]),
  );
}

/** What the mods capture. */
function tablesOf({ tables }, device) {
  const make = ({ values, shape, dtype }) => ft.tensor(values, { shape, dtype, device });
  return Object.fromEntries(Object.entries(tables).map(([name, table]) => [name, make(table)]));
}

export function evaluate(p, device, fn = bothPasses) {
  return ft.scope(() => {
    const args = tensorsOf(p, device);
    if (p.tables) args.tables = tablesOf(p, device);
    ft.manualSeed(p.seed);
    return Object.fromEntries(
      Object.entries(fn(args, sDmaskShape(p).slice(2))).map(([name, tensor]) => [
        name,
        tensor.dataSync(),
      ]),
    );
  });
}

export function droppedIn(sDmask) {
  return new Uint8Array(new Uint32Array(sDmask.buffer).map((bits) => bits >>> 31));
}

function largestError(actual, exact) {
  assert.equal(actual.length, exact.length);
  let most = 0;
  for (let i = 0; i < exact.length; i++)
    if (actual[i] !== exact[i]) most = Math.max(most, Math.abs(actual[i] - exact[i]));
  return most;
}

/** The float64 results, and the check: twice plain attention's error, plus 2 ulp (16 in float32) of the terms. */
export function checkerFor(p, dropped) {
  const [exact, plain] = [reference(p, { dropped }), reference(p, { dropped, dtype: p.dtype })];
  return (results, label) => {
    for (const [name, values] of Object.entries(results)) {
      const dtype = ['lse', 'sDmask'].includes(name)
        ? 'float32'
        : name === 'dBias' && p.dtype === 'float32'
          ? p.biasDtype
          : p.dtype;
      const slack = Math.max(
        ...[dtype, name === 'dBias' ? p.biasDtype : dtype].map(
          (type) => (type === 'float32' ? 16 : 2) * ulp(type, exact.sizes[name]),
        ),
      );
      const bound = 2 * largestError(plain[name], exact[name]) + slack;
      const error = largestError(name === 'sDmask' ? values.map(Math.abs) : values, exact[name]);
      assert.ok(error <= bound, `${label}: ${name} is off by ${error}, and the bound is ${bound}`);
    }
  };
}

function deterministically(fn) {
  ft.setDeterministic(true);
  try {
    return fn();
  } finally {
    ft.setDeterministic(false);
  }
}

function assertSameBits(a, b, label) {
  for (const name in a)
    assert.ok(
      Buffer.from(a[name].buffer).equals(Buffer.from(b[name].buffer)),
      `${label}: ${name} differs`,
    );
}

/**
 * On each of the device's paths: eager, and deterministic eager, are within the bound; compiled has
 * the latter's bits; and dropout takes what it takes on the CPU.
 */
export function verify(p, device, passes = bothPasses, paths = undefined) {
  const dropped = p.dropout
    ? droppedIn(evaluate({ ...p, tables: undefined }, 'cpu').sDmask)
    : undefined;
  const checkResults = checkerFor(p, dropped);
  const check = (path) => {
    const eager = evaluate(p, device, passes);
    checkResults(eager, path);
    if (dropped && eager.sDmask)
      assert.deepEqual(
        droppedIn(eager.sDmask),
        dropped,
        `${path}: the dropout mask differs from the CPU's`,
      );
    deterministically(() => {
      const repeatable = evaluate(p, device, passes);
      checkResults(repeatable, `${path}, deterministic`);
      assertSameBits(
        repeatable,
        evaluate(p, device, ft.compile(passes, { fullgraph: true })),
        `${path}, compiled`,
      );
    });
  };
  onEachPath(device, check, paths);
}
