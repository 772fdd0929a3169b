// The host's side of the forward pass.
#pragma once

#include "cuda/sm90/encode_map.h"
#include "cuda/sm90/forward.cuh"
#include "cuda/sm90/launch.cuh"
#include "cuda/sm90/tensor_map.h"
#include "gpu/attention/splits.h"

namespace ft::sm90 {

template <class T, class Shape>
auto source_of_values(const gpu::Context& context, const AttentionForward& problem) {
  if constexpr (kIsSame<T, Float8>) {
    using Tile = TransposedTile<Shape::kKeys, Shape::kDim>;
    const int tiles = count_value_tiles<Shape::kKeys>(problem);
    const int64_t count = int64_t(problem.batch) * problem.kv_heads * tiles;
    const TransposedValues to{context.scratch.take<uint4>(count * sizeof(Tile) / sizeof(uint4)),
                              problem.kv_heads, tiles};
    gpu::launch(context, transpose_values<Shape::kKeys, Shape::kDim>, {count, Tile::kThreads},
                problem, to);
    return to;
  } else {
    return problem.pages.table ? CUtensorMap{} : TensorMaps{problem}.v(Shape::kKeys);
  }
}

template <class Shape>
gpu::Pace forward_pace() {
  return pace_of<Shape>(Shape::kConsumers * kGroupRows, Shape::kBlocks > 1 ? 1.5 : 1);
}

template <class T, class Shape, class Variant>
void launch_forward(const gpu::Context& context, const AttentionForward& whole) {
  using Kernel = Forward<T, Shape, Variant>;
  const gpu::KeySplit split(context, whole, forward_pace<Shape>());
  const AttentionForward& problem = split.problem();
  // The job with idle warpgroups had best be the first, which under a causal mask is the shortest.
  const int spare = round_up(problem.queries, Kernel::kQueries) - problem.queries;
  const bool pairs_heads = Kernel::kInPairs && problem.group_size() % 2 == 0;
  const Variant variant(context, problem,
                        {Axis::Queries, Kernel::kQueries << (Kernel::kInPairs && !pairs_heads),
                         Kernel::kKeys, spare / kGroupRows * kGroupRows});
  const TensorMaps maps{problem};
  const CUtensorMap out =
      Shape::kHasOutbox
          ? encode_map(problem.out, problem.out_dtype(), problem.shares.count * problem.batch,
                       problem.queries, problem.heads, problem.value_dim, kWarpRows, false)
          : CUtensorMap{};
  launch_persistent<Kernel>(
      context,
      {maps.q(Kernel::kQueries), problem.pages.table ? CUtensorMap{} : maps.k(Kernel::kKeys), out,
       source_of_values<T, Shape>(context, problem), problem, variant,
       over_queries(context, problem, variant, problem.shares.count, pairs_heads ? 2 : 1),
       problem.group_size(), pairs_heads});
  split.merge();
}

// Sharing the loads saves energy, which shows once the card is at its power limit. A pair needs two
// jobs with the same keys, enough of those to make up for keeping in step, and a full card.
template <class Shape>
bool gains_from_pairs(const gpu::Context& context, const AttentionForward& p) {
  constexpr int kLeastKeys = 2048, kLeastWaves = 2;
  const Band band = p.sequence(0).band;
  const int tiles = ceil_div(p.queries, Shape::kConsumers * kGroupRows);
  const bool has_pairs =
      p.group_size() % 2 == 0 || (tiles % 2 == 0 && band.covers({0, p.queries}, {0, p.keys}));
  return has_pairs && band.keys_of({p.queries / 2, p.queries / 2 + 1}).size() >= kLeastKeys &&
         int64_t(p.batch) * p.heads * tiles >= kLeastWaves * context.multiprocessors;
}

template <class Variant>
void forward_as(const gpu::Context& context, const AttentionForward& problem) {
  with_types<Variant>(problem, [&](auto element, auto shapes) {
    using T = decltype(element);
    using Large = typename decltype(shapes)::Forward;
    if constexpr ((kHasSmallShapes<Variant> || Variant::kRagged) && Large::kDim <= 128) {
      constexpr int kPaddedDim = round_up(Large::kDim, kPanelColumns<T>);
      using Small = typename SmallShapes<kPaddedDim, Variant::kBiased, Variant::kGeneral>::Forward;
      const auto is_faster = [&](auto other, auto usual) {
        return gpu::is_faster(problem, forward_pace<decltype(other)>(),
                              forward_pace<decltype(usual)>(), context.multiprocessors);
      };
      if constexpr (Large::kDim < kPaddedDim) {
        using Tall = typename decltype(shapes)::TallForward;
        if (!is_faster(Large{}, Tall{}) && !is_faster(Small{}, Tall{}))
          return launch_forward<T, Tall, Variant>(context, problem);
      }
      // Over pages, more blocks also bring more warps to gather with.
      if ((problem.pages.table && problem.queries <= kGroupRows) || is_faster(Small{}, Large{}))
        return launch_forward<T, Small, Variant>(context, problem);
    }
    if constexpr (kIsSame<Variant, PlainVariant> && Large::kDim >= 128) {
      if (gains_from_pairs<Large>(context, problem))
        return launch_forward<T, InPairs<Large>, Variant>(context, problem);
    }
    launch_forward<T, Large, Variant>(context, problem);
  });
}

}  // namespace ft::sm90
