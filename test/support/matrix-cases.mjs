// The test matrix for one dtype. `verify` adds {eager, compiled} and each path of the device.
// `flashtrace test` runs it too, so all that it imports must be among the package's files.
import { inspect } from 'node:util';
import fc from 'fast-check';
import { ARRANGEMENT_NAMES, FLOATS, problemOf, verify } from './attention-cases.mjs';

const MASKS = [
  {},
  { causal: true },
  { causal: 'top-left' },
  { window: [37, 5] },
  { causal: true, segments: 3 },
];

// Head dims, each with lengths that straddle its kernels' tiles.
const SHAPES = [
  { dim: 64, queries: 197, keys: 131, batch: 1 },
  { dim: 128, queries: 129, keys: 140, batch: 1 },
  { dim: 256, queries: 67, keys: 131, batch: 1 },
  { dim: 59, queries: 17, keys: 70 },
  { dim: 192, valueDim: 128, queries: 65, keys: 33 },
];

// Scores so large that one float cannot hold a row's log-sum-exp. Few queries take the decoding kernels.
const LARGE_SCORES = [
  ...[-1e4, -1e9, -1e30].flatMap((padding) => [{ padding }, { padding, logits: 0, dLse: true }]),
  ...[300, 1e6, 1e9].map((logits) => ({ logits })),
  { logits: 1e9, dim: 128, causal: true, dropout: 0.17 },
  { logits: 1e9, dim: 256, scale: -0.07, sinks: true },
  { logits: 1e9, queries: 5, keys: 600 },
  {
    logits: 1e9,
    packed: [
      [20, 30],
      [140, 9],
    ],
  },
];

function packedLike({ queries, keys, ...rest }) {
  return {
    ...rest,
    packed: [
      [queries, 0, 1, 19],
      [keys, 9, 0, 66],
    ],
  };
}

const sometimes = (arbitrary) => fc.option(arbitrary, { nil: undefined, freq: 2 });
const length = fc.oneof(
  fc.integer({ min: 1, max: 150 }),
  fc.constantFrom(0, 1, 63, 64, 65, 128, 129),
);
const dims = fc.oneof(fc.integer({ min: 1, max: 256 }), fc.constantFrom(8, 16, 32, 64, 128));
const side = fc.constantFrom(-1, 0, 1, 20, 70, 1000);

const COMBINATIONS = fc
  .record({
    seed: fc.nat(),
    lengths: fc.array(fc.tuple(length, length, fc.nat(100)), {
      minLength: 1,
      maxLength: 3,
      size: 'max',
    }),
    packing: fc.constantFrom('bshd', 'bhsd', 'thd'),
    shortened: fc.boolean(),
    grouping: fc.constantFrom([1, 1], [2, 2], [3, 1], [4, 2]),
    dim: dims,
    valueDim: sometimes(dims),
    arrangement: fc.constantFrom(...ARRANGEMENT_NAMES),
    causal: fc.constantFrom(false, true, 'top-left'),
    window: sometimes(fc.tuple(side, side)),
    scale: sometimes(fc.constantFrom(0.125, -0.1, 0, 0.3)),
    softcap: sometimes(fc.constantFrom(1.5, 30)),
    alibi: sometimes(fc.constantFrom('shared', 'each')),
    bias: sometimes(
      fc.constantFrom([-1], [-1, -1], [-1, 1, -1], [-1, 1, 1, -1], [-1, -1, -1, -1], [-1, 1], []),
    ),
    biasDtype: fc.constantFrom('bool', ...FLOATS),
    sinks: fc.boolean(),
    segments: sometimes(fc.constantFrom(1, 2, 5, 'mixed')),
    dropout: fc.constantFrom(0, 0.17),
    dLse: fc.boolean(),
  })
  .map(({ lengths, packing, shortened, grouping: [heads, kvHeads], ...rest }) => {
    const [[queries, keys]] = lengths;
    const sizes =
      packing === 'thd'
        ? { packed: [0, 1].map((i) => lengths.map((pair) => pair[i])) }
        : { layout: packing, batch: lengths.length, queries, keys };
    const kvLengths = shortened
      ? lengths.map(([, own, percent]) =>
          Math.round(((packing === 'thd' ? own : keys) * percent) / 100),
        )
      : undefined;
    return { ...rest, ...sizes, heads, kvHeads, kvLengths };
  });

/** FLASHTRACE_MATRIX_RUNS sets how many random combinations are tried. */
const RUNS = Number(process.env.FLASHTRACE_MATRIX_RUNS ?? 40);

export function* matrixCases(dtype, runs = RUNS) {
  const verifyOn = (device, description) => verify(problemOf(description, dtype), device);
  const caseOf = (description) => ({
    title: inspect(description, { breakLength: Infinity, compact: true }),
    check: (device) => verifyOn(device, description),
  });
  for (const shape of SHAPES) {
    for (const sizes of [shape, packedLike(shape)]) {
      for (const mask of MASKS) {
        for (const dropout of [0, 0.17]) yield caseOf({ ...sizes, kvHeads: 1, ...mask, dropout });
      }
    }
  }
  for (const scores of LARGE_SCORES)
    yield caseOf({ batch: 1, heads: 1, queries: 70, keys: 150, ...scores });

  yield {
    title: 'holds for random combinations of every option',
    check(device) {
      const property = fc.property(COMBINATIONS, (description) => verifyOn(device, description));
      fc.assert(property, { seed: FLOATS.indexOf(dtype), numRuns: runs, endOnFailure: true });
    },
  };
}
