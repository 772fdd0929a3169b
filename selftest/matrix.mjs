// The test matrix for one dtype. `verify` adds {eager, compiled} and each path of the device.
// This folder ships with the package, for `flashtrace test`, so it may import no dev dependency.
import { inspect } from 'node:util';
import { verify } from './attention.mjs';
import { ARRANGEMENT_NAMES, FLOATS, problemOf } from './problems.mjs';
import { seeded } from './random.mjs';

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

const BIAS_SHAPES = [[-1], [-1, -1], [-1, 1, -1], [-1, 1, 1, -1], [-1, -1, -1, -1], [-1, 1], []];

/** A description with every option drawn at random. Half of its sizes are at the edge of a tile. */
function randomCombination({ int, pick }) {
  const oneOf = (...values) => pick(values);
  const sometimes = (value) => oneOf(value, undefined);
  const length = () => oneOf(int(1, 151), oneOf(0, 1, 63, 64, 65, 128, 129));
  const headDim = () => oneOf(int(1, 257), oneOf(8, 16, 32, 64, 128));
  const side = () => oneOf(-1, 0, 1, 20, 70, 1000);

  const [batch, layout] = [int(1, 4), oneOf('bshd', 'bhsd', 'thd')];
  const [queries, keys] = [0, 1].map(() => Array.from({ length: batch }, length));
  const isPacked = layout === 'thd';
  const [heads, kvHeads] = oneOf([1, 1], [2, 2], [3, 1], [4, 2]);
  return {
    seed: int(0, 2 ** 31),
    ...(isPacked
      ? { packed: [queries, keys] }
      : { layout, batch, queries: queries[0], keys: keys[0] }),
    kvLengths: sometimes(keys.map((own) => int(0, (isPacked ? own : keys[0]) + 1))),
    heads,
    kvHeads,
    dim: headDim(),
    valueDim: sometimes(headDim()),
    arrangement: pick(ARRANGEMENT_NAMES),
    causal: oneOf(false, true, 'top-left'),
    window: sometimes([side(), side()]),
    scale: sometimes(oneOf(0.125, -0.1, 0, 0.3)),
    softcap: sometimes(oneOf(1.5, 30)),
    alibi: sometimes(oneOf('shared', 'each')),
    bias: sometimes(pick(BIAS_SHAPES)),
    biasDtype: oneOf('bool', ...FLOATS),
    sinks: oneOf(false, true),
    segments: sometimes(oneOf(1, 2, 5, 'mixed')),
    dropout: oneOf(0, 0.17),
    dLse: oneOf(false, true),
  };
}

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
      const random = seeded(FLOATS.indexOf(dtype));
      for (let run = 0; run < runs; run++) {
        const { title, check } = caseOf(randomCombination(random));
        try {
          check(device);
        } catch (cause) {
          throw new Error(`${title}\n${cause}`, { cause });
        }
      }
    },
  };
}
