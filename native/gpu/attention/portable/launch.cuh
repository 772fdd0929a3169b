// Launches a pass in a given shape, which is a type with:
//
//   kDim             The padded head dim.
//   kQueries, kKeys  A tile of scores.
//   kWarps           In a thread block.
//   kBuffers         Backward only: for Q and dO, from 1 to 3.
#pragma once

#include "gpu/attention/portable/backward.cuh"
#include "gpu/attention/portable/backward_edges.cuh"
#include "gpu/attention/portable/forward.cuh"

namespace ft::portable {

template <class Pass>
__global__ void __launch_bounds__(Pass::kThreads)
    run_pass(const FT_GRID_CONSTANT typename Pass::Params params) {
  extern __shared__ uint4 memory[];
  Pass::run(params, *reinterpret_cast<typename Pass::Shared*>(memory));
}

template <class Pass, size_t kSharedBudget>
void launch_pass(const gpu::Context& context, const typename Pass::Params& params) {
  constexpr size_t kBytes = sizeof(typename Pass::Shared);
  static_assert(kBytes <= kSharedBudget, "the shape fits the chip's shared memory");
  gpu::launch(context, run_pass<Pass>, {params.schedule.blocks(), Pass::kThreads, kBytes}, params);
}

template <class T>
T* take_zeros(const gpu::Context& context, size_t count) {
  T* data = context.scratch.take<T>(count);
  if (!context.rehearsal)
    gpu::check(GPU(MemsetAsync)(data, 0, count * sizeof(T), context.stream), "clearing memory");
  return data;
}

template <class Mma, class Shape, class Variant, size_t kSharedBudget>
void launch(const gpu::Context& context, const AttentionForward& p) {
  const Schedule schedule{plan_tiles(context, p, gpu::Axis::Queries, Shape::kQueries), p.heads};
  launch_pass<Forward<Mma, Shape, Variant>, kSharedBudget>(context, {p, schedule});
}

template <class Mma, class Shape, class Variant, size_t kSharedBudget>
void launch(const gpu::Context& context, const AttentionBackward& p) {
  const gpu::TilePlan queries = plan_tiles(context, p, gpu::Axis::Queries, kEdgeRows);
  const gpu::Grid edges{int64_t(queries.count) * p.heads, kEdgeThreads};
  const Schedule schedule{plan_tiles(context, p, gpu::Axis::Keys, Shape::kKeys), p.kv_heads};

  QuerySums sums{nullptr, QuerySums::strips_for(p), Shape::kDim};
  Turns turns{};
  if (p.deterministic) {
    turns = {take_zeros<uint32_t>(context, 1),
             take_zeros<int32_t>(context, size_t(p.heads) * schedule.plan.count)};
  }
  gpu::launch(context, fill_softmax_d<typename Mma::Element>, edges, p, queries.tiles);
  sums.data = take_zeros<float>(context, p.heads * sums.strips * kBlock * sums.dims);
  launch_pass<Backward<Mma, Shape, Variant>, kSharedBudget>(context, {p, schedule, sums, turns});
  gpu::launch(context, fill_dq<Mma>, edges, p, queries.tiles, sums);
}

}  // namespace ft::portable
