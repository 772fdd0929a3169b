// Times one workload on our kernels, after checking what they compute.
import * as ft from 'flashtrace';
import { applyMods, measureDocuments, modOptions } from './mods.mjs';
import { medianMilliseconds } from './timing.mjs';

function optionsOf(w, device) {
  const options = {
    causal: w.causal,
    dropout: w.dropout,
    softcap: w.softcap,
    window: w.window && [w.window, 0],
  };
  if (w.segmentLength) {
    const ids = ft
      .arange(w.length, { device })
      .floorDiv(w.segmentLength)
      .expand([w.batch, w.length])
      .contiguous();
    options.segmentIds = { q: ids, kv: ids };
  }
  if (w.lengths) {
    const offsets = ft.tensor([0, ...w.lengths], { dtype: 'int32', device }).cumsum(0);
    Object.assign(options, { layout: 'thd', cuSeqlens: { q: offsets, kv: offsets } });
  }
  return w.mod ? modOptions(w, device) : options;
}

/** Plain float32 attention over one sequence and one group of heads, with its gradients. */
function plainSlice(w, [q, k, v, dOut], options) {
  const leaves = [q, k, v].map((x) =>
    Object.assign(x.to('float32').detach(), { requiresGrad: true }),
  );
  const [queries, keys, values] = leaves.map((x) => x.transpose(0, 1));
  let scores = queries.matmul(keys.transpose(1, 2)).mul(w.dim ** -0.5);
  if (w.softcap) scores = scores.div(w.softcap).tanh().mul(w.softcap);
  if (w.causal) {
    const key = ft.arange(k.shape[0], { device: q.device });
    const query = key.unsqueeze(1);
    const [window, segment] = [w.window ?? w.length, w.segmentLength ?? w.length];
    const visible = key
      .le(query)
      .and(query.sub(key).le(window))
      .and(key.floorDiv(segment).eq(query.floorDiv(segment)));
    scores = ft.where(visible, scores, -Infinity);
  }
  if (w.mod) scores = applyMods(options, scores);
  const out = scores.softmax().matmul(values).transpose(0, 1);
  return [out, ...ft.grad(out, leaves, { gradOutputs: dOut })];
}

function check(w, tensors, results, options) {
  const slice = (x) => {
    const rows = w.lengths ? x.narrow(0, w.lengths[0], w.lengths[1]) : x.select(0, -1);
    return rows.narrow(1, 0, rows.shape[1] / w.kvHeads).detach();
  };
  const expected = plainSlice(w, tensors.map(slice), options);
  const norm = (x) => x.detach().pow(2).sum().sqrt().item();
  results.forEach((result, i) => {
    const error = norm(expected[i].sub(slice(result))) / norm(expected[i]);
    if (!(error < (w.dtype === 'float32' ? 2e-5 : 6e-3)))
      throw new Error(
        `${w.name}: ${['out', 'dq', 'dk', 'dv'][i]} has a relative error of ${error}`,
      );
  });
}

/** `variant` is 'auto', 'portable' or 'deterministic'. */
export function measure(w, variant, device) {
  ft.setAttentionPath(variant === 'portable' ? 'portable' : 'auto');
  if (w.suite === 'documents') return measureDocuments(w, device);
  return ft.scope(() => {
    const draw = (length, heads) =>
      ft.randn([...(w.lengths ? [] : [w.batch]), length, heads, w.dim], { dtype: w.dtype, device });
    const [q, dOut, k, v] = [
      draw(w.length, w.heads),
      draw(w.length, w.heads),
      draw(w.keys, w.kvHeads),
      draw(w.keys, w.kvHeads),
    ];
    if (w.decode) {
      const cacheSeqlens = w.withLengths
        ? ft.full([w.batch], w.keys, { dtype: 'int32', device })
        : undefined;
      const decode = () => ft.flashAttnWithKvcache(q, k, v, { cacheSeqlens });
      ft.scope(() => check(w, [q, k, v, dOut], [decode()]));
      return { forward: medianMilliseconds(decode, device) };
    }
    for (const leaf of [q, k, v]) leaf.requiresGrad = true;
    const options = { ...optionsOf(w, device), deterministic: variant === 'deterministic' };
    const forward = (changes) => ft.attention(q, k, v, { ...options, ...changes });
    const backward = (out) => ft.grad(out, [q, k, v], { gradOutputs: dOut, retainGraph: true });
    ft.scope(() => {
      const out = forward({ dropout: 0 }); // Dropout has no plain twin here; the tests cover it.
      check(w, [q, k, v, dOut], [out, ...backward(out)], options);
    });
    const out = forward();
    return {
      forward: medianMilliseconds(forward, device),
      backward: medianMilliseconds(() => backward(out), device),
    };
  });
}
