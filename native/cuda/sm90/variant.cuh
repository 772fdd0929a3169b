// A variant is what one kind of attention tells the kernels: what the jobs are, which tiles each
// must visit, and how to turn a tile of raw products into scores. The kernels are templates over
// it, and know no mask of their own. This file has the plain variant and the terms that variants
// share.
#pragma once

#include "cuda/sm90/schedule.cuh"
#include "gpu/attention/folded_scale.cuh"
#include "gpu/attention/plan.h"

namespace ft::sm90 {

using gpu::Axis;

// A warpgroup's tile of scores. Its rows run along an Axis: the backward pass over keys is
// transposed.
struct Patch {
  int head, first_row, first_column;
};

// Jobs are tiles of `length` along `axis`, and visit tiles of `other_length`.
struct Tiling {
  Axis axis;
  int length, other_length;
  int lead = 0;  // How far before position 0 the first job may start.
};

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

// Dense, causal and windowed attention over whole tensors.
struct PlainVariant {
  static constexpr bool kGeneral = false, kGenerated = false, kDrops = false, kHasSlopes = false;
  using Slope = gpu::Float16;

  struct Job {
    int entry, head, position;

    FT_DEVICE Job for_warp() const {
      return {warp_uniform(entry), warp_uniform(head), warp_uniform(position)};
    }
    FT_DEVICE int stop_at(int step) const { return step; }
    FT_DEVICE int tile_at(int step) const { return step; }
  };

  Band band;
  int batch, tiles, tile_length, lead;
  SplitScale scale;

  PlainVariant(const gpu::Context&, const AttentionProblem& problem, Tiling tiling)
      : band(problem.sequence(0).band),
        batch(problem.batch),
        tiles(
            ceil_div(tiling.axis == Axis::Queries ? problem.queries : problem.keys, tiling.length)),
        tile_length(tiling.length),
        lead(tiling.lead),
        scale(SplitScale::of(problem.scale)) {}

  // Whether jobs differ in the work that they bring.
  bool uneven() const { return band.highest < band.keys - 1 || band.lowest > 1 - band.queries; }

  FT_DEVICE bool has_work(Ticket) const { return true; }
  FT_DEVICE Job job(Ticket ticket) const {
    return {ticket.batch, ticket.head, ticket.tile * tile_length - lead};
  }
  FT_DEVICE Sequence sequence(const Job& job) const { return {0, job.entry, 0, 0, band, 0}; }

  // A job of kLength positions along kAxis walks these. A step's stop says what its tile is, and
  // needs.
  template <Axis kAxis, int kLength, int kOtherLength>
  FT_DEVICE Span steps(const Job& job) const {
    const Span own{job.position, job.position + kLength};
    return (kAxis == Axis::Queries ? band.keys_of(own) : band.queries_of(own)).tiles(kOtherLength);
  }

  // The steps at which `modify` leaves a warpgroup's products as they are.
  template <int kKeys>
  FT_DEVICE Span untouched(const Job&, int first_query) const {
    return scale.untouched<kKeys>(band, first_query);
  }

  // Whether it leaves one tile so.
  template <Axis kDown, int kColumns>
  FT_DEVICE bool leaves(Patch patch) const {
    return (scale.sign == 1.f) & is_interior<kDown, kColumns>(band, patch);
  }

  template <Axis, int>
  FT_DEVICE Visit visit(const Job&, int, int, int stop) const {
    return {stop};
  }

  template <Axis>
  FT_DEVICE Box box(const Job& job, int head, int position) const {
    return {position, head, job.entry, 0};
  }

  FT_DEVICE float sink(int) const { return -kInfinity; }
  FT_DEVICE gpu::FoldedScale score_scale(const Job&) const { return scale.size; }
  FT_DEVICE float value_scale(const Job&) const { return 1.f; }

  template <Axis kDown, int kColumns>
  FT_DEVICE void modify(Accumulator<kColumns>& scores, const Job&, Patch patch, Visit) const {
    scale.modify<kDown>(scores, band, patch);
  }
};

// For a consumer's loop bounds, which must be in uniform registers. A plain job's already are.
template <class Variant>
FT_DEVICE Span uniform(Span span) {
  return Variant::kGeneral ? Span{warp_uniform(span.begin), warp_uniform(span.end)} : span;
}

// Writes a warpgroup's rows, which start at `position` of their sequence along kAxis.
template <class T, Axis kAxis, int kColumns>
FT_DEVICE void store_rows(const HeadTensor& to, const Sequence& sequence, int head, int position,
                          int dims, const Accumulator<kColumns>& from, RowPair factors) {
  const int first = kAxis == Axis::Queries ? sequence.first_query : sequence.first_key;
  const int length = kAxis == Axis::Queries ? sequence.band.queries : sequence.band.keys;
  store_rows<T>(to, {sequence.entry, head, first + position}, first + length, dims, from, factors);
}

}  // namespace ft::sm90
