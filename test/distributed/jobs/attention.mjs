// Attention with random options on random splits, against the same call on whole tensors. Every rank checks.
import * as ft from 'flashtrace';
import { seeded } from '../../../selftest/random.mjs';
import { assertClose } from '../../support/ranks.mjs';

/** Each makes some options from the sizes. `learned` makes a leaf, and `split` shards by batch and position. */
const OPTIONS = {
  causal: ({ random }) => ({ causal: random.pick([true, 'top-left']) }),
  window: ({ random }) => ({ window: [random.int(-1, 9), random.int(-1, 4)] }),
  softcap: () => ({ softcap: 1.5 }),
  alibi: ({ batch, heads }) => ({ alibiSlopes: ft.rand([batch, heads]) }),
  bias: ({ heads, queries, keys, learned }) => ({ bias: learned([heads, queries, keys]) }),
  sinks: ({ heads, learned }) => ({ sinks: learned([heads]) }),
  segments({ batch, queries, keys, split }) {
    const [q, kv] = [queries, keys].map((length) => split(ft.randint(0, 2, [batch, length])));
    return { segmentIds: { q, kv } };
  },
  scoreMod({ batch, heads, queries, keys, learned, split }) {
    const [slopes, table] = [split(learned([batch, keys])), learned([heads, queries])];
    return {
      scoreMod: (s, b, h, q, k) => s.mul(slopes.at(b, k)).add(table.at(h, q).mul(k).div(9)),
    };
  },
  maskMod({ random, batch, heads, queries, keys, split }) {
    const documents = split(ft.rand([batch, keys]).lt(0.2).cumsum(1));
    const maskMod = (b, h, q, k) => documents.at(b, k).add(h).add(q).remainder(3).ne(0);
    const sizes = { batch, heads, qLen: queries, kvLen: keys, blockSize: 2 };
    return random.next() < 0.5 ? { maskMod } : { blockMask: ft.createBlockMask(maskMod, sizes) };
  },
};

/** The results and gradients of a round. With no mesh, nothing is split. */
function outcomeOf(round, mesh, spec) {
  const random = seeded(round + 1);
  ft.manualSeed(round);
  const ways = [spec[1] ?? []].flat().reduce((count, axis) => count * (axis === 'all' ? 3 : 2), 1);
  const [queries, other] = [0, 1].map(() => ways * random.int(1, 6));
  const keys = random.pick([queries, queries, other]);
  const [batch, heads, kvHeads] = [2, 4, random.pick([1, 1, 2, 4])];
  const layout = random.pick(['bshd', 'bhsd']);
  const leaves = [];
  const learned = (shape) => leaves[leaves.push(ft.randn(shape, { requiresGrad: true })) - 1];
  // A lone key head stays whole.
  const specFor = ({ shape }) => shape.map((size, dim) => (size > 1 && spec[dim]) || null);
  const split = (x) => (mesh ? ft.markSharding(x, mesh, specFor(x)) : x);
  const inputs = [
    [batch, queries, heads, 4],
    [batch, keys, kvHeads, 4],
    [batch, keys, kvHeads, 6],
  ].map((shape) => split(learned(shape)).transpose(1, layout.indexOf('s')));
  const names = Object.keys(OPTIONS).filter(() => random.next() < 0.35);
  const sizes = { random, batch, heads, queries, keys, learned, split };
  const options = Object.assign({ layout }, ...names.map((name) => OPTIONS[name](sizes)));

  const attend = (...qkv) => ft.attentionWithLse(...qkv, options);
  const call = [attend, ft.compile(attend), (...qkv) => ft.checkpoint(attend, ...qkv)][round % 3];
  const { out, lse } = call(...inputs);
  const gradOutputs = [out, lse].map(({ shape }) => ft.randn(shape));
  const results = [out, lse, ...ft.grad([out, lse], leaves, { gradOutputs })];
  return {
    what: `round ${round}, ${names} on ${inputs}`,
    values: results.map((x) => x.dataSync()),
  };
}

/** What the random rounds do not reach. Each is the dim that is split, and a function of q, k and v. */
const CASES = {
  'a ring at large scores': [1, (...qkv) => ft.attention(...qkv, { bias: ft.full([1], -1e9) })],
  'flexAttention in a ring': [
    1,
    (...qkv) =>
      ft.flexAttention(...qkv.map((x) => x.transpose(1, 2)), {
        scoreMod: (score, b, h, q, k) => score.sub(q.sub(k).abs().mul(h).div(9)),
      }),
  ],
  'packed sequences with a mask, by heads': [
    2,
    (...qkv) => {
      const ends = ft.tensor([0, 5, 12], { dtype: 'int32' });
      return ft.attention(...qkv.map((x) => x.squeeze(0)), {
        ...{ layout: 'thd', cuSeqlens: { q: ends, kv: ends } },
        maskMod: (b, h, q, k) => b.add(h).add(q).add(k).remainder(5).ne(0),
      });
    },
  ],
};

/** The result and the gradients of `attend`, with `dim` split over `axes` if there is a mesh. */
function resultsOf(attend, dim, mesh, axes) {
  ft.manualSeed(1);
  const shape = [1, 12, dim === 2 ? 12 : 5, 8];
  const leaves = [0, 1, 2].map(() => ft.randn(shape, { requiresGrad: true }));
  const spec = shape.map((_, at) => (at === dim ? axes : null));
  const out = attend(...leaves.map((x) => (mesh ? ft.markSharding(x, mesh, spec) : x)));
  const gradOutputs = ft.randn(out.shape);
  return [out, ...ft.grad(out, leaves, { gradOutputs })].flatMap((x) => [...x.dataSync()]);
}

/** The errors of one process and of a ring, under autocast. */
function errorsInBfloat16(mesh, axes) {
  const attend = (...qkv) => ft.attention(...qkv, { causal: true });
  const lowered = (...qkv) => ft.autocast('bfloat16', () => attend(...qkv));
  const exact = resultsOf(attend, 1);
  return [undefined, mesh].map((each) =>
    Math.hypot(...resultsOf(lowered, 1, each, axes).map((value, i) => value - exact[i])),
  );
}

/** The launches and sends of a causal ring. */
function causalRing(mesh, axes) {
  const q = ft.markSharding(ft.zeros([1, 24, 1, 4]), mesh, [null, axes, null, null]);
  const attend = ft.explain((x) => ft.attention(x, x, x, { causal: true }));
  return attend(q).opsPerGraph[0].filter((op) => /^(attentionForward|sendRecv)$/.test(op));
}

export function agreeWithWhole(rounds) {
  const { size } = ft.distributed.init({ device: 'cpu' });
  const [mesh, axes] =
    size === 3 ? [ft.mesh({ all: 3 }), 'all'] : [ft.mesh({ a: 2, b: 2 }), ['b', 'a']];
  const grid = [
    ['a', 'b'],
    [null, 'a', 'b'],
    ['b', null, 'a'],
    [null, axes],
  ];
  const specs = size === 3 ? [[null, axes]] : grid;
  for (let round = 0; round < rounds; round++) {
    const spec = specs[round % specs.length];
    const expected = outcomeOf(round, undefined, spec).values;
    const { what, values } = outcomeOf(round, mesh, spec);
    values.forEach((result, i) => assertClose(result, expected[i], `result ${i} of ${what}`));
  }
  for (const [name, [dim, attend]] of Object.entries(CASES))
    assertClose(resultsOf(attend, dim, mesh, axes), resultsOf(attend, dim), name);
  return { ops: causalRing(mesh, axes), errors: errorsInBfloat16(mesh, axes) };
}
