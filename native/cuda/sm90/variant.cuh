// A variant is what one kind of attention tells the kernels: what the jobs are, which tiles each
// must visit, and how to turn a tile of raw products into scores. The kernels are templates over
// it, and know no mask of their own. This file has the plain variant and the terms that variants
// share.
#pragma once

#include "cuda/sm90/schedule.cuh"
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
};

// What a variant makes ready for a tile, while the tile's products are still running.
struct Visit {
  int tile;
};

// Hides what the band hides. An interior tile costs one uniform branch, unless `forced`.
template <Axis kDown, int kColumns>
FT_DEVICE void apply_band(Accumulator<kColumns>& scores, const Band& band, Patch patch,
                          float factor, bool forced) {
  const Span down{patch.first_row, patch.first_row + kGroupRows},
      along{patch.first_column, patch.first_column + kColumns};
  if ((kDown == Axis::Queries ? band.covers(down, along) : band.covers(along, down)) && !forced)
    return;

  uint32_t begin[2], size[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = patch.first_row + thread_row() + 8 * half;
    const Span visible = kDown == Axis::Queries ? band.keys_of({row, row + 1})
                         : row < band.keys      ? band.queries_of({row, row + 1})
                                                : Span{0, 0};
    begin[half] = visible.begin - patch.first_column - thread_column();
    size[half] = visible.size();
  }
  scores.each([&](float& score, int half, int column) {
    score = column - begin[half] < size[half] ? score * factor : -kInfinity;
  });
}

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
  int batch, tiles, tile_length;
  // Scores in base 2 are `exponent_scale` times what `modify` leaves. It is positive, so that it
  // commutes with the row maximum and keeps -infinity. The scale's sign goes in apart.
  float exponent_scale, sign;
  bool positive;

  PlainVariant(const gpu::Context&, const AttentionProblem& problem, Tiling tiling)
      : band(problem.sequence(0).band),
        batch(problem.batch),
        tiles(
            ceil_div(tiling.axis == Axis::Queries ? problem.queries : problem.keys, tiling.length)),
        tile_length(tiling.length),
        exponent_scale(problem.scale == 0 ? 1.f : fabsf(problem.scale) * kLog2E),
        sign(float((problem.scale > 0) - (problem.scale < 0))),
        positive(problem.scale > 0) {}

  // Whether jobs differ in the work that they bring.
  bool uneven() const { return band.highest < band.keys - 1 || band.lowest > 1 - band.queries; }

  FT_DEVICE bool has_work(Ticket) const { return true; }
  FT_DEVICE Job job(Ticket ticket) const {
    return {ticket.batch, ticket.head, ticket.tile * tile_length};
  }
  FT_DEVICE Sequence sequence(const Job& job) const { return {0, job.entry, 0, 0, band, 0}; }

  // A job of kLength positions along kAxis walks these. A step's stop says what its tile is, and
  // needs.
  template <Axis kAxis, int kLength, int kOtherLength>
  FT_DEVICE Span steps(const Job& job) const {
    const Span own{job.position, job.position + kLength};
    return (kAxis == Axis::Queries ? band.keys_of(own) : band.queries_of(own)).tiles(kOtherLength);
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
  FT_DEVICE float keep_scale() const { return 1.f; }
  FT_DEVICE float exponent(float score, float lse) const {
    return fmaf(score, exponent_scale, -lse);
  }

  template <Axis kDown, int kColumns>
  FT_DEVICE void modify(Accumulator<kColumns>& scores, const Job&, Patch patch, Visit) const {
    apply_band<kDown>(scores, band, patch, sign, !positive);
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
