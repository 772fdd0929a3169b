// Times the float8 forward pass, and measures what it costs in accuracy.
import * as ft from 'flashtrace';
import { checkedError, plainAttention, sliceOf } from './plain.mjs';
import { medianMilliseconds } from './timing.mjs';

/** A rounding to e4m3 is off by 2.7% in the mean square. The weights get one, and q, k and v one each. */
const BOUNDS = { kernel: 0.03, total: 0.06 };

function quantised(x) {
  const descale = x.abs().max(3).max(1).div(448);
  const factors = descale.unsqueeze(1).unsqueeze(3);
  const narrow = x.div(factors).to('float8_e4m3');
  return { narrow, descale, meaning: narrow.to('float32').mul(factors) };
}

export function measureFloat8(w, device) {
  const inputs = [0, 1, 2].map(() => ft.randn([w.batch, w.length, w.heads, w.dim], { device }));
  const [q, k, v] = inputs.map(quantised);
  const options = { causal: w.causal, descale: { q: q.descale, k: k.descale, v: v.descale } };
  const forward = () => ft.attention(q.narrow, k.narrow, v.narrow, options);
  const errorAgainst = (tensors, bound) =>
    ft.scope(() => {
      const slices = tensors.map((x) => sliceOf(w, x));
      return checkedError(w.name, sliceOf(w, forward()), plainAttention(w, slices), bound);
    });
  const errors = {
    kernel: errorAgainst([q.meaning, k.meaning, v.meaning], BOUNDS.kernel),
    total: errorAgainst(inputs, BOUNDS.total),
  };
  return { times: { forward: medianMilliseconds(forward, device) }, errors };
}
