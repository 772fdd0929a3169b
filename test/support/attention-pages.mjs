// Holds attention over a paged cache to the reference, which sees the same keys side by side.
import * as ft from 'flashtrace';
import { droppedIn, evaluate, checkerFor, onEachPath } from '../../selftest/attention.mjs';
import { problemOf } from '../../selftest/problems.mjs';
import { sequencesOf } from '../../selftest/reference.mjs';
import { modsInDouble } from './attention-duals.mjs';

/** k and v as pages in reverse order, and their table. What no sequence uses is NaN, or no page. */
export function inPages(p, args, pageSize) {
  const { device } = args.q;
  const ints = (values) => ft.tensor(values, { dtype: 'int32', device });
  const sequences = sequencesOf(p);
  const longest = p.offsets ? Math.max(...sequences.map(({ columns }) => columns)) : p.keys;
  const perSequence = Math.ceil(longest / pageSize);
  const count = sequences.length * perSequence;
  const rows = sequences.flatMap(({ entry, firstKey, columns }) =>
    Array.from({ length: perSequence * pageSize }, (_, key) =>
      key < columns ? entry * p.keys + firstKey + key : -1,
    ),
  );
  // The emulated CUDA addon has only the ops that need no NVRTC.
  const order = ft.tensor(rows, { dtype: 'int32' }).view([count, pageSize]).flip(0).to(device);
  const rowsOf = (all) =>
    ft.embedding(order.maximum(0), all.flatten(1)).view([count, pageSize, ...all.shape.slice(1)]);
  const [k, v] = [args.k, args.v].map((x) => {
    const byPosition = args.layout === 'bhsd' ? x.transpose(1, 2) : x;
    const all = byPosition.reshape([-1, p.kvHeads, x.shape.at(-1)]);
    const pages = ft.where(order.ge(0).view([count, pageSize, 1, 1]), rowsOf(all), NaN);
    return args.layout === 'bhsd' ? pages.transpose(1, 2).contiguous() : pages;
  });
  const table = sequences.map(({ columns }, s) =>
    Array.from({ length: perSequence }, (_, i) =>
      i * pageSize < columns ? count - 1 - s * perSequence - i : -7,
    ),
  );
  return { k, v, blockTable: ints(table) };
}

/** Unless sequences are packed, `pageSize` must divide the keys. */
export function verifyPaged({ pageSize, ...description }, dtype, device, paths) {
  const p = problemOf(description, dtype);
  const dropped = p.dropout
    ? droppedIn(evaluate({ ...p, mods: undefined }, 'cpu').sDmask)
    : undefined;
  if (p.mods) Object.assign(p, { tables: {}, modsInDouble: modsInDouble(p.mods, {}) });
  const check = checkerFor(p, dropped);
  const attend = (args) => {
    const { k, v, blockTable } = inPages(p, args, pageSize);
    const { layout, causal, window, softcap, alibiSlopes, sinks, bias, dropout, kvLengths } = args;
    const { out, lse } = ft.attentionWithLse(args.q, k, v, {
      ...{ layout, causal, window, softcap, alibiSlopes, sinks, bias, dropout, kvLengths },
      segmentIds: args.segmentIdsQ && { q: args.segmentIdsQ, kv: args.segmentIdsKv },
      cuSeqlens: args.cuSeqlensQ && {
        q: args.cuSeqlensQ,
        kv: kvLengths ? undefined : args.cuSeqlensKv,
      },
      blockTable,
      ...p.mods?.({}, ft.where),
    });
    return { out: layout === 'bhsd' ? out.transpose(1, 2) : out, lse };
  };
  onEachPath(device, (path) => check(evaluate(p, device, attend), path), paths);
}

const mods = () => ({
  scoreMod: (score, b, h, q, k) => score.add(k.sub(q).remainder(b.add(3))),
  maskMod: (b, h, q, k) => k.add(h).remainder(5).ne(0),
});

// prettier-ignore
export const PAGED_CASES = {
  'a window and sinks': { queries: 3, keys: 96, kvLengths: [96, 41], window: [30, 0], sinks: true, pageSize: 16 },
  'heads before positions': { queries: 20, keys: 90, kvLengths: [7, 88], layout: 'bhsd', causal: true, pageSize: 15 },
  'a bias and segments': { queries: 19, keys: 64, kvLengths: [64, 33], bias: [-1, -1], segments: 3, pageSize: 8 },
  dropout: { queries: 5, keys: 64, kvLengths: [50, 0], dropout: 0.3, pageSize: 32 },
  'packed queries': { packed: [[1, 0, 70, 1, 17], [90, 4, 131, 0, 17]], heads: 6, kvHeads: 2, causal: true, sinks: true, alibi: 'each', pageSize: 7 },
  'packed queries with lengths': { packed: [[2, 1], [40, 9]], kvLengths: [31, 9], softcap: 2, pageSize: 1 },
  'packed queries whose keys are split': { packed: [[1, 3], [1100, 300]], heads: 2, kvHeads: 1, pageSize: 64 },
  'long packed chunks': { packed: [[100, 60], [130, 60]], heads: 6, kvHeads: 1, dim: 16, causal: true, pageSize: 16 },
  'a long chunk': { queries: 150, keys: 416, kvLengths: [405, 150], heads: 2, kvHeads: 1, causal: true, pageSize: 32 },
  'a long chunk in a window, heads first': { queries: 70, keys: 480, kvLengths: [470, 0], dim: 136, window: [99, 0], layout: 'bhsd', sinks: true, pageSize: 48 },
  'pages longer than a tile': { batch: 1, queries: 40, keys: 768, kvLengths: [515], dim: 128, softcap: 4, pageSize: 256 },
  'a chunk over pages of one key': { queries: 33, keys: 300, kvLengths: [300, 77], dim: 32, alibi: 'shared', pageSize: 1 },
  'mods on few queries': { queries: 2, keys: 160, kvLengths: [160, 77], heads: 4, kvHeads: 2, mods, pageSize: 16 },
  'mods on many queries': { queries: 40, keys: 160, kvLengths: [131, 77], mods, causal: true, pageSize: 16 },
  'mods on packed queries': { packed: [[1, 40, 3], [140, 40, 9]], mods, pageSize: 16 },
};
