// Attention and its gradients, written out plainly on Float64Arrays. With `round` applied after each
// step it is also "plain attention in a dtype", whose error sets the bound for the kernels'.
import { rounder } from './rounding.mjs';

/** Where each sequence lies: its batch entry, and the start and length of its queries and keys. */
export function sequencesOf({ batch, queries, keys, offsets, kvLengths, kvStarts }) {
  return Array.from({ length: offsets ? offsets.q.length - 1 : batch }, (_, s) => {
    const [firstQuery, firstKey] = offsets ? [offsets.q[s], offsets.kv[s]] : [0, 0];
    const [rows, room] = offsets
      ? [offsets.q[s + 1] - firstQuery, offsets.kv[s + 1] - firstKey]
      : [queries, keys];
    const skipped = kvStarts?.[s] ?? 0;
    return {
      index: s,
      entry: offsets ? 0 : s,
      firstQuery,
      rows,
      firstKey: firstKey + skipped,
      columns: (kvLengths?.[s] ?? room) - skipped,
    };
  });
}

export function sDmaskShape(p) {
  const sequences = sequencesOf(p);
  const longest = (side) => Math.max(0, ...sequences.map((s) => s[side]));
  return [
    sequences.length,
    p.heads,
    ...(p.offsets ? [longest('rows'), longest('columns')] : [p.queries, p.keys]),
  ];
}

function dotInDouble(a, at, b, bt, length) {
  let sum = 0;
  for (let d = 0; d < length; d++) sum += a[at + d] * b[bt + d];
  return sum;
}

function dotInFloat(a, at, b, bt, length) {
  let sum = 0;
  for (let d = 0; d < length; d++) sum = Math.fround(sum + a[at + d] * b[bt + d]);
  return sum;
}

function addScaled(to, at, factor, from, fromAt, length) {
  for (let d = 0; d < length; d++) to[at + d] += factor * from[fromAt + d];
}

function addMagnitudes(to, at, factor, from, fromAt, length) {
  for (let d = 0; d < length; d++) to[at + d] += factor * Math.abs(from[fromAt + d]);
}

function largest(values) {
  let most = 0;
  for (let i = 0; i < values.length; i++) most = Math.max(most, values[i]);
  return most;
}

function biasIndex({ biasShape }, position) {
  return biasShape.reduce(
    (index, size, dim) => index * size + (size === 1 ? 0 : position[4 - biasShape.length + dim]),
    0,
  );
}

function isVisible(p, s, i, j, apart) {
  const left = p.window?.[0] ?? -1;
  const right = p.window?.[1] ?? -1;
  if ((p.causal && apart > 0) || (left >= 0 && apart < -left) || (right >= 0 && apart > right))
    return false;
  return (
    !p.segments ||
    p.segments.q[s.entry * p.queries + s.firstQuery + i] ===
      p.segments.kv[s.entry * p.keys + s.firstKey + j]
  );
}

/**
 * q, k, v and dOut are [batch, position, head, dim]; `dropped` is shaped like sDmask. Gives each result,
 * and in `sizes` the largest sum of the magnitudes of the terms behind any of its elements.
 */
export function reference(p, { dtype, dropped } = {}) {
  const round = dtype ? rounder(dtype) : (x) => x;
  const inFloat = dtype ? Math.fround : round;
  const { q, k, v, dOut, heads, kvHeads, dim, valueDim, softcap } = p;
  const keepScale = 1 / (1 - (p.dropout ?? 0));
  const scale = p.scale ?? 1 / Math.sqrt(dim);
  const [sequenceCount, , maskRows, maskColumns] = sDmaskShape(p);
  const rowCount = p.batch * heads * p.queries;
  const counts = {
    out: rowCount * valueDim,
    lse: rowCount,
    softmaxD: rowCount,
    dq: q.length,
    dk: k.length,
    dv: v.length,
  };
  Object.assign(counts, {
    dBias: p.bias?.length ?? 0,
    dSinks: heads,
    sDmask: sequenceCount * heads * maskRows * maskColumns,
  });
  const learned = Object.keys(p.tables ?? {}).map((name) => `d_${name}`);
  for (const name of learned) counts[name] = p.tables[name.slice(2)].values.length;
  const mods = p.modsInDouble;
  const zeros = () =>
    Object.fromEntries(
      Object.entries(counts).map(([name, count]) => [name, new Float64Array(count)]),
    );
  const [results, terms] = [zeros(), zeros()];
  results.lse.fill(-Infinity);

  const dot = dtype === 'float32' ? dotInFloat : dotInDouble;
  const addRow = (name, at, factor, size, from, fromAt, length) => {
    addScaled(results[name], at, factor, from, fromAt, length);
    if (!dtype) addMagnitudes(terms[name], at, size, from, fromAt, length);
  };

  const attendRow = (s, h, i) => {
    const token = s.entry * p.queries + s.firstQuery + i;
    const row = (s.entry * heads + h) * p.queries + s.firstQuery + i;
    const [qAt, outAt] = [(token * heads + h) * dim, (token * heads + h) * valueDim];
    const diagonal = p.causal === 'top-left' ? 0 : s.columns - s.rows;
    const seen = [];
    for (let j = 0; j < s.columns; j++) {
      if (!isVisible(p, s, i, j, j - i - diagonal) || mods?.sees(s.index, h, i, j) === false)
        continue;
      const biasAt = p.bias && biasIndex(p, [s.entry, h, s.firstQuery + i, s.firstKey + j]);
      const bias = !p.bias ? 0 : p.biasDtype === 'bool' ? Math.log(p.bias[biasAt]) : p.bias[biasAt];
      if (bias < -1e38) continue;
      const key = (s.entry * p.keys + s.firstKey + j) * kvHeads + Math.floor(h / (heads / kvHeads));
      let score = round(round(dot(q, qAt, k, key * dim, dim)) * scale);
      const squashed = softcap ? round(Math.tanh(round(score / softcap))) : 0;
      if (softcap) score = round(squashed * softcap);
      score = round(
        score +
          bias -
          (p.slopes?.[(s.index * heads + h) % p.slopes.length] ?? 0) * Math.abs(j - i - diagonal),
      );
      const modded = mods?.modify(score, s.index, h, i, j);
      if (modded) score = round(modded.value);
      if (score === -Infinity) continue;
      const maskAt = ((s.index * heads + h) * maskRows + i) * maskColumns + j;
      seen.push({
        key,
        score,
        biasAt,
        maskAt,
        modded,
        slope: 1 - squashed ** 2,
        keep: dropped?.[maskAt] ? 0 : keepScale,
        weight: 0,
        dWeight: 0,
      });
    }

    const sink = p.sinks?.[h] ?? -Infinity;
    const peak = seen.reduce((most, { score }) => Math.max(most, score), sink);
    const dLse = p.dLse?.[row] ?? 0;
    results.softmaxD[row] = -dLse;
    if (peak === -Infinity) return;
    const total = seen.reduce(
      (sum, { score }) => sum + Math.exp(score - peak),
      Math.exp(sink - peak),
    );
    results.lse[row] = inFloat(peak + Math.log(total));
    terms.lse[row] = Math.abs(peak) + Math.log(total) + 1;

    let [delta, deltaSize] = [-dLse, Math.abs(dLse)];
    for (const entry of seen) {
      entry.weight = round(Math.exp(entry.score - peak) / total);
      results.sDmask[entry.maskAt] = terms.sDmask[entry.maskAt] = entry.weight;
      const kept = round(entry.weight * entry.keep);
      addRow('out', outAt, kept, kept, v, entry.key * valueDim, valueDim);
      addRow('dv', entry.key * valueDim, kept, kept, dOut, outAt, valueDim);
      entry.dWeight = round(
        round(dot(dOut, outAt, v, entry.key * valueDim, valueDim)) * entry.keep,
      );
      delta += entry.weight * entry.dWeight;
    }
    for (let d = 0; d < valueDim; d++)
      deltaSize += Math.abs(dOut[outAt + d] * results.out[outAt + d]);
    [results.softmaxD[row], terms.softmaxD[row]] = [delta, deltaSize];
    results.dSinks[h] -= (Math.exp(sink - peak) / total) * delta;
    terms.dSinks[h] += (Math.exp(sink - peak) / total) * deltaSize;

    for (const { key, weight, dWeight, slope, biasAt, modded } of seen) {
      let dScore = round(weight * (dWeight - delta));
      let size = weight * (Math.abs(dWeight) + deltaSize);
      if (modded) {
        for (const [{ table, index }, derivative] of modded.partials) {
          results[`d_${table}`][index] += dScore * derivative;
          terms[`d_${table}`][index] += size * Math.abs(derivative);
        }
        [dScore, size] = [round(dScore * modded.slope), size * Math.abs(modded.slope)];
      }
      if (p.bias)
        [results.dBias[biasAt], terms.dBias[biasAt]] = [
          results.dBias[biasAt] + dScore,
          terms.dBias[biasAt] + size,
        ];
      const dProduct = round(round(dScore * slope) * scale);
      addRow('dq', qAt, dProduct, size * Math.abs(scale), k, key * dim, dim);
      addRow('dk', key * dim, dProduct, size * Math.abs(scale), q, qAt, dim);
    }
  };
  for (const s of sequencesOf(p))
    for (let h = 0; h < heads; h++) for (let i = 0; i < s.rows; i++) attendRow(s, h, i);

  for (const name of dtype ? ['out', 'dq', 'dk', 'dv', 'dBias', 'dSinks', ...learned] : []) {
    const values = results[name];
    for (let i = 0; i < values.length; i++) values[i] = round(values[i]);
  }
  return {
    ...results,
    sizes: Object.fromEntries(
      Object.entries(terms).map(([name, values]) => [name, largest(values)]),
    ),
  };
}
