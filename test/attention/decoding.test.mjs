// The ways in which a GPU shares out a decoding step, against float64.
import { inspect } from 'node:util';
import { verifyPaged } from '../support/attention-pages.mjs';
import { decodesManyHeads } from '../support/decoding.mjs';
import { onGpu } from '../support/devices.mjs';

onGpu('decoding a large batch', (device) => decodesManyHeads(device, 130));

onGpu('decoding a small batch, whose keys are split', (device) => {
  // prettier-ignore
  const CASES = [
    { batch: 1, keys: 4000, heads: 4, kvHeads: 1, dim: 80 },
    { batch: 2, keys: 2400, heads: 2, kvHeads: 2, dim: 192, valueDim: 128, kvLengths: [2399, 300] },
    // More rows than one warp's, which a second kernel merges from few splits, or from many.
    { batch: 6, keys: 800, heads: 71, kvHeads: 1, dim: 64, kvLengths: [800, 0, 1, 129, 640, 500] },
    { batch: 3, keys: 800, queries: 4, heads: 24, kvHeads: 2, dim: 128, valueDim: 40, causal: true },
    { batch: 1, keys: 8000, heads: 80, kvHeads: 1, dim: 32, sinks: true },
  ];

  CASES.forEach((description, i) =>
    it(inspect(description, { breakLength: Infinity, compact: true }), () => {
      const dtype = i % 2 ? 'float16' : 'bfloat16';
      verifyPaged({ queries: 1, pageSize: 16, ...description }, dtype, device);
    }),
  );
});
