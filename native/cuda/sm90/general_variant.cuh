// Every option of common/attention.h. Each is one pass over the tile behind a uniform branch, so an
// option that is off costs only that branch. common/score.h has the same rules for one element.
#pragma once

#include "common/score.h"
#include "cuda/sm90/bias_gradient.cuh"
#include "cuda/sm90/dropout.cuh"

namespace ft::sm90 {

struct GeneralVariant {
  static constexpr bool kGeneral = true, kGenerated = false, kBiased = false, kRagged = false;
  static constexpr bool kAddsTerms = true, kDrops = true, kHasSlopes = true;
  using Slope = gpu::Float16;

  struct Job : gpu::PlannedTile {
    int head;

    // Left in shared memory: registers are scarcer than loads here.
    FT_DEVICE const Job& for_warp() const { return *this; }
    FT_DEVICE int listed_at(int step) const { return step; }
  };

  AttentionProblem p;
  const gpu::PlannedTile* plan;
  int batch = 1, tiles, entry_rows;
  // A product goes through tanh(cap_scale * product) if there is a softcap. With no terms to add,
  // the factor that remains is `folded` into the exponential; with terms, `factor` applies it
  // before them.
  float cap_scale, factor;
  gpu::FoldedScale folded;

  GeneralVariant(const gpu::Context& context, const AttentionProblem& problem, Tiling tiling)
      : GeneralVariant(problem, gpu::plan_tiles(context, problem, tiling.axis, tiling.length)) {}

  GeneralVariant(const AttentionProblem& problem, const gpu::TilePlan& planned)
      : p(problem),
        plan(planned.tiles),
        tiles(planned.count),
        entry_rows(int(RowSteps(p.k, p.batch, p.keys).per_entry)) {
    cap_scale = p.softcap != 0 ? p.scale / p.softcap : 0.f;
    const float remaining = p.softcap != 0 ? p.softcap : p.scale;
    const bool folds = remaining > 0 && !p.slopes && !p.bias.data;
    factor = folds ? 1.f : remaining;
    folded = gpu::FoldedScale::of(folds ? remaining : 1.f);
  }

  bool uneven() const { return true; }

  FT_DEVICE bool has_work(Ticket ticket) const { return plan[ticket.tile].sequence.index >= 0; }

  FT_DEVICE Job job(Ticket ticket) const { return {plan[ticket.tile], ticket.head}; }
  FT_DEVICE const Sequence& sequence(const gpu::PlannedTile& job) const { return job.sequence; }

  template <Axis, int, int kOtherLength>
  FT_DEVICE Span steps(const Job& job) const {
    return job.steps(kOtherLength);
  }

  template <Axis, int>
  FT_DEVICE Visit visit(const Job&, int, int, int listed) const {
    return {listed};
  }

  template <Axis kAxis>
  FT_DEVICE Box box(const gpu::PlannedTile& job, int head, int position) const {
    const Sequence& s = job.sequence;
    if (kAxis == Axis::Queries && p.query_offsets)
      return ragged_box(head, s.first_query, s.band.queries, position);
    if (kAxis == Axis::Keys && p.is_ragged())
      return ragged_box(head, s.entry * entry_rows + s.first_key, s.band.keys, position);
    return {position, head, s.entry, 0};
  }

  FT_DEVICE float sink(int head) const { return p.sinks ? p.sinks[head] : -kInfinity; }
  FT_DEVICE gpu::FoldedScale score_scale(const gpu::PlannedTile&) const { return folded; }
  FT_DEVICE float value_scale(const gpu::PlannedTile&) const {
    return drops() ? keep_scale() : 1.f;
  }
  FT_DEVICE float keep_scale() const { return p.dropout.scale; }
  FT_DEVICE bool drops() const { return p.dropout.state; }
  FT_DEVICE bool has_slopes() const { return p.softcap != 0; }

  template <Axis kDown, int kColumns>
  FT_DEVICE void modify(Accumulator<kColumns>& scores, const Job& job, Patch patch,
                        Visit visit) const {
    Fragments<Slope, kColumns> unused;
    modify<kDown>(scores, unused, job, patch, visit);
  }

  // `slopes` gets the derivative of softcap, which the backward pass keeps beside the weights.
  template <Axis kDown, int kColumns>
  FT_DEVICE void modify(Accumulator<kColumns>& scores, Fragments<Slope, kColumns>& slopes,
                        const Job& job, Patch patch, Visit) const {
    const Sequence& sequence = job.sequence;
    cap_and_slope<kDown>(scores, slopes, sequence, patch);
    if (p.bias.data) apply_bias<kDown>(scores, sequence, opaque(patch));
    if (patch.first_column < job.unmixed.begin || patch.first_column + kColumns > job.unmixed.end) {
      apply_segments<kDown>(scores, sequence, opaque(patch));
    }
    // Transposed, queries past the end are columns, which would take another row's bias.
    const bool overhangs =
        kDown == Axis::Keys && patch.first_column + kColumns > sequence.band.queries;
    if (overhangs || !is_interior<kDown, kColumns>(sequence.band, patch))
      apply_band<kDown>(scores, sequence.band, patch);
  }

  template <Axis kDown, int kColumns, class AnyVisit, class Drop>
  FT_DEVICE void each_dropped(Accumulator<kColumns>& weights, const gpu::PlannedTile& job,
                              Patch patch, const AnyVisit&, Drop drop) const {
    draw_and_drop<kDown>(weights, p.dropout, job.sequence.index, patch, drop);
  }

  // The pass over keys makes the bias's.
  template <Axis kDown, int kColumns>
  FT_DEVICE void add_gradients(const AttentionBackward& problem, Accumulator<kColumns>& d_scores,
                               const Job& job, Patch patch, Visit) const {
    if (kDown == Axis::Keys) add_bias_gradient(problem.d_bias, d_scores, job.sequence, patch);
  }

 protected:
  // The options that read no tensor for each score.
  template <Axis kDown, int kColumns>
  FT_DEVICE void cap_and_slope(Accumulator<kColumns>& scores, Fragments<Slope, kColumns>& slopes,
                               const Sequence& sequence, Patch patch) const {
    if (p.softcap != 0) {
      scores.each([&](float& score, int, int) { score = tanh_approx(score * cap_scale); });
#pragma unroll
      for (int i = 0; i < slopes.kCount; ++i) {
        const float low = scores.values[2 * i], high = scores.values[2 * i + 1];
        slopes.words[i] = pack<gpu::Float16>(1.f - low * low, 1.f - high * high);
      }
    }
    if (factor != 1.f)
      scores.each([&](float& score, int, int) { score = __fmul_rn(score, factor); });
    if (p.slopes) apply_alibi<kDown>(scores, sequence, opaque(patch));
  }

  // A thread's rows and columns as positions in the tensors, clamped so that padding reads in
  // bounds.
  template <Axis kDown>
  struct Positions {
    int first_row, first_column, last_row, last_column;

    FT_DEVICE Positions(const AttentionProblem& p, const Sequence& s, Patch patch)
        : first_row((kDown == Axis::Queries ? s.first_query : s.first_key) + patch.first_row +
                    thread_row()),
          first_column((kDown == Axis::Queries ? s.first_key : s.first_query) + patch.first_column +
                       thread_column()),
          last_row((kDown == Axis::Queries ? p.queries : p.keys) - 1),
          last_column((kDown == Axis::Queries ? p.keys : p.queries) - 1) {}

    FT_DEVICE int row(int half) const { return min(first_row + 8 * half, last_row); }
    FT_DEVICE int column(int offset) const { return min(first_column + offset, last_column); }
  };

  // `scores.each`, less the blocks of columns past the sequence's end. Their branches also keep
  // ptxas from starting all of a tile's loads at once, which would take more registers than are
  // left.
  template <Axis kDown, int kColumns, class Visitor>
  static FT_DEVICE void each_by_blocks(Accumulator<kColumns>& scores, const Band& band, Patch patch,
                                       Visitor visit) {
    constexpr int kBlock = 32;
    const int left =
        warp_uniform((kDown == Axis::Queries ? band.keys : band.queries) - patch.first_column);
#pragma unroll
    for (int first = 0; first < kColumns; first += kBlock) {
      if (first >= left) break;
      scores.each([&](float& score, int half, int column) {
        if (column / kBlock == first / kBlock) visit(score, half, column);
      });
    }
  }

  template <Axis kDown, int kColumns>
  FT_DEVICE void apply_alibi(Accumulator<kColumns>& scores, const Sequence& s, Patch patch) const {
    const float slope = p.slopes[int64_t(s.index) * p.heads + patch.head];
    const float apart = float(patch.first_column + thread_column() - patch.first_row -
                              thread_row() + (kDown == Axis::Queries ? -s.diagonal : s.diagonal));
    scores.each([&](float& score, int half, int column) {
      score = fmaf(-slope, fabsf(apart + float(column - 8 * half)), score);
    });
  }

  template <Axis kDown, int kColumns>
  FT_DEVICE void apply_bias(Accumulator<kColumns>& scores, const Sequence& s, Patch patch) const {
    const Positions<kDown> at(p, s, patch);
    const int64_t row_stride = kDown == Axis::Queries ? p.bias.query_stride : p.bias.key_stride;
    const int64_t column_stride = kDown == Axis::Queries ? p.bias.key_stride : p.bias.query_stride;
    const auto add = [&](auto element, DType dtype) {
      const auto* slice = static_cast<const decltype(element)*>(p.bias.data) +
                          p.bias.offset(s.entry, patch.head, 0, 0);
      const decltype(slice) rows[] = {slice + at.row(0) * row_stride,
                                      slice + at.row(1) * row_stride};
      each_by_blocks<kDown>(scores, s.band, patch, [&](float& score, int half, int column) {
        const float term = bias_term(float(rows[half][at.column(column) * column_stride]), dtype);
        score = term == -kInfinity ? term : score + term;
      });
    };
    if (p.bias.dtype == DType::Bool) return add(uint8_t{}, DType::Bool);
    if (p.bias.dtype == DType::Float16) return add(gpu::Float16{}, DType::Float16);
    p.bias.dtype == DType::BFloat16 ? add(gpu::BFloat16{}, DType::BFloat16)
                                    : add(float{}, DType::Float32);
  }

  template <Axis kDown, int kColumns>
  FT_DEVICE void apply_segments(Accumulator<kColumns>& scores, const Sequence& s,
                                Patch patch) const {
    const Positions<kDown> at(p, s, patch);
    const int32_t *of_queries = p.query_segments + int64_t(s.entry) * p.queries,
                  *of_keys = p.key_segments + int64_t(s.entry) * p.keys;
    const int32_t* of_rows = kDown == Axis::Queries ? of_queries : of_keys;
    const int32_t* of_columns = kDown == Axis::Queries ? of_keys : of_queries;
    const int32_t ids[] = {of_rows[at.row(0)], of_rows[at.row(1)]};
    each_by_blocks<kDown>(scores, s.band, patch, [&](float& score, int half, int column) {
      if (of_columns[at.column(column)] != ids[half]) score = -kInfinity;
    });
  }
};

}  // namespace ft::sm90
