// Float8's forward pass, with scales for each sequence and key head.
#pragma once

#include "cuda/sm90/general_variant.cuh"
#include "cuda/sm90/plain_variant.cuh"

namespace ft::sm90 {

struct Float8Scales {
  SplitScale of_scores;
  float of_values;

  static FT_DEVICE Float8Scales at(const Descale& descale, float scale, int index) {
    const auto own = [&](const float* factors) { return factors ? factors[index] : 1.f; };
    return {SplitScale::of(scale * own(descale.q) * own(descale.k)), own(descale.v)};
  }

  FT_DEVICE Float8Scales for_warp() const {
    return {{{warp_uniform(of_scores.size.natural), warp_uniform(of_scores.size.base_2)},
             warp_uniform(of_scores.sign)},
            warp_uniform(of_values)};
  }
};

// `Base` places the sequences. It is the plain variant, or the general one for ragged sequences.
template <class Base>
struct Float8Variant : Base {
  static constexpr bool kDrops = false;

  struct Job : Base::Job {
    Float8Scales scales;

    FT_DEVICE decltype(auto) for_warp() const {
      if constexpr (Base::kGeneral) return *this;
      if constexpr (!Base::kGeneral) return Job{Base::Job::for_warp(), scales.for_warp()};
    }
  };

  Descale descale;
  float given_scale;
  int kv_heads, group_size;

  Float8Variant(const gpu::Context& context, const AttentionProblem& problem, Tiling tiling)
      : Base(context, problem, tiling),
        descale(problem.descale),
        given_scale(problem.scale),
        kv_heads(problem.kv_heads),
        group_size(problem.group_size()) {}

  FT_DEVICE Job job(Ticket ticket) const {
    const auto job = Base::job(ticket);
    const int sequence = Base::kGeneral ? this->sequence(job).index : ticket.batch;
    const int index = sequence * kv_heads + ticket.head / group_size;
    return {job, Float8Scales::at(descale, given_scale, index)};
  }

  FT_DEVICE gpu::FoldedScale score_scale(const Job& job) const { return job.scales.of_scores.size; }
  FT_DEVICE float value_scale(const Job& job) const { return job.scales.of_values; }

  template <int kKeys>
  FT_DEVICE Span untouched(const Job& job, int first_query) const {
    return job.scales.of_scores.template untouched<kKeys>(this->sequence(job).band, first_query);
  }

  template <Axis kDown, int kColumns>
  FT_DEVICE void modify(Accumulator<kColumns>& scores, const Job& job, Patch patch, Visit) const {
    job.scales.of_scores.template modify<kDown>(scores, this->sequence(job).band, patch);
  }
};

}  // namespace ft::sm90
