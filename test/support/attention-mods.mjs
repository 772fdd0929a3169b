// Holds attention with mods to the reference. A description's `mods(tables, where)` gives the options,
// and its `tables` say what they capture.
import * as ft from 'flashtrace';
import { verify } from '../../selftest/attention.mjs';
import { problemOf } from '../../selftest/problems.mjs';
import { seeded } from '../../selftest/random.mjs';
import { modsInDouble } from './attention-duals.mjs';

/** A float table is drawn at random, in float32 or, if `narrow`, in the problem's dtype. */
function withValues({ shape, values, narrow, gain = 1, ...rest }, dtype) {
  if (values) return { shape: shape ?? [values.length], values, dtype: 'int32', ...rest };
  const stored = narrow ? dtype : 'float32';
  const drawn = ft.scope(() => ft.randn(shape).mul(gain).to(stored).dataSync());
  return { shape, values: drawn, dtype: stored, ...rest };
}

function passesOf(p) {
  return ({ q, k, v, dOut, dLse, tables, ...args }) => {
    const leaf = (x) => Object.assign(x.detach(), { requiresGrad: true });
    const leaves = { dq: leaf(q), dk: leaf(k), dv: leaf(v) };
    if (args.bias && args.bias.dtype !== 'bool') args.bias = leaves.dBias = leaf(args.bias);
    if (args.sinks) args.sinks = leaves.dSinks = leaf(args.sinks);
    for (const [name, { learned }] of Object.entries(p.tables))
      if (learned) tables[name] = leaves[`d_${name}`] = leaf(tables[name]);

    const { segmentIdsQ, segmentIdsKv, cuSeqlensQ, cuSeqlensKv, ...options } = args;
    Object.assign(options, p.mods(tables, ft.where), {
      segmentIds: segmentIdsQ && { q: segmentIdsQ, kv: segmentIdsKv },
      cuSeqlens: cuSeqlensQ && { q: cuSeqlensQ, kv: cuSeqlensKv },
    });
    if (p.blockSize && options.maskMod) {
      const batch = p.offsets ? p.offsets.q.length - 1 : p.batch;
      const sizes = { batch, heads: p.heads, qLen: p.queries, kvLen: p.keys };
      const placing = { blockSize: p.blockSize, device: q.device };
      options.blockMask = ft.createBlockMask(options.maskMod, { ...sizes, ...placing });
      options.maskMod = undefined;
    }
    const { out, lse } = ft.attentionWithLse(leaves.dq, leaves.dk, leaves.dv, options);
    const grads = ft.grad(dLse ? [out, lse] : [out], Object.values(leaves), {
      gradOutputs: dLse ? [dOut, dLse] : [dOut],
    });
    const results = { out: out.detach(), lse: lse.detach() };
    Object.keys(leaves).forEach((name, i) => (results[name] = grads[i]));
    if (args.layout === 'bhsd')
      for (const name of ['out', 'dq', 'dk', 'dv']) results[name] = results[name].transpose(1, 2);
    return results;
  };
}

/** A GPU compiles for each path, so a case takes the fastest and, by its seed, one of the others. */
function pathsFor({ seed }, device) {
  const [fastest, ...others] = ft.attentionPaths(device);
  return others.length > 0 ? [fastest, others[seed % others.length]] : [fastest];
}

export function verifyMods({ tables = {}, ...description }, dtype, device) {
  const p = problemOf(description, dtype);
  p.tables = Object.fromEntries(
    Object.entries(tables).map(([name, table]) => [name, withValues(table, dtype)]),
  );
  p.modsInDouble = modsInDouble(p.mods, p.tables);
  verify(p, device, passesOf(p), pathsFor(p, device));
}

/** No random description is longer, or has more sequences or heads. */
const [LONGEST, MOST] = [300, 4];

/** Expressions over `at`, which holds the mod's arguments, its tables and `where`. */
function grammar({ int, pick, next }, tables) {
  const table = (name, spec) => ((tables[name] ??= spec), (at) => at[name]);
  const ids = (name, shape) => {
    const run = int(20, 120);
    const values = Array.from(
      { length: shape[0] * (shape[1] ?? 1) },
      (_, i) => ((i / run) % 3) | 0,
    );
    return table(name, { shape, values });
  };
  const floats = (name, shape) =>
    table(name, { shape, learned: next() < 0.7, narrow: next() < 0.5, gain: 0.5 });
  const of = (parts, build) => () => {
    const made = parts.map((part) => part());
    return (at) => build(at, ...made.map((part) => (typeof part === 'function' ? part(at) : part)));
  };
  const either =
    (...choices) =>
    () =>
      pick(choices)();
  const between = (low, high) => () => int(low, high);
  const gain = () => 0.25 + next();

  const position = either(
    of([], (at) => at.q),
    of([], (at) => at.k),
  );
  const comparison = either(
    of([between(-40, 40)], ({ q, k }, shift) => q.add(shift).ge(k)),
    of([between(0, 150)], ({ q, k }, size) => q.sub(k).abs().le(size)),
    of([between(2, 6)], ({ q, k }, stride) => k.sub(q).remainder(stride).ne(1)),
    of([between(8, 70)], ({ q, k }, size) => q.floorDiv(size).eq(k.floorDiv(size))),
    of([position, between(1, 60)], ({ h }, x, step) => x.lt(h.add(1).mul(step))),
    of([() => ids('ids', [LONGEST])], ({ q, k }, t) => t.at(q).eq(t.at(k))),
    of([() => ids('idsOfEach', [MOST, LONGEST])], ({ b, q, k }, t) => t.at(b, q).le(t.at(b, k))),
  );
  const mask = either(
    comparison,
    of([comparison, comparison], (_, x, y) => x.and(y)),
    of([comparison, comparison], (_, x, y) => x.or(y)),
    of([comparison, comparison, comparison], (_, x, y, z) => x.and(y.not()).or(z)),
  );
  const term = either(
    of([() => floats('scalar', [])], (_, t) => t),
    of([() => floats('byHead', [MOST, MOST])], ({ b, h }, t) => t.at(b, h)),
    of([() => floats('byPosition', [LONGEST]), position], (_, t, x) => t.at(x)),
    of([() => floats('byDistance', [MOST, 41])], ({ h, q, k }, t) =>
      t.at(h, q.sub(k).clamp(-20, 20).add(20)),
    ),
    of([() => floats('byId', [3]), () => ids('ids', [LONGEST]), position], (_, t, i, x) =>
      t.at(i.at(x)),
    ),
    of([gain], ({ q, k }, g) => q.sub(k).abs().add(1).log().mul(-g)),
    of([position], (_, x) => x.remainder(7).to('float32').sin()),
  );
  const score = (depth) =>
    depth === 0
      ? of([], (at) => at.score)
      : either(
          of([score(depth - 1), term], (_, s, t) => s.add(t)),
          of([score(depth - 1), term], (_, s, t) => s.mul(t.sigmoid().add(0.5))),
          of([score(depth - 1), term], (_, s, t) => s.sub(t).tanh().mul(3)),
          of([score(depth - 1), gain], (_, s, g) =>
            s
              .mul(s)
              .add(1)
              .sqrt()
              .div(g + 1),
          ),
          of([comparison, score(depth - 1), term], ({ where }, c, s, t) =>
            where(c, s, s.neg().add(t)),
          ),
        );
  const hiding = of([comparison, score(1)], ({ where }, c, s) => where(c, s, -Infinity));
  return { mask, score: either(score(1), score(2), score(2), hiding) };
}

/** Random mods, among random other options. */
export function randomModded(seed) {
  const random = seeded(seed);
  const { int, pick, next } = random;
  const sometimes = (...values) => (next() < 0.25 ? pick(values) : undefined);
  const tables = {};
  const rules = grammar(random, tables);
  const kind = seed % 4;
  const [mask, score] = [kind !== 0 && rules.mask(), kind !== 1 && rules.score()];
  const mods = (captured, where) => ({
    maskMod: mask ? (b, h, q, k) => mask({ ...captured, b, h, q, k }) : undefined,
    scoreMod: score
      ? (s, b, h, q, k) => score({ ...captured, where, score: s, b, h, q, k })
      : undefined,
  });

  const [heads, kvHeads] = pick([
    [1, 1],
    [2, 2],
    [2, 1],
  ]);
  const lengths = (count, most) => Array.from({ length: count }, () => int(0, most));
  const sizes =
    next() < 0.3
      ? { packed: [lengths(2, 140), lengths(2, 140)] }
      : {
          layout: pick(['bshd', 'bhsd']),
          batch: int(1, 3),
          queries: int(1, 160),
          keys: int(1, LONGEST),
        };
  const room = sizes.packed?.[1] ?? Array(sizes.batch).fill(sizes.keys);
  return {
    ...{ seed, mods, tables, heads, kvHeads, ...sizes },
    dim: pick([8, 20, 64, 72, 136]),
    blockSize: sometimes(16, [48, 100], 256),
    kvLengths: sometimes(room.map((length) => int(0, length + 1))),
    causal: sometimes(true, 'top-left'),
    window: sometimes([70, 20]),
    scale: sometimes(-0.1, 0.2),
    softcap: sometimes(1.5, 30),
    alibi: sometimes('shared', 'each'),
    bias: sometimes([-1], [-1, 1, -1, -1], []),
    biasDtype: pick(['bool', 'float32']),
    sinks: sometimes(true),
    segments: sometimes(2, 'mixed'),
    dropout: sometimes(0.17),
    dLse: sometimes(true),
  };
}
