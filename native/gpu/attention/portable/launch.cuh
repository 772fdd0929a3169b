// Launches a pass in a given shape, which is a type with:
//
//   kDim             The padded head dim.
//   kQueries, kKeys  A tile of scores.
//   kWarps           In a thread block.
//   kBuffers         Backward only: for Q and dO, from 1 to 3.
#pragma once

#include "gpu/attention/mods/arguments.h"
#include "gpu/attention/portable/backward.cuh"
#include "gpu/attention/portable/backward_edges.cuh"
#include "gpu/attention/portable/forward.cuh"
#include "gpu/attention/splits.h"
#include "gpu/context.h"

namespace ft::portable {

template <class Pass>
__global__ void __launch_bounds__(Pass::kThreads)
    run_pass(const FT_GRID_CONSTANT typename Pass::Params params) {
  extern __shared__ uint4 memory[];
  Pass::run(params, *reinterpret_cast<typename Pass::Shared*>(memory));
}

template <class Variant>
gpu::TilePlan plan_for(const gpu::Context& context, const AttentionProblem& p, gpu::Axis axis,
                       int length) {
  return Variant::kGenerated ? bare_plan(p, axis, length) : plan_tiles(context, p, axis, length);
}

// Completes `params`, if the variant is a generated one, with the tile lists that `options`
// describe.
template <class Pass, class Variant, size_t kSharedBudget>
void launch_pass(const gpu::Context& context, typename Pass::Params params,
                 const gpu::TileListOptions& options) {
  constexpr size_t kBytes = sizeof(typename Pass::Shared);
  static_assert(kBytes <= kSharedBudget, "the shape fits the chip's shared memory");
  const gpu::Grid grid{params.schedule.blocks(), Pass::kThreads, kBytes};
  if constexpr (Variant::kGenerated) {
    params.arguments = gpu::mod_arguments(context, params.problem, options);
    gpu::launch_generated(context, params.problem, 0, grid, &params);
  } else {
    gpu::launch(context, run_pass<Pass>, grid, params);
  }
}

template <class Mma, class Shape>
gpu::Pace pace_of() {
  return {
      Shape::kQueries, Shape::kKeys, Shape::kDim,
      sizeof(typename Mma::Element) == 2 ? gpu::Pace::kWarpProducts : gpu::Pace::kFloatProducts};
}

template <class Mma, class Shape, class Variant, size_t kSharedBudget>
void launch(const gpu::Context& context, const AttentionForward& whole) {
  const gpu::KeySplit split(context, whole, pace_of<Mma, Shape>());
  const AttentionForward& p = split.problem();
  const Schedule schedule{plan_for<Variant>(context, p, gpu::Axis::Queries, Shape::kQueries),
                          p.heads * p.shares.count};
  launch_pass<Forward<Mma, Shape, Variant>, Variant, kSharedBudget>(
      context, {p, schedule},
      {gpu::Axis::Queries, Shape::kQueries, Shape::kKeys, 1, gpu::TileListOptions::LongestLast});
  split.merge();
}

template <class Mma, class Shape, class Variant, size_t kSharedBudget>
void launch(const gpu::Context& context, const AttentionBackward& whole) {
  const gpu::GroupSplit split(context, whole, pace_of<Mma, Shape>());
  const AttentionBackward& p = split.problem();
  const gpu::TilePlan queries = plan_tiles(context, p, gpu::Axis::Queries, kEdgeRows);
  const gpu::Grid edges{int64_t(queries.count) * p.heads, kEdgeThreads};
  const Schedule schedule{plan_for<Variant>(context, p, gpu::Axis::Keys, Shape::kKeys), p.kv_heads};

  QuerySums sums{nullptr, QuerySums::strips_for(p), Shape::kDim};
  Turns turns{};
  if (p.deterministic) {
    turns = {gpu::take_zeros<uint32_t>(context, 1),
             gpu::take_zeros<int32_t>(context, size_t(p.heads) * schedule.plan.count)};
  }
  gpu::launch(context, fill_softmax_d<typename Mma::Element>, edges, p, queries.tiles);
  sums.data = gpu::take_zeros<float>(context, p.heads * sums.strips * kBlock * sums.dims);
  const auto order =
      p.deterministic ? gpu::TileListOptions::ByPosition : gpu::TileListOptions::LongestFirst;
  launch_pass<Backward<Mma, Shape, Variant>, Variant, kSharedBudget>(
      context, {p, schedule, sums, turns},
      {gpu::Axis::Keys, Shape::kKeys, Shape::kQueries, p.group_size(), order});
  gpu::launch(context, fill_dq<Mma>, edges, p, queries.tiles, sums);
  split.merge();
}

// `Shapes` has a shape for each padded head dim.
template <class Mma, class Shapes, class Variant, class Problem>
void launch_padded(const gpu::Context& context, const Problem& p) {
  const int dim = greater(p.head_dim, p.value_dim);
  if (dim <= 64) {
    launch<Mma, typename Shapes::Dim64, Variant, Shapes::kBudget>(context, p);
  } else if (dim <= 128) {
    launch<Mma, typename Shapes::Dim128, Variant, Shapes::kBudget>(context, p);
  } else {
    launch<Mma, typename Shapes::Dim256, Variant, Shapes::kBudget>(context, p);
  }
}

}  // namespace ft::portable
