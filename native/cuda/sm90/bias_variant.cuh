// The plain variant with a bias, which bias_ring.cuh adds, and perhaps dropout.
#pragma once

#include "cuda/sm90/bias.h"
#include "cuda/sm90/bias_gradient.cuh"
#include "cuda/sm90/dropout.cuh"

namespace ft::sm90 {

struct BiasVariant : PlainVariant {
  static constexpr bool kBiased = true, kAddsTerms = true, kDrops = true;

  struct Job : PlainVariant::Job, Survey {
    FT_DEVICE Job for_warp() const {
      const auto of_warp = [](Span span) {
        return Span{warp_uniform(span.begin), warp_uniform(span.end)};
      };
      return {PlainVariant::Job::for_warp(), {of_warp(visible), of_warp(clear)}};
    }
  };

  CUtensorMap bias;
  int row_mask;  // Gives a query's row of a panel, down queries.
  DType bias_dtype;
  int bias_bytes, panel_keys;
  int by_entry, by_head;  // 0 where the bias broadcasts, and otherwise 1.
  const Survey* surveys;  // [entries, tiles], or null.
  bool skips;             // Whether jobs leave out the tiles that the bias hides.
  float factor;           // The scale, unless it is folded into the exponential.
  AttentionDropout dropout;

  BiasVariant(const gpu::Context& context, const AttentionProblem& problem, Tiling tiling)
      : PlainVariant(context, problem, tiling),
        bias(map_of_bias(problem, count_bias_rows(problem, tiling))),
        row_mask(count_bias_rows(problem, tiling) == kSharedRows ? kSharedRows - 1 : -1),
        bias_dtype(problem.bias.dtype),
        bias_bytes(size_of(bias_dtype)),
        panel_keys(kPanelRowBytes / bias_bytes),
        by_entry(problem.bias.batch_stride != 0),
        by_head(problem.bias.head_stride != 0),
        surveys(survey_bias(context, problem, tiling)),
        skips(surveys && !tiling.is_chained),
        dropout(problem.dropout) {
    const bool folds = bias_dtype == DType::Bool && problem.scale > 0;
    factor = folds ? 1.f : problem.scale;
    scale = SplitScale::of(folds ? problem.scale : 1.f);
  }

  bool uneven() const { return skips || PlainVariant::uneven(); }

  FT_DEVICE Job job(Ticket ticket) const {
    Survey survey = surveys ? surveys[ticket.batch * by_entry * tiles + ticket.tile] : Survey{};
    if (!skips) survey.visible = {0, INT32_MAX};
    return {PlainVariant::job(ticket), survey};
  }

  template <Axis kAxis, int kLength, int kOtherLength>
  FT_DEVICE Span steps(const Job& job) const {
    const Span all = PlainVariant::steps<kAxis, kLength, kOtherLength>(job);
    return {max(all.begin, job.visible.begin), min(all.end, job.visible.end)};
  }

  FT_DEVICE Box bias_box(const Job& job, int head, int query) const {
    return {row_mask < 0 ? query : 0, head * by_head, job.entry * by_entry, 0};
  }

  FT_DEVICE bool drops() const { return dropout.state; }
  FT_DEVICE float keep_scale() const { return dropout.scale; }
  FT_DEVICE float value_scale(const Job&) const { return drops() ? keep_scale() : 1.f; }

  template <Axis kDown, int kColumns, class Drop>
  FT_DEVICE void each_dropped(Accumulator<kColumns>& weights, const Job& job, Patch patch, Visit,
                              Drop drop) const {
    draw_and_drop<kDown>(weights, dropout, job.entry, patch, drop);
  }

  template <Axis kDown, int kColumns>
  FT_DEVICE void add_gradients(const AttentionBackward& problem, Accumulator<kColumns>& d_scores,
                               const Job& job, Patch patch, Visit) const {
    add_bias_gradient(problem.d_bias, d_scores, sequence(job), patch);
  }
};

}  // namespace ft::sm90
