// The plain float32 attention that each timed result is held to.
import * as ft from 'flashtrace';

/** One sequence, and the heads that share the first key head. */
export function sliceOf(w, x) {
  const rows = w.lengths ? x.narrow(0, w.lengths[0], w.lengths[1]) : x.select(0, -1);
  return rows.narrow(1, 0, rows.shape[1] / w.kvHeads).detach();
}

/** Applies the mods to stored scores of [head, query, key], as ordinary tensor code. */
function applyMods({ scoreMod, blockMask }, scores) {
  const [h, query, key] = scores.shape.map((size, dim) =>
    ft.arange(size, { device: scores.device }).view([1, 1, 1].with(dim, size)),
  );
  const modified = scoreMod?.(scores, undefined, h, query, key) ?? scores;
  return ft.where(blockMask.maskMod(undefined, h, query, key), modified, -Infinity);
}

/** Of slices. `kept` is what dropout keeps, as [head, query, key]. */
export function plainAttention(w, inputs, { options, kept } = {}) {
  const [q, k, v] = inputs.map((x) => x.to('float32').transpose(0, 1));
  let scores = q.matmul(k.transpose(1, 2)).mul(w.dim ** -0.5);
  if (w.softcap) scores = scores.div(w.softcap).tanh().mul(w.softcap);
  if (w.bias) {
    const bias = options.bias.select(0, -1).narrow(0, 0, w.bias === 'dense' ? q.shape[0] : 1);
    scores = bias.dtype === 'bool' ? ft.where(bias, scores, -Infinity) : scores.add(bias);
  }
  if (w.causal) {
    const key = ft.arange(k.shape[1], { device: q.device });
    const query = key.unsqueeze(1);
    const [window, segment] = [w.window ?? w.length, w.segmentLength ?? w.length];
    const visible = key
      .le(query)
      .and(query.sub(key).le(window))
      .and(key.floorDiv(segment).eq(query.floorDiv(segment)));
    scores = ft.where(visible, scores, -Infinity);
  }
  if (w.mod) scores = applyMods(options, scores);
  let weights = scores.softmax();
  if (kept) weights = ft.where(kept, weights.div(1 - w.dropout), 0);
  return weights.matmul(v).transpose(0, 1);
}

/** About how many scores are stored at once, unless an option differs between heads. */
const SCORES_AT_ONCE = 2 ** 29;

/** `out` and the three gradients, a few heads at a time, since a large group's scores fill the card. */
function plainResults(w, [q, k, v, dOut], settings) {
  const [length, heads] = q.shape;
  const canSplit = !w.bias && !w.mod && !w.dropout;
  const atOnce = canSplit ? Math.ceil(SCORES_AT_ONCE / (length * k.shape[0])) : heads;
  const parts = [];
  for (let first = 0; first < heads; first += atOnce) {
    const part = ft.scope(() => {
      const [queries, gradOutputs] = [q, dOut].map((x) =>
        x.narrow(1, first, Math.min(atOnce, heads - first)),
      );
      const out = plainAttention(w, [queries, k, v], settings);
      return [out.detach(), ...ft.grad(out, [queries, k, v], { gradOutputs })];
    });
    parts.push(part);
  }
  const [outs, dqs, dks, dvs] = [0, 1, 2, 3].map((i) => parts.map((part) => part[i]));
  const sum = (terms) => terms.reduce((total, term) => total.add(term));
  return [ft.cat(outs, 1), ft.cat(dqs, 1), sum(dks), sum(dvs)];
}

/** The error's norm over the expected one's, which must be under `bound`. */
export function checkedError(what, actual, expected, bound) {
  const norm = (x) => x.detach().pow(2).sum().sqrt().item();
  const error = norm(expected.sub(actual)) / norm(expected);
  if (!(error < bound)) throw new Error(`${what} has a relative error of ${error}`);
  return error;
}

/** `results` are `out`, and perhaps the three gradients. */
export function check(w, tensors, results, settings) {
  const [q, k, v, dOut] = tensors.map((x) => sliceOf(w, x).to('float32').detach());
  for (const leaf of [q, k, v]) leaf.requiresGrad = true;
  const expected = plainResults(w, [q, k, v, dOut], settings);
  results.forEach((result, i) => {
    const what = `${w.name}: ${['out', 'dq', 'dk', 'dv'][i]}`;
    checkedError(what, sliceOf(w, result), expected[i], w.dtype === 'float32' ? 2e-5 : 6e-3);
  });
}
