// The tiles that only large problems take. Float64 on the host would be too slow for these, so the
// float32 kernels, which the matrix holds to it, stand for the reference.
import assert from 'node:assert/strict';
import { inspect } from 'node:util';
import * as ft from 'flashtrace';
import { onGpu } from '../support/devices.mjs';

// prettier-ignore
const SIZES = {
  'two blocks share the keys': [
    { queries: 2040, keys: 2100, heads: 18, kvHeads: 18, dim: 128 },
    { queries: 1930, keys: 2050, heads: 18, kvHeads: 6, dim: 192, valueDim: 128 },
    { queries: 1990, keys: 2200, heads: 18, kvHeads: 18, dim: 256 },
    { queries: 4200, keys: 4200, heads: 12, kvHeads: 2, dim: 104, causal: true },
    { queries: 5000, keys: 4700, heads: 8, kvHeads: 4, dim: 256, causal: true },
    { queries: 5000, keys: 5000, heads: 8, kvHeads: 2, dim: 128, window: [2300, 40] },
  ],
  'heads of 65 to 96 dims have tiles of 128 or 192 queries': [
    { queries: 729, keys: 729, heads: 64, kvHeads: 64, dim: 72 },
    { queries: 250, keys: 1000, heads: 66, kvHeads: 33, dim: 80 },
    { queries: 4200, keys: 4200, heads: 12, kvHeads: 2, dim: 96, causal: true },
    { queries: 3000, keys: 3100, heads: 16, kvHeads: 16, dim: 80, valueDim: 48, window: [900, 70] },
    { queries: 1530, keys: 1300, heads: 33, kvHeads: 11, dim: 88, deterministic: true },
  ],
  'the keys end at the middle of a tile, or just after it': [64, 128].flatMap((dim) => [
    { queries: 1152, keys: 1216, heads: 66, kvHeads: 22, dim },
    { queries: 1152, keys: 1217, heads: 66, kvHeads: 22, dim },
    { queries: 2304, keys: 2304, heads: 33, kvHeads: 11, dim, causal: true },
    { queries: 2304, keys: 2305, heads: 33, kvHeads: 11, dim, causal: true },
  ]),
};

const largest = (x) => x.abs().max(-1);

onGpu('long rows', (device) => {
  for (const [kind, descriptions] of Object.entries(SIZES)) {
    descriptions.forEach((description, i) =>
      it(`${kind}: ${inspect(description, { breakLength: Infinity, compact: true })}`, () => {
        const { queries, keys, heads, kvHeads, dim, valueDim = dim, ...options } = description;
        const given = [
          [queries, heads, dim],
          [keys, kvHeads, dim],
          [keys, kvHeads, valueDim],
          [queries, heads, valueDim],
        ].map((shape) =>
          ft.randn([2, ...shape], { device, dtype: i % 2 ? 'float16' : 'bfloat16' }),
        );
        const resultsIn = (dtype) => {
          const [q, k, v, gradOutputs] = given.map((x) => x.to(dtype).detach());
          for (const x of [q, k, v]) x.requiresGrad = true;
          const out = ft.attention(q, k, v, options);
          const gradients = ft.grad(out, [q, k, v], { gradOutputs });
          return [out, ...gradients].map((x) => x.detach().to('float32'));
        };
        const [out, ...gradients] = resultsIn(given[0].dtype);
        const [exactOut, ...exactGradients] = resultsIn('float32');
        const isNear = largest(out.sub(exactOut)).le(largest(exactOut).mul(2 ** -6));
        assert.ok(isNear.all().item());
        // A row of a gradient can cancel to nothing, so its bound also has the size of its terms. Those
        // of dq follow the row's result, which is larger where the row sees few keys.
        exactGradients.forEach((exact, j) => {
          const terms = j === 0 ? largest(exactOut) : largest(exact).mean();
          const bound = largest(exact)
            .add(terms)
            .mul(2 ** -5);
          assert.ok(largest(gradients[j].sub(exact)).le(bound).all().item(), `d${'qkv'[j]}`);
        });
      }),
    );
  }
});
