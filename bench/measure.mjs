// Times one workload on our kernels, after checking what they compute.
import * as ft from 'flashtrace';
import { measureFloat8 } from './float8.mjs';
import { measureDocuments, modOptions } from './mods.mjs';
import { check } from './plain.mjs';
import { measureCacheReads } from './cache-reads.mjs';
import { measureSparse } from './sparse.mjs';
import { medianMilliseconds, sustainedMilliseconds } from './timing.mjs';

/** A bias for each head's scores, or a mask of up to half of each sequence's last keys. */
function biasOf({ bias, batch, heads, length, keys, dtype }, device) {
  if (bias === 'dense') return ft.randn([1, heads, length, keys], { dtype, device });
  const lengths = Array.from({ length: batch }, (_, i) => keys - ((613 * i) % (keys >> 1)));
  const limits = ft.tensor(lengths, { dtype: 'int32', device }).view([batch, 1, 1, 1]);
  return ft.arange(keys, { device }).lt(limits);
}

function optionsOf(w, device) {
  const options = {
    causal: w.causal,
    dropout: w.dropout,
    softcap: w.softcap,
    window: w.window && [w.window, 0],
    bias: w.bias && biasOf(w, device),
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

/** What dropout keeps of the checked slice, in the next call. */
function keptNext(w, tensors) {
  const [q, k, v] = tensors.map((x) => x.detach().narrow(2, 0, x.shape[2] / w.kvHeads));
  const { causal, dropout } = w;
  ft.manualSeed(0);
  const [, , , sDmask] = ft.ops.attentionForward({ q, k, v, causal, dropout, returnSDmask: true });
  ft.manualSeed(0);
  return sDmask.select(0, -1).gt(0);
}

/** The same keys and values, in pages that lie in reverse order. */
function paged({ batch, keys, pageSize }, tensors) {
  const count = (batch * keys) / pageSize;
  const order = ft
    .arange(count, { device: tensors[0].device })
    .neg()
    .add(count - 1);
  const caches = tensors.map((x) => x.view([count, pageSize, ...x.shape.slice(2)]).at(order));
  return { caches, blockTable: order.view([batch, -1]) };
}

/** It also rounds `x` in place, for the check. */
function inFloat8(x) {
  const codes = x.to('float8_e4m3');
  x.copy_(codes);
  return codes;
}

/** `setting` is 'auto', 'portable', 'deterministic' or, for a cache, 'float8' or 'unpaged'. Gives `times`, and for float8 `errors` too. */
export function measure(w, setting, device) {
  ft.setAttentionPath(setting === 'portable' ? 'portable' : 'auto');
  if (w.suite === 'documents') return { times: measureDocuments(w, device) };
  if (w.suite === 'sparse') return ft.scope(() => measureSparse(w, setting, device));
  if (w.suite === 'bandwidth') return ft.scope(() => measureCacheReads(w, setting, device));
  if (w.suite === 'float8') return ft.scope(() => measureFloat8(w, device));
  return ft.scope(() => {
    const draw = (length, heads, dim) =>
      ft.randn([...(w.lengths ? [] : [w.batch]), length, heads, dim], { dtype: w.dtype, device });
    const [q, dOut, k, v] = [
      draw(w.length, w.heads, w.dim),
      draw(w.length, w.heads, w.valueDim),
      draw(w.keys, w.kvHeads, w.dim),
      draw(w.keys, w.kvHeads, w.valueDim),
    ];
    if (w.decode) {
      const cacheSeqlens = w.withLengths
        ? ft.full([w.batch], w.keys, { dtype: 'int32', device })
        : undefined;
      const stored = setting === 'float8' ? [k, v].map(inFloat8) : [k, v];
      const isPaged = w.pageSize && setting !== 'unpaged';
      const { caches, blockTable } = isPaged ? paged(w, stored) : { caches: stored };
      const decode = () => ft.flashAttnWithKvcache(q, ...caches, { cacheSeqlens, blockTable });
      ft.scope(() => check(w, [q, k, v, dOut], [decode()]));
      return { times: { forward: medianMilliseconds(decode, device) } };
    }
    for (const leaf of [q, k, v]) leaf.requiresGrad = true;
    const options = { ...optionsOf(w, device), deterministic: setting === 'deterministic' };
    const forward = () => ft.attention(q, k, v, options);
    const backward = (out) => ft.grad(out, [q, k, v], { gradOutputs: dOut, retainGraph: true });
    ft.scope(() => {
      const kept = w.dropout ? keptNext(w, [q, k, v]) : undefined;
      const out = forward();
      check(w, [q, k, v, dOut], [out, ...backward(out)], { options, kept });
    });
    const time = (fn) =>
      w.loadMs ? sustainedMilliseconds(fn, device, w.loadMs) : medianMilliseconds(fn, device);
    if (w.forwardOnly) return { times: { forward: time(forward) } };
    const out = forward();
    return { times: { forward: time(forward), backward: time(() => backward(out)) } };
  });
}
