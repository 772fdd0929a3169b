// The pass over keys up to head dim 192, in which each consumer owns 64 keys and their dK and dV.
#pragma once

#include "cuda/sm90/backward_dq.cuh"

namespace ft::sm90 {

template <class T, class Shape, class Variant, bool kWithDq>
using FusedBase =
    Conditional<kWithDq, BackwardWithDq<T, Shape, Variant>, BackwardWithoutDq<T, Shape, Variant>>;

template <class T, class Shape, class Variant, bool kWithDq>
struct BackwardFused : FusedBase<T, Shape, Variant, kWithDq> {
  using Base = FusedBase<T, Shape, Variant, kWithDq>;
  using Base::kDim, Base::kValueDim, Base::kKeys, Base::kQueries;
  using typename Base::Params, typename Base::Shared;
  static_assert(kKeys == Base::kConsumers * kGroupRows, "each consumer has keys of its own");

  // dP starts as early as there are registers for it.
  enum DpStart { WithScores, AfterOptions, AfterWeights };
  static constexpr int kFloats = (kDim + kValueDim) / 2;
  static constexpr DpStart kDpStart =
      Shape::kStartsDpLate ||
              kFloats + kQueries > Registers<Base>::kOfConsumer - Registers<Base>::kBesideProducts
          ? AfterWeights
      : kDefersDp<Variant, kFloats> ? AfterOptions
                                    : WithScores;

  // ptxas would start dP while it still needs most of S's registers. This wait is long over, but
  // ends a basic block. In float16, the taller tile must have half of its weights by then.
  template <class Queries>
  static FT_DEVICE void hold_back(Queries& queries, typename Base::TileWeights& weights) {
    constexpr bool kAwaitsHalf = kQueries > kGroupRows && kIsSame<T, gpu::Float16>;
    auto& values = weights.values;
    values.pin();
    if constexpr (!Variant::kDrops)
      queries.acquire(kAwaitsHalf ? values.words[values.kCount / 2 - 1] >> 31 : 0);
  }

  static FT_DEVICE void consume(const Params& params, Shared& shared, int group) {
    const Variant& variant = params.variant;
    const AttentionBackward& problem = params.problem;
    const bool any_far = Base::may_be_far(params);
    Reader queries(shared.queries);
    typename Base::Bias::Adder bias(shared.bias, shared.terms);
    typename Base::Pool pool(params, shared, group);

    for (JobReader work(shared.work); work.next();) {
      const auto& job = work.job();
      const int first_key = job.position + group * kGroupRows;
      const auto keys = shared.k[work.stage()].template rows<kGroupRows>(group * kGroupRows);
      const auto values = shared.v[work.stage()].template rows<kGroupRows>(group * kGroupRows);
      Accumulator<kDim> dk;
      Accumulator<kValueDim> dv;
      dk.clear();
      dv.clear();

#pragma unroll 1
      for (QueryWalk at = Base::walk_of(params, job); at.goes_on(); at.advance()) {
        const int stage = queries.acquire();
        const uint32_t zero =
            kDpStart == AfterWeights || Variant::kBiased ? uint32_t(at.head) >> 31 : 0;
        const auto q = shared.q[stage].all();
        const auto d_out = shared.d_out[stage].all();
        const auto& statistics = shared.statistics[stage];
        Accumulator<kQueries> scores, d_weights;
        typename Base::TileWeights weights;
        Fragments<T, kQueries> d_scores;
        const auto start_dp = [&](DpStart here) {
          if (here == kDpStart)
            mma_async<Overwrite>(d_weights, values.after(zero), transposed(d_out));
        };

        mma_async<Overwrite>(scores, keys.after(zero), transposed(q));
        start_dp(WithScores);
        auto visit = variant.template visit<Axis::Keys, kQueries>(
            job, at.head, first_key, Base::listed_at(shared, stage, at.step));
        const Patch patch{at.head, first_key, visit.tile * kQueries};
        finish<kDpStart == WithScores>(scores);
        bias.template add<Axis::Keys>(scores, variant, job, at.step, group);
        weights.modify(scores, variant, job, patch, visit, statistics, any_far);
        start_dp(AfterOptions);
        weights.recompute(scores, variant, job, patch, visit, statistics);
        if (kDpStart == AfterWeights) hold_back(queries, weights);
        start_dp(AfterWeights);
        // dV runs under the work on dS, unless that still needs the weights that dropout takes.
        if constexpr (!Variant::kDrops) mma_async<Accumulate>(dv, weights.values, d_out);
        finish<!Variant::kDrops>(d_weights);
        Base::differentiate(d_scores, d_weights, weights, params, job, patch, visit, statistics);
        if constexpr (Variant::kDrops) {
          weights.apply_dropout();
          mma_async<Accumulate>(dv, weights.values, d_out);
        }
        pool.share(d_scores, job, at.head, visit.tile, work.stage(),
                   [&] { mma_async<Accumulate>(dk, d_scores, q); });
        finish(dk, dv, weights.values, d_scores);
        queries.release();
      }
      work.release();

      const float kept = variant.value_scale(job), scale = problem.scale;
      store_rows<T, Axis::Keys>(problem.dv, variant.sequence(job), job.head, first_key,
                                problem.value_dim, dv, {{kept, kept}});
      store_rows<T, Axis::Keys>(problem.dk, variant.sequence(job), job.head, first_key,
                                problem.head_dim, dk, {{scale, scale}});
    }
  }
};

}  // namespace ft::sm90
