// Problems with far too few jobs for any GPU, whose passes are therefore cut into parts.
import { inspect } from 'node:util';
import { verify } from '../../selftest/attention.mjs';
import { FLOATS, problemOf } from '../../selftest/problems.mjs';
import { verifyMods } from '../support/attention-mods.mjs';
import { onGpu } from '../support/devices.mjs';

const FEW_QUERIES = { batch: 2, heads: 1, queries: 20, keys: 2500 };
const FEW_KEY_HEADS = { batch: 1, heads: 6, kvHeads: 1, queries: 270, keys: 70 };

// prettier-ignore
const CASES = [
  { ...FEW_QUERIES, heads: 2, kvHeads: 1, causal: true },
  { ...FEW_QUERIES, dim: 128, valueDim: 72, dropout: 0.17 },
  { ...FEW_QUERIES, dim: 256, batch: 1, sinks: true, dLse: true, layout: 'bhsd' },
  { ...FEW_QUERIES, logits: 1e9, sinks: true },
  { ...FEW_QUERIES, logits: 0, padding: -1e9 },
  // Some shares have no keys, or only hidden ones.
  { ...FEW_QUERIES, kvLengths: [130, 0], softcap: 5 },
  { ...FEW_QUERIES, segments: 'mixed', bias: [-1], biasDtype: 'bool' },
  { heads: 1, packed: [[20, 0, 7], [5000, 9, 140]], sinks: true },

  { ...FEW_KEY_HEADS, causal: 'top-left' },
  { ...FEW_KEY_HEADS, batch: 2, kvHeads: 2, dim: 128, valueDim: 40, dropout: 0.17 },
  { ...FEW_KEY_HEADS, heads: 3, dim: 256, arrangement: 'misaligned' },
  { ...FEW_KEY_HEADS, kvLengths: [50], alibi: 'shared', bias: [-1, 1, -1] },
  { heads: 4, kvHeads: 1, packed: [[400, 0, 300], [70, 9, 20]] },
];

onGpu('attention with few jobs', (device) => {
  for (const dtype of FLOATS) {
    for (const description of CASES) {
      const title = inspect(description, { breakLength: Infinity, compact: true });
      it(`${title}, in ${dtype}`, () => verify(problemOf(description, dtype), device));
    }
  }

  for (const [title, sizes] of Object.entries({ keys: FEW_QUERIES, heads: FEW_KEY_HEADS })) {
    it(`shares out the ${title} under mods that differ by head`, () => {
      const tables = { byHead: { shape: [6], gain: 0.3, learned: true } };
      const mods = ({ byHead }) => ({
        scoreMod: (score, b, h) => score.mul(byHead.at(h)),
        maskMod: (b, h, q, k) => q.add(k).floorDiv(200).add(h).remainder(3).ne(1),
      });
      verifyMods({ ...sizes, seed: 0, mods, tables }, 'bfloat16', device);
    });
  }
});
