// The attention matrix at the sizes that an emulator can afford.
import { inspect } from 'node:util';
import * as ft from 'flashtrace';
import { FLOATS, problemOf, verify } from '../support/attention-cases.mjs';

// Each padded head dim, with more than one tile each way and the last ones partly full.
const SHAPES = [
  { dim: 59, queries: 70, keys: 131 },
  { dim: 128, valueDim: 72, queries: 67, keys: 70 },
  { dim: 256, queries: 65, keys: 35 },
];

// prettier-ignore
const OPTIONS = [
  () => ({ causal: true }),
  ({ queries, keys }) => ({ packed: [[queries, 0, 1, 5], [keys, 9, 0, 18]], window: [37, 5] }),
  () => ({ heads: 2, causal: 'top-left', dropout: 0.17, segments: 3, dLse: true }),
  () => ({ softcap: 1.5, alibi: 'each', bias: [-1, -1], sinks: true, arrangement: 'misaligned' }),
  // The two ways to decode: warps share out the keys, or the rows.
  () => ({ queries: 2, keys: 270, heads: 2, causal: true, sinks: true }),
  () => ({ queries: 9, keys: 270, heads: 2, kvLengths: [150], softcap: 30, alibi: 'shared' }),
];

/** With several paths, the cases take them in turn, so that each shape and dtype meets each. */
export function describeSmallMatrix(device) {
  const paths = ft.attentionPaths(device).filter((path) => path !== 'sm90');
  for (const [turn, dtype] of FLOATS.entries()) {
    describe(`attention on the emulated '${device}', ${dtype}`, () => {
      SHAPES.forEach((shape, i) => {
        OPTIONS.forEach((options, j) => {
          const description = { batch: 1, heads: 1, kvHeads: 1, ...shape, ...options(shape) };
          const path = paths[(turn + i + j) % paths.length];
          it(`${path}: ${inspect(description, { breakLength: Infinity, compact: true })}`, () =>
            verify(problemOf(description, dtype), device, undefined, [path]));
        });
      });
    });
  }
}
