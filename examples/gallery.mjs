// Attention variants as mods. Each gives options for `ft.attention`.

export const causal = (b, h, qIdx, kvIdx) => qIdx.ge(kvIdx);

/** Causal within each document. `ids` is int32 [length]. */
export const document = (ids) => ({
  maskMod: (b, h, qIdx, kvIdx) => qIdx.ge(kvIdx).and(ids.at(qIdx).eq(ids.at(kvIdx))),
});

/** Every query sees the first `length` keys, and the rest causally. */
export const prefixLm = (length) => ({
  maskMod: (b, h, qIdx, kvIdx) => qIdx.ge(kvIdx).or(kvIdx.lt(length)),
});

export const slidingWindow = (size) => ({
  maskMod: (b, h, qIdx, kvIdx) => qIdx.ge(kvIdx).and(qIdx.sub(kvIdx).le(size)),
});

/** Every `stride`th key within `size` on either side. */
export const dilatedWindow = (size, stride) => ({
  maskMod(b, h, qIdx, kvIdx) {
    const apart = qIdx.sub(kvIdx);
    return apart.abs().le(size).and(apart.remainder(stride).eq(0));
  },
});

/** The square within `radius` of a pixel, in an image of rows `width` long. */
export const neighbourhood = (width, radius) => ({
  maskMod(b, h, qIdx, kvIdx) {
    const down = qIdx.floorDiv(width).sub(kvIdx.floorDiv(width));
    const across = qIdx.remainder(width).sub(kvIdx.remainder(width));
    return down.abs().le(radius).and(across.abs().le(radius));
  },
});

/** A bias for each head and distance, which may be learned. `table` is [heads, length]. */
export const relativePosition = (table) => ({
  scoreMod: (score, b, h, qIdx, kvIdx) => score.add(table.at(h, qIdx.sub(kvIdx).abs())),
  maskMod: causal,
});

/** `slopes` is [heads]. */
export const alibi = (slopes) => ({
  scoreMod: (score, b, h, qIdx, kvIdx) => score.add(slopes.at(h).mul(kvIdx.sub(qIdx))),
  maskMod: causal,
});

export const softcap = (cap) => ({
  scoreMod: (score) => score.div(cap).tanh().mul(cap),
  maskMod: causal,
});
