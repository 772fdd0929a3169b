// The variant of generated kernels. `Mods` is the struct that lib/attention/mods/source.ts writes.
// It says at compile time which options are on, and a tile list says which masks each tile needs,
// so a tile that a mask mod leaves full costs what a plain one does.
#pragma once

#include "cuda/sm90/general_variant.cuh"
#include "gpu/attention/mods/gradients.cuh"

namespace ft::sm90 {

// ptxas sinks a read-only load down to its use, past the waits that would have hidden it. These
// stay where they are, and L1 still serves them.
struct PinnedReader {
  template <class T>
  static FT_DEVICE T read(const T* from) {
    uint32_t bits;
    asm volatile("ld.relaxed.cta.global.u%2 %0, [%1];"
                 : "=r"(bits)
                 : "l"(from), "n"(8 * sizeof(T)));
    if constexpr (sizeof(T) == 4) return bit_cast<T>(bits);
    return T(bits);
  }
};

// A mod, with what it hoists out of a warpgroup's tile. Each lane works out one column in 32, and
// hands it to the lanes that hold its scores.
template <class Mod, class Reader, Axis kDown, int kColumns>
class Hoisted {
 public:
  static_assert(kColumns % 32 == 0, "the lanes share out the columns");
  static constexpr Axis kAlong = kDown == Axis::Queries ? Axis::Keys : Axis::Queries;

  Mod mod;

  FT_DEVICE Hoisted(const Captures& captures, const Sequence& sequence, Patch patch)
      : mod(captures, sequence, patch.head), first_column_(patch.first_column + thread_column()) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows_[half] = pinned(gpu::position_of<kDown, Reader>(
          mod, sequence.band, patch.first_row + thread_row() + 8 * half));
#pragma unroll
    for (int i = 0; i < kColumns / 32; ++i)
      columns_[i] = pinned(gpu::position_of<kAlong, Reader>(
          mod, sequence.band, patch.first_column + 32 * i + lane_index()));
  }

  // visit(which of an Accumulator's values, query, key), column by column.
  template <class Visitor>
  FT_DEVICE void each(Visitor visit) const {
#pragma unroll
    for (int n = 0; n < kColumns / 4; ++n) {
      const int first = n / 2 * 4 + n % 2, offset = Accumulator<kColumns>::column_of(first);
      Column column{first_column_ + offset};
#pragma unroll
      for (int word = 0; word < Column::kWords; ++word)
        column.words[word] =
            __shfl_sync(~0u, columns_[offset / 32].words[word], offset % 32 + thread_column());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (kDown == Axis::Queries) {
          visit(first + 2 * half, rows_[half], column);
        } else {
          visit(first + 2 * half, column, rows_[half]);
        }
      }
    }
  }

 private:
  using Row = Conditional<kDown == Axis::Queries, typename Mod::Query, typename Mod::Key>;
  using Column = Conditional<kDown == Axis::Queries, typename Mod::Key, typename Mod::Query>;

  // Keeps the loads ahead of the wait for the products, which hides their latency.
  template <class Position>
  static FT_DEVICE Position pinned(Position position) {
#pragma unroll
    for (int word = 0; word < Position::kWords; ++word)
      asm volatile("" : "+r"(position.words[word]));
    return position;
  }

  Row rows_[2];
  Column columns_[kColumns / 32];
  int first_column_;
};

template <class Mods, Axis kDown, int kColumns>
struct ModVisit {
  // The backward pass has no registers to spare for loads that it may not use.
  using Reader = Conditional<Mods::kForward, PinnedReader, gpu::FreeReader>;

  int tile;
  gpu::ListedTile listed;
  Hoisted<typename Mods::Score, Reader, kDown, kColumns> score;
  Hoisted<typename Mods::Mask, Reader, kDown, kColumns> mask;
  // These take registers only where a table's gradient depends on them.
  float unmodified[Accumulator<kColumns>::kCount];
};

template <class Mods>
struct ModVariant : GeneralVariant {
  using Score = typename Mods::Score;
  using Slope = typename Mods::Element;
  static constexpr bool kGenerated = true, kDrops = Mods::kDrops, kHasSlopes = Score::kHasSlope;
  static constexpr bool kAddsTerms = Score::kExists;

  struct Job : gpu::SparseTile {
    int head;

    FT_DEVICE const Job& for_warp() const { return *this; }
  };

  gpu::ModArguments arguments;

  ModVariant(const gpu::Context& context, const AttentionProblem& problem, Tiling tiling)
      : GeneralVariant(problem, gpu::bare_plan(problem, tiling.axis, tiling.length)) {
    using Options = gpu::TileListOptions;
    const bool of_keys = tiling.axis == Axis::Keys;
    arguments = gpu::mod_arguments(
        context, problem,
        {tiling.axis, tiling.length, tiling.other_length, of_keys ? problem.group_size() : 1,
         of_keys ? Options::LongestFirst : Options::LongestLast});
  }

  FT_DEVICE bool has_work(Ticket ticket) const {
    return arguments.tile_lists.at(ticket.tile, ticket.head).sequence.index >= 0;
  }

  FT_DEVICE Job job(Ticket ticket) const {
    return {arguments.tile_lists.at(ticket.tile, ticket.head), ticket.head};
  }

  template <Axis, int, int kOtherLength>
  FT_DEVICE Span steps(const Job& job) const {
    return job.steps(kOtherLength);
  }

  template <Axis kDown, int kColumns>
  FT_DEVICE ModVisit<Mods, kDown, kColumns> visit(const Job& job, int head, int first_row,
                                                  gpu::ListedTile given) const {
    const gpu::ListedTile listed{warp_uniform(given.bits)};
    const Patch patch{head, first_row, listed.tile() * kColumns};
    return {listed.tile(),
            listed,
            {arguments.score, job.sequence, patch},
            {arguments.mask, job.sequence, patch}};
  }

  FT_DEVICE bool has_slopes() const { return true; }

  FT_DEVICE gpu::FoldedScale score_scale(const Job&) const {
    return Score::kExists ? gpu::FoldedScale::of(1.f) : folded;
  }

  template <Axis kDown, int kColumns>
  FT_DEVICE void modify(Accumulator<kColumns>& scores, const Job& job, Patch patch,
                        ModVisit<Mods, kDown, kColumns>& visit) const {
    Fragments<Slope, kColumns> unused;
    modify<kDown>(scores, unused, job, patch, visit);
  }

  // Masking first costs a test on each score, so it is done only for a mod that must know.
  template <Axis kDown, int kColumns>
  FT_DEVICE void modify(Accumulator<kColumns>& scores, Fragments<Slope, kColumns>& slopes,
                        const Job& job, Patch patch, ModVisit<Mods, kDown, kColumns>& visit) const {
    constexpr bool kMasksFirst = kHasSlopes || (Mods::kForward && Score::kFaultsByScore);
    using gpu::ListedTile;
    // A full tile then takes one branch, and not one for each pass that it skips.
    if (!Score::kExists && factor == 1.f &&
        !visit.listed.needs(ListedTile::Mask | ListedTile::Bounds | ListedTile::Segments))
      return;
    if constexpr (kMasksFirst) hide(scores, job, patch, visit);
    if constexpr (Score::kExists) {
      Accumulator<kColumns> wide_slopes;
      visit.score.each([&](int i, const auto& query, const auto& key) {
        const float score = visit.unmodified[i] = __fmul_rn(scores.values[i], p.scale);
        const gpu::Modified modified =
            kMasksFirst ? gpu::modify_visible(visit.score.mod, query, key, score,
                                              scores.values[i] != -kInfinity)
                        : visit.score.mod.template at<false>(query, key, score, true);
        scores.values[i] = modified.score;
        wide_slopes.values[i] = modified.slope;
      });
      narrow(slopes, wide_slopes);
      if (Mods::kForward && job.listed_count > 0) visit.score.mod.report_faults(arguments.fault);
    } else if (factor != 1.f) {
      scores.each([&](float& score, int, int) { score *= factor; });
    }
    if constexpr (!kMasksFirst) hide(scores, job, patch, visit);
  }

  template <Axis kDown, int kColumns>
  FT_DEVICE void add_gradients(const AttentionBackward&, Accumulator<kColumns>& d_scores,
                               const Job&, Patch, ModVisit<Mods, kDown, kColumns>& visit) const {
    gpu::add_table_gradients<Mods, kDown, 2, 0b11>(visit.score.mod, [&](auto add) {
      visit.score.each([&](int i, const auto& query, const auto& key) {
        add(d_scores.values[i], query, key, visit.unmodified[i], d_scores.half_of(i),
            d_scores.column_of(i) == d_scores.column_of(d_scores.kCount - 1));
      });
    });
  }

 private:
  template <Axis kDown, int kColumns>
  FT_DEVICE void hide(Accumulator<kColumns>& scores, const Job& job, Patch patch,
                      ModVisit<Mods, kDown, kColumns>& visit) const {
    using Mask = typename Mods::Mask;
    const Band& band = job.sequence.band;
    if (Mask::kExists && visit.listed.needs(gpu::ListedTile::Mask)) {
      Mask::kDivides&& visit.mask.mod.shifts ? apply_mask<true>(scores, visit.mask)
                                             : apply_mask<false>(scores, visit.mask);
    }
    if (Mods::kSegments && visit.listed.needs(gpu::ListedTile::Segments))
      apply_segments<kDown>(scores, job.sequence, opaque(patch));
    if (!visit.listed.needs(gpu::ListedTile::Bounds)) return;
    apply_band<kDown>(scores, band, patch);
    // Queries past the end are never stored, but a mod would index its tables by them.
    if constexpr (kDown == Axis::Queries && (Score::kFaultsByScore || Score::kPartials > 0)) {
      scores.each([&](float& score, int half, int) {
        if (patch.first_row + thread_row() + 8 * half >= band.queries) score = -kInfinity;
      });
    }
  }

  template <bool kShifts, class Mask, int kColumns>
  static FT_DEVICE void apply_mask(Accumulator<kColumns>& scores, Mask& mask) {
    mask.each([&](int i, const auto& query, const auto& key) {
      if (!mask.mod.template at<kShifts>(query, key, 0.f, false)) scores.values[i] = -kInfinity;
    });
  }
};

}  // namespace ft::sm90
