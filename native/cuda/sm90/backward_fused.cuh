// The backward pass up to head dim 128. Each warpgroup owns 64 keys and their dK and dV. With
// kWithDq it also adds each tile's share of dQ to a float buffer, in whatever order blocks arrive.
#pragma once

#include "cuda/sm90/backward_keys.cuh"

namespace ft::sm90 {

// A tile of dQ, transposed and in the order of the registers that it comes from, so that a warp
// adds whole lines and moves no value between threads. The two warpgroups split it by dims where
// there are 128 of them, else by queries.
template <int kDim, int kQueries>
struct DqTile {
  static constexpr bool kSplitDims = kDim == 2 * kPanelColumns<gpu::Float16>;
  static constexpr int kShare = kSplitDims ? kQueries : kQueries / 2;

  static FT_DEVICE int panel(int group) { return kSplitDims ? group : 0; }
  static FT_DEVICE int first_query(int group) { return kSplitDims ? 0 : group * kShare; }

  struct WarpPart {
    float4 quads[kShare / 8][32];
  };
  WarpPart parts[2][4];
};

template <class T, class Shape, bool kWithDq>
struct DqExchange {
  FT_DEVICE void init() {}
};

template <class T, class Shape>
struct DqExchange<T, Shape, true> {
  // Two, so that a warpgroup can write the next dS while the other still reads this one.
  SharedTile<T, Shape::kQueries, Shape::kKeys> d_scores[2];

  FT_DEVICE void init() {}
};

template <class T, class Shape, class Variant, bool kWithDq>
struct BackwardFused : BackwardOverKeys<T, Shape, Variant, DqExchange<T, Shape, kWithDq>> {
  using Base = typename BackwardFused::BackwardOverKeys;
  using Base::kConsumers, Base::kDim, Base::kKeys, Base::kQueries;
  using typename Base::Params, typename Base::Shared;
  using Dq = DqTile<kDim, kQueries>;
  static constexpr bool kDefers = kDefersDp<Variant, kDim>;
  static_assert(kKeys == kConsumers * kGroupRows && kDim <= 128,
                "dK and dV must fit the registers");

  static FT_DEVICE void consume(const Params& params, Shared& shared, int group) {
    const Variant& variant = params.variant;
    const AttentionBackward& problem = params.problem;
    const bool any_far = Base::may_be_far(params);
    Reader queries(shared.queries);
    [[maybe_unused]] int buffer = 0;

    for (JobReader work(shared.work); work.next();) {
      const auto& job = work.job();
      const int first_key = job.position + group * kGroupRows;
      const auto keys = shared.k[work.stage()].template rows<kGroupRows>(group * kGroupRows);
      const auto values = shared.v[work.stage()].template rows<kGroupRows>(group * kGroupRows);
      Accumulator<kDim> dk, dv;
      dk.clear();
      dv.clear();

      Base::each_query_tile(
          params, job, uniform<Variant>(Base::steps_of(params, job)), [&](int head, int step) {
            const int stage = queries.acquire();
            const auto q = shared.q[stage].all(), d_out = shared.d_out[stage].all();
            Accumulator<kQueries> scores, d_weights;
            typename Base::TileWeights weights;
            Fragments<T, kQueries> d_scores;

            mma_async<Overwrite>(scores, keys, transposed(q));
            if constexpr (!kDefers) mma_async<Overwrite>(d_weights, values, transposed(d_out));
            auto visit = variant.template visit<Axis::Keys, kQueries>(
                job, head, first_key, Base::listed_at(shared, stage, step));
            const Patch patch{head, first_key, visit.tile * kQueries};
            finish<!kDefers>(scores);
            weights.modify(scores, variant, job, patch, visit, shared.statistics[stage], any_far);
            if constexpr (kDefers) mma_async<Overwrite>(d_weights, values, transposed(d_out));
            weights.recompute(scores, variant, job, patch, visit, shared.statistics[stage]);
            // dV runs under the work on dS, unless that still needs the weights that dropout takes.
            if constexpr (!Variant::kDrops) mma_async<Accumulate>(dv, weights.values, d_out);
            finish<!Variant::kDrops>(d_weights);
            Base::differentiate(d_scores, d_weights, weights, params, job, patch, visit,
                                shared.statistics[stage]);
            if constexpr (Variant::kDrops) {
              weights.apply_dropout();
              mma_async<Accumulate>(dv, weights.values, d_out);
            }

            if constexpr (kWithDq) {
              // dQ sums over all the block's keys, so the warpgroups pool their dS.
              auto& pooled = shared.exchange.d_scores[buffer ^= 1];
              store_transposed(pooled, 0, group, d_scores);
              publish_to_async();
              barrier_sync(1, kConsumers * kWarpgroupThreads);

              Accumulator<Dq::kShare> dq;
              mma_async<Overwrite>(
                  dq, transposed(shared.k[work.stage()].panel(Dq::panel(group))),
                  transposed(pooled.template rows<Dq::kShare>(Dq::first_query(group))));
              mma_async<Accumulate>(dk, d_scores, q);
              Dq& sums = static_cast<Dq*>(
                  params.dq_sums)[params.slots.of(variant.sequence(job), head, visit.tile)];
              finish<1>(dq, dv, weights.values);
              add_dq(sums.parts[group][warp_in_group()], dq);
            } else {
              mma_async<Accumulate>(dk, d_scores, q);
            }
            finish(dk, dv, d_scores);
            queries.release();
          });
      work.release();

      const float kept = variant.value_scale(job), scale = problem.scale;
      store_rows<T, Axis::Keys>(problem.dv, variant.sequence(job), job.head, first_key,
                                problem.value_dim, dv, {{kept, kept}});
      store_rows<T, Axis::Keys>(problem.dk, variant.sequence(job), job.head, first_key,
                                problem.head_dim, dk, {{scale, scale}});
    }
  }

  static FT_DEVICE void add_dq(typename Dq::WarpPart& sums, const Accumulator<Dq::kShare>& dq) {
#pragma unroll
    for (int quad = 0; quad < Dq::kShare / 8; ++quad)
      add_atomically(sums.quads[quad][lane_index()], dq.values + 4 * quad);
  }
};

}  // namespace ft::sm90
