#pragma once

#include "cuda/sm90/variant.cuh"

namespace ft::sm90 {

// Dense, causal and windowed attention over whole tensors.
struct PlainVariant {
  static constexpr bool kGeneral = false, kGenerated = false, kBiased = false, kRagged = false;
  // Whether scores may be more than scaled products, which takes registers.
  static constexpr bool kAddsTerms = false;
  static constexpr bool kDrops = false, kHasSlopes = false;
  using Slope = gpu::Float16;

  struct Job {
    int entry, head, position;

    FT_DEVICE Job for_warp() const {
      return {warp_uniform(entry), warp_uniform(head), warp_uniform(position)};
    }
    FT_DEVICE int listed_at(int step) const { return step; }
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

  // A job of kLength positions along kAxis walks these. A step's entry says what its tile is, and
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
  FT_DEVICE Visit visit(const Job&, int, int, int listed) const {
    return {listed};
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
