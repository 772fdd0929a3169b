// The host's side of each kernel: tensor maps, the order of work, scratch memory.
#pragma once

#include <algorithm>

#include "cuda/sm90/backward_edges.cuh"
#include "cuda/sm90/backward_queries.cuh"
#include "cuda/sm90/backward_split.cuh"
#include "cuda/sm90/forward.cuh"
#include "cuda/sm90/shapes.h"
#include "cuda/sm90/tensor_map.h"
#include "gpu/attention/mods/arguments.h"
#include "gpu/attention/splits.h"
#include "gpu/context.h"

namespace ft::sm90 {

// `streamed` is the bytes that pass by the jobs of `sharing` heads. Even work needs no sections:
// taking one head at a time reuses L2 best.
template <class Variant>
Schedule make_schedule(const gpu::Context& context, const Variant& variant, int heads,
                       int64_t streamed, int sharing, bool last_first, int shares = 1) {
  const int64_t all_heads = int64_t(shares) * variant.batch * heads;
  require(all_heads * variant.tiles <= INT32_MAX, "fewer than 2^31 attention tiles");
  const int64_t section =
      variant.uneven()
          ? std::min(std::max<int64_t>(gpu::kSectionBytes * shares / streamed, 1) * sharing,
                     all_heads)
          : 1;
  return {context.work_counter,          uint32_t(all_heads * variant.tiles),
          uint32_t(variant.batch),       uint32_t(heads),
          uint32_t(variant.tiles),       uint32_t(section),
          uint32_t(all_heads % section), last_first && variant.uneven()};
}

// Under a causal mask the last queries see the most keys. A block mask can make rows so short that
// Q and O push as much out of L2 as K and V bring in, so then they count too.
template <class Variant>
Schedule over_queries(const gpu::Context& context, const AttentionProblem& p,
                      const Variant& variant, int shares = 1) {
  const int64_t rows = p.keys + (Variant::kGenerated ? int64_t(p.queries) * p.group_size() : 0);
  const int64_t streamed = 2 * rows * (p.head_dim + p.value_dim);
  return make_schedule(context, variant, p.heads, streamed, p.group_size(), true, shares);
}

template <class Variant>
Schedule over_keys(const gpu::Context& context, const AttentionProblem& p, const Variant& variant,
                   bool sums_dq) {
  const int64_t row_bytes = (sums_dq ? 6 : 2) * p.head_dim + 2 * p.value_dim;
  return make_schedule(context, variant, p.kv_heads, row_bytes * p.queries * p.group_size(), 1,
                       false);
}

// `which` is its place among a pass's kernels.
template <class Kernel>
void launch_persistent(const gpu::Context& context, const typename Kernel::Params& params,
                       int which = 0) {
  const int64_t blocks = std::min<int64_t>(params.schedule.total, context.multiprocessors);
  const gpu::Grid grid{blocks, kBlockThreads<Kernel>, sizeof(typename Kernel::Shared)};
  if constexpr (decltype(params.variant)::kGenerated) {
    gpu::launch_generated(context, params.problem, which, grid, &params, gpu::Start::Early);
  } else {
    gpu::launch(context, specialised<Kernel>, grid, params);
  }
}

template <class T, class Shape>
auto source_of_values(const gpu::Context& context, const AttentionForward& problem) {
  if constexpr (kIsSame<T, Float8>) {
    using Tile = TransposedTile<Shape::kKeys, Shape::kDim>;
    const int tiles = ceil_div(problem.keys, Shape::kKeys);
    const int64_t count = int64_t(problem.batch) * problem.kv_heads * tiles;
    const TransposedValues to{context.scratch.take<uint4>(count * sizeof(Tile) / sizeof(uint4)),
                              problem.kv_heads, tiles};
    gpu::launch(context, transpose_values<Shape::kKeys, Shape::kDim>, {count, Tile::kThreads},
                problem, to);
    return to;
  } else {
    return TensorMaps{problem}.v(Shape::kKeys);
  }
}

template <class T, class Shape, class Variant>
void launch_forward(const gpu::Context& context, const AttentionForward& whole) {
  using Kernel = Forward<T, Shape, Variant>;
  const gpu::KeySplit split(
      context, whole,
      {Kernel::kQueries, Kernel::kKeys, Kernel::kDim, gpu::Pace::kWarpgroupProducts});
  const AttentionForward& problem = split.problem();
  // The job with idle warpgroups had best be the first, which under a causal mask is the shortest.
  const int spare = round_up(problem.queries, Kernel::kQueries) - problem.queries;
  const Variant variant(
      context, problem,
      {Axis::Queries, Kernel::kQueries, Kernel::kKeys, spare / kGroupRows * kGroupRows});
  const TensorMaps maps{problem};
  launch_persistent<Kernel>(
      context,
      {maps.q(Kernel::kQueries), maps.k(Kernel::kKeys),
       source_of_values<T, Shape>(context, problem), problem, variant,
       over_queries(context, problem, variant, problem.shares.count), problem.group_size()});
  split.merge();
}

// Fills `softmax_d`, `dk`, `dv` and `d_bias`, and with kWithDq `dq` too.
template <class T, class Shape, class Variant, bool kWithDq>
void launch_over_keys(const gpu::Context& context, const AttentionBackward& whole) {
  constexpr int kDim = Shape::kDim, kQueries = Shape::kQueries, kKeys = Shape::kKeys;
  const gpu::GroupSplit split(context, whole,
                              {kQueries, kKeys, kDim, gpu::Pace::kWarpgroupProducts});
  const AttentionBackward& problem = split.problem();
  using Kernel = OverKeysKernel<T, Shape, Variant, kWithDq>;
  // The kernels at the edges only need to know where the query tiles are.
  using Edge = Conditional<Variant::kGenerated, GeneralVariant, Variant>;
  const QuerySlots<kQueries> slots(problem);
  const int64_t slot_count = int64_t(problem.batch) * problem.heads * slots.per_head;
  const int flag_words = ceil_div<int64_t>(slot_count, FarTiles::kPerWord);
  const EdgeParams<kQueries, Edge> edges{
      problem,
      Edge(context, problem, {Axis::Queries, kQueries, kKeys}),
      slots,
      context.scratch.take<RowStatistics<kQueries>>(slot_count),
      kWithDq ? context.scratch.take<float>(slot_count * kQueries * kDim) : nullptr,
      {context.scratch.take<uint4>(flag_words), flag_words}};
  const Variant variant(context, problem, {Axis::Keys, kKeys, kQueries});
  const TensorMaps maps{whole};

  gpu::launch(context, prepare_backward<T, kDim, kQueries, Edge>, {slot_count, kEdgeThreads},
              edges);
  launch_persistent<Kernel>(
      context,
      {maps.q(kQueries), maps.k(kKeys), maps.v(kKeys), maps.like_out(problem.d_out, kQueries),
       problem, variant, over_keys(context, problem, variant, kWithDq), problem.group_size(), slots,
       edges.statistics, edges.dq_sums, edges.far_tiles});
  split.merge();
  if constexpr (kWithDq)
    gpu::launch(context, finish_dq<T, kDim, kQueries, Edge>, {slot_count, kEdgeThreads}, edges);
}

// Fills `dq`, from the `softmax_d` that `launch_over_keys` leaves.
template <class T, class Shape, class Variant>
void launch_over_queries(const gpu::Context& context, const AttentionBackward& problem) {
  using Kernel = BackwardOverQueries<T, Shape, Variant>;
  constexpr int kQueries = Kernel::kQueries, kKeys = Kernel::kKeys;
  const Variant variant(context, problem, {Axis::Queries, kQueries, kKeys});
  const TensorMaps maps{problem};
  launch_persistent<Kernel>(
      context,
      {maps.q(kQueries), maps.k(kKeys), maps.v(kKeys), maps.like_out(problem.d_out, kQueries),
       problem, variant, over_queries(context, problem, variant), problem.group_size()},
      1);
}

// Calls visit(element, shapes) with the problem's types. TMA pads a narrower head with zeros.
template <class Variant, class Visitor>
void with_types(const AttentionProblem& problem, Visitor visit) {
  constexpr bool kWithOptions = Variant::kGeneral || Variant::kDrops;
  const auto with_shapes = [&](auto element) {
    const int dim = std::max(problem.head_dim, problem.value_dim);
    if (dim <= 64) return visit(element, Shapes<64, kWithOptions>{});
    dim <= 128 ? visit(element, Shapes<128, kWithOptions>{})
               : visit(element, Shapes<256, kWithOptions>{});
  };
  problem.dtype == DType::Float16 ? with_shapes(gpu::Float16{}) : with_shapes(gpu::BFloat16{});
}

template <class Variant>
void forward_as(const gpu::Context& context, const AttentionForward& problem) {
  with_types<Variant>(problem, [&](auto element, auto shapes) {
    launch_forward<decltype(element), typename decltype(shapes)::Forward, Variant>(context,
                                                                                   problem);
  });
}

// One pass takes five products a tile and adds dQ with atomics; two passes take seven and no
// atomics. At head dim 256 a block holds only 64 keys, and the atomics would cost more than the two
// products.
template <class Variant>
void backward_as(const gpu::Context& context, const AttentionBackward& problem) {
  with_types<Variant>(problem, [&](auto element, auto shapes) {
    using T = decltype(element);
    using OverKeys = typename decltype(shapes)::OverKeys;
    if constexpr (OverKeys::kDim <= 128) {
      if (!problem.deterministic)
        return launch_over_keys<T, OverKeys, Variant, true>(context, problem);
    }
    launch_over_keys<T, OverKeys, Variant, false>(context, problem);
    launch_over_queries<T, typename decltype(shapes)::OverQueries, Variant>(context, problem);
  });
}

}  // namespace ft::sm90
