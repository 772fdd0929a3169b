// The attention matrix at the sizes that an emulator can afford.
import { inspect } from 'node:util';
import * as ft from 'flashtrace';
import { verify } from '../../selftest/attention.mjs';
import { FLOATS, problemOf } from '../../selftest/problems.mjs';
import { PAGED_CASES, verifyPaged } from '../support/attention-pages.mjs';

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

// prettier-ignore
const EDGES = [
  // Large scores, for the plain variant, the general one and decoding.
  { queries: 20, keys: 70, logits: 1e9, sinks: true },
  { queries: 20, keys: 70, logits: 0, padding: -1e30 },
  { queries: 2, keys: 270, logits: 1e9 },
  // So few jobs that they are split: by keys, and by query heads.
  { queries: 17, keys: 1100, logits: 1e9, sinks: true },
  { packed: [[17], [1300]], kvLengths: [100] },
  { queries: 70, keys: 20, heads: 4, kvLengths: [13], causal: 'top-left' },
];

/** With several paths, the cases take them in turn, so that each shape and dtype meets each. */
export function describeSmallMatrix(device) {
  const paths = ft.attentionPaths(device).filter((path) => path !== 'sm90');
  for (const [turn, dtype] of FLOATS.entries()) {
    describe(`attention on the emulated '${device}', ${dtype}`, () => {
      const check = (given, number) => {
        const description = { batch: 1, heads: 1, kvHeads: 1, ...given };
        const path = paths[(turn + number) % paths.length];
        it(`${path}: ${inspect(description, { breakLength: Infinity, compact: true })}`, () =>
          verify(problemOf(description, dtype), device, undefined, [path]));
      };
      SHAPES.forEach((shape, i) => {
        OPTIONS.forEach((options, j) => check({ ...shape, ...options(shape) }, i + j));
      });
      EDGES.forEach(check);
      Object.entries(PAGED_CASES).forEach(([name, description], i) => {
        // Only the emulated AMD addon compiles mods.
        if (i % FLOATS.length !== turn || (description.mods && device !== 'hip')) return;
        const path = paths[i % paths.length];
        it(`${path}: pages, with ${name}`, () => verifyPaged(description, dtype, device, [path]));
      });
    });
  }
}
