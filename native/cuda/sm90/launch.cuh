// The host's side of each kernel: tensor maps, the order of work, scratch memory.
#pragma once

#include <algorithm>

#include "cuda/sm90/backward_edges.cuh"
#include "cuda/sm90/backward_queries.cuh"
#include "cuda/sm90/backward_split.cuh"
#include "cuda/sm90/forward.cuh"
#include "cuda/sm90/shapes.h"
#include "cuda/sm90/tensor_map.h"
#include "gpu/context.h"

namespace ft::sm90 {

// Of Hopper's 50 MB of L2, what one cohort of heads may stream.
inline constexpr int64_t kCohortBytes = 32 << 20;

inline Schedule make_schedule(const gpu::Context& context, int batch, int heads, int positions,
                              int tile_length, int64_t cohort, bool last_first) {
  const int64_t all_heads = int64_t(batch) * heads, tiles = ceil_div(positions, tile_length);
  require(all_heads * tiles <= INT32_MAX, "fewer than 2^31 attention tiles");
  cohort = std::clamp<int64_t>(cohort, 1, all_heads);
  return {context.work_counter, uint32_t(all_heads * tiles),  uint32_t(heads), uint32_t(tiles),
          uint32_t(cohort),     uint32_t(all_heads % cohort), tile_length,     last_first};
}

// Under a causal mask the last queries see the most keys. Even work needs no cohorts: taking one
// head at a time reuses L2 best.
inline Schedule over_queries(const gpu::Context& context, const AttentionProblem& problem,
                             bool uneven, int tile_length) {
  const int64_t streamed = 2 * int64_t(problem.band.keys) * (problem.head_dim + problem.value_dim);
  const int64_t cohort =
      uneven ? std::max<int64_t>(kCohortBytes / streamed, 1) * problem.group_size() : 1;
  return make_schedule(context, problem.batch, problem.heads, problem.band.queries, tile_length,
                       cohort, uneven);
}

inline Schedule over_keys(const gpu::Context& context, const AttentionProblem& problem, bool uneven,
                          int tile_length, bool sums_dq) {
  const int64_t row_bytes = (sums_dq ? 6 : 2) * problem.head_dim + 2 * problem.value_dim;
  const int64_t streamed = row_bytes * problem.band.queries * problem.group_size();
  return make_schedule(context, problem.batch, problem.kv_heads, problem.band.keys, tile_length,
                       uneven ? kCohortBytes / streamed : 1, false);
}

template <class Kernel>
void launch_persistent(const gpu::Context& context, const typename Kernel::Params& params) {
  const int64_t blocks = std::min<int64_t>(params.schedule.total, context.multiprocessors);
  gpu::launch(context, specialised<Kernel>,
              {blocks, kBlockThreads<Kernel>, sizeof(typename Kernel::Shared)}, params);
}

template <class T, class Shape, class Variant>
void launch_forward(const gpu::Context& context, const AttentionForward& problem,
                    const Variant& variant) {
  using Kernel = Forward<T, Shape, Variant>;
  const TensorMaps maps{problem};
  launch_persistent<Kernel>(
      context,
      {maps.q(Kernel::kQueries), maps.k(Kernel::kKeys), maps.v(Kernel::kKeys), problem, variant,
       over_queries(context, problem, variant.uneven(), Kernel::kQueries), problem.group_size()});
}

// Fills `softmax_d`, `dk` and `dv`, and with kWithDq `dq` too.
template <class T, class Shape, bool kWithDq, class Variant>
void launch_over_keys(const gpu::Context& context, const AttentionBackward& problem,
                      const Variant& variant) {
  constexpr int kDim = Shape::kDim, kQueries = Shape::kQueries, kKeys = Shape::kKeys;
  using Kernel = std::conditional_t<(kDim > 128), BackwardSplit<T, Shape, Variant>,
                                    BackwardFused<T, Shape, Variant, kWithDq>>;
  const int query_tiles = ceil_div(problem.band.queries, kQueries);
  const gpu::Grid edges{int64_t(problem.batch) * problem.heads * query_tiles, kEdgeThreads};
  auto* statistics = context.scratch.take<RowStatistics<kQueries>>(edges.blocks);
  float4* dq_sums =
      kWithDq ? context.scratch.take<float4>(edges.blocks * kQueries * kDim / 4) : nullptr;
  const TensorMaps maps{problem};

  gpu::launch(context, prepare_backward<T, kDim, kQueries>, edges, problem, statistics, dq_sums);
  launch_persistent<Kernel>(context, {maps.q(kQueries), maps.k(kKeys), maps.v(kKeys),
                                      maps.like_out(problem.d_out, kQueries), problem, variant,
                                      over_keys(context, problem, variant.uneven(), kKeys, kWithDq),
                                      problem.group_size(), query_tiles, statistics, dq_sums});
  if constexpr (kWithDq) {
    gpu::launch(context, finish_dq<T, kDim, kQueries>, edges, problem,
                reinterpret_cast<const DqTile<kDim, kQueries>*>(dq_sums));
  }
}

// Fills `dq`, from the `softmax_d` that `launch_over_keys` leaves.
template <class T, class Shape, class Variant>
void launch_over_queries(const gpu::Context& context, const AttentionBackward& problem,
                         const Variant& variant) {
  using Kernel = BackwardOverQueries<T, Shape, Variant>;
  constexpr int kQueries = Kernel::kQueries, kKeys = Kernel::kKeys;
  const TensorMaps maps{problem};
  launch_persistent<Kernel>(
      context, {maps.q(kQueries), maps.k(kKeys), maps.v(kKeys),
                maps.like_out(problem.d_out, kQueries), problem, variant,
                over_queries(context, problem, variant.uneven(), kQueries), problem.group_size()});
}

// Calls visit(element, shapes) with the problem's types. TMA pads a narrower head with zeros.
template <class Visitor>
void with_types(const AttentionProblem& problem, Visitor visit) {
  const auto with_shapes = [&](auto element) {
    const int dim = std::max(problem.head_dim, problem.value_dim);
    dim <= 64    ? visit(element, Shapes<64>{})
    : dim <= 128 ? visit(element, Shapes<128>{})
                 : visit(element, Shapes<256>{});
  };
  problem.dtype == DType::Float16 ? with_shapes(gpu::Float16{}) : with_shapes(gpu::BFloat16{});
}

}  // namespace ft::sm90
