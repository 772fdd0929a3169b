// A variant is what one kind of attention tells the kernels: what the jobs are, which tiles each
// must visit, and how to turn a tile of raw products into scores. The kernels are templates over
// it, and know no mask of their own. This file has the terms that variants share.
#pragma once

#include "cuda/sm90/schedule.cuh"
#include "cuda/sm90/tiling.h"
#include "gpu/attention/folded_scale.cuh"

namespace ft::sm90 {

// A warpgroup's tile of scores. Its rows run along an Axis: the backward pass over keys is
// transposed.
struct Patch {
  int head, first_row, first_column;
};

// Hides a value from the optimiser. Otherwise it works out an option's addresses ahead of the main
// loop, and holds them in registers whether the option is on or not.
FT_DEVICE Patch opaque(Patch patch) {
  asm volatile("" : "+r"(patch.head), "+r"(patch.first_row));
  return patch;
}

// What a variant makes ready for a tile, while the tile's products are still running.
struct Visit {
  int tile;
};

// Bit i says whether the ith of the thread's elements in a row lies before `column`.
FT_DEVICE uint32_t elements_before(int column) {
  const int apart = max(column - thread_column(), 0);
  return __funnelshift_lc(~0u, 0, apart / 8 * 2 + min(apart % 8, 2));
}

// Whether the band hides none of a tile.
template <Axis kDown, int kColumns>
FT_DEVICE bool is_interior(const Band& band, Patch patch) {
  const Span down{patch.first_row, patch.first_row + kGroupRows},
      along{patch.first_column, patch.first_column + kColumns};
  return kDown == Axis::Queries ? band.covers(down, along) : band.covers(along, down);
}

// Hides what the band hides. Tests of a word's bits compile to R2P, which sets seven predicates at
// once.
template <Axis kDown, int kColumns>
FT_DEVICE void apply_band(Accumulator<kColumns>& scores, const Band& band, Patch patch) {
  static_assert(kColumns <= 128, "a word has a bit for each of a thread's elements in a row");
  uint32_t shown[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = patch.first_row + thread_row() + 8 * half;
    const Span visible = kDown == Axis::Queries ? band.keys_of({row, row + 1})
                         : row < band.keys      ? band.queries_of({row, row + 1})
                                                : Span{0, 0};
    shown[half] = elements_before(max(visible.end, 0) - patch.first_column) &
                  ~elements_before(visible.begin - patch.first_column);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      float& score = scores.values[i / 2 * 4 + 2 * half + i % 2];
      score = shown[half] & 1u << i ? score : -kInfinity;
    }
  }
}

// A scale in two parts. Scores are `size` times what a variant's `modify` leaves, which has the
// sign already.
struct SplitScale {
  gpu::FoldedScale size;
  float sign;

  static FT_INLINE SplitScale of(float scale) {
    return {gpu::FoldedScale::of(scale == 0 ? 1.f : fabsf(scale)),
            float((scale > 0) - (scale < 0))};
  }

  // Applies the sign and the band.
  template <Axis kDown, int kColumns>
  FT_DEVICE void modify(Accumulator<kColumns>& scores, const Band& band, Patch patch) const {
    if (sign != 1.f) scores.each([&](float& score, int, int) { score *= sign; });
    if (!is_interior<kDown, kColumns>(band, patch)) apply_band<kDown>(scores, band, patch);
  }

  // The tiles of keys in which that changes nothing for a warpgroup's queries.
  template <int kKeys>
  FT_DEVICE Span untouched(const Band& band, int first_query) const {
    if (sign != 1.f) return {0, 0};
    return band.whole_tiles({first_query, first_query + kGroupRows}, kKeys);
  }
};

}  // namespace ft::sm90
