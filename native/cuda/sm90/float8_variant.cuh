// The plain variant, with scales for each sequence and key head. Forward only.
#pragma once

#include "cuda/sm90/plain_variant.cuh"

namespace ft::sm90 {

struct Float8Variant : PlainVariant {
  struct Job : PlainVariant::Job {
    SplitScale scale;
    float of_values;

    FT_DEVICE Job for_warp() const {
      return {PlainVariant::Job::for_warp(),
              {{warp_uniform(scale.size.natural), warp_uniform(scale.size.base_2)},
               warp_uniform(scale.sign)},
              warp_uniform(of_values)};
    }
  };

  Descale descale;
  float given_scale;
  int kv_heads, group_size;

  Float8Variant(const gpu::Context& context, const AttentionProblem& problem, Tiling tiling)
      : PlainVariant(context, problem, tiling),
        descale(problem.descale),
        given_scale(problem.scale),
        kv_heads(problem.kv_heads),
        group_size(problem.group_size()) {}

  FT_DEVICE Job job(Ticket ticket) const {
    const int index = ticket.batch * kv_heads + ticket.head / group_size;
    const auto own = [&](const float* factors) { return factors ? factors[index] : 1.f; };
    return {PlainVariant::job(ticket),
            SplitScale::of(given_scale * own(descale.q) * own(descale.k)), own(descale.v)};
  }

  FT_DEVICE gpu::FoldedScale score_scale(const Job& job) const { return job.scale.size; }
  FT_DEVICE float value_scale(const Job& job) const { return job.of_values; }

  template <int kKeys>
  FT_DEVICE Span untouched(const Job& job, int first_query) const {
    return job.scale.untouched<kKeys>(band, first_query);
  }

  template <Axis kDown, int kColumns>
  FT_DEVICE void modify(Accumulator<kColumns>& scores, const Job& job, Patch patch, Visit) const {
    job.scale.modify<kDown>(scores, band, patch);
  }
};

}  // namespace ft::sm90
