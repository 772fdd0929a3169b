// The host's side of the backward pass.
#pragma once

#include "cuda/sm90/backward_edges.cuh"
#include "cuda/sm90/backward_queries.cuh"
#include "cuda/sm90/backward_split.cuh"
#include "cuda/sm90/bias.h"
#include "cuda/sm90/launch.cuh"
#include "cuda/sm90/tensor_map.h"
#include "gpu/attention/splits.h"

namespace ft::sm90 {

// `chained_heads` is the section where jobs take turns, and otherwise 0.
template <class Variant>
Schedule over_keys(const gpu::Context& context, const AttentionProblem& p, const Variant& variant,
                   bool sums_dq, int chained_heads) {
  const int64_t row_bytes = (sums_dq ? 6 : 2) * p.head_dim + 2 * p.value_dim;
  const int64_t section = chained_heads
                              ? chained_heads
                              : section_of(variant, row_bytes * p.queries * p.group_size(), 1);
  Schedule schedule = make_schedule(context, variant, p.kv_heads, section);
  schedule.is_chained = chained_heads > 0;
  return schedule;
}

// Whether the band alone says which jobs visit a tile of queries. Bad offsets could make the
// planner's count of tiles wrap around, and leave out a job that others wait for.
template <class Variant>
bool can_take_turns(const AttentionProblem& p) {
  return !Variant::kGeneral || (!Variant::kGenerated && !p.query_segments &&
                                int64_t(p.sequences) * ceil_div(p.keys, kGroupRows) <= INT32_MAX);
}

// Fills `softmax_d`, `dk`, `dv` and `d_bias`, and with kWithDq `dq` too.
template <class T, class Shape, class Variant, bool kWithDq>
void launch_over_keys(const gpu::Context& context, const AttentionBackward& whole) {
  constexpr int kQueries = Shape::kQueries, kKeys = Shape::kKeys;
  const gpu::Pace pace = pace_of<Shape>(kQueries, 2);
  const gpu::GroupSplit split(context, whole, pace);
  const AttentionBackward& problem = split.problem();
  // A mask that empties tiles saves more than turns do.
  const bool may_skip = Variant::kBiased && is_worth_surveying(problem);
  const bool in_turn = kWithDq && can_take_turns<Variant>(problem) &&
                       (problem.deterministic ||
                        (!may_skip && gpu::turns_pay(problem, pace, context.multiprocessors)));

  using Kernel = OverKeysKernel<T, Shape, Variant, kWithDq>;
  // The kernels at the edges only need to know where the query tiles are.
  using Edge = Conditional<Variant::kGeneral, GeneralVariant, PlainVariant>;
  const QuerySlots<kQueries> slots(problem);
  const int64_t slot_count = int64_t(problem.batch) * problem.heads * slots.per_head;
  const int flag_words = ceil_div<int64_t>(slot_count, FarTiles::kPerWord);
  // In turn, a lone tile of keys writes dQ at once.
  const bool needs_sums = kWithDq && (!in_turn || problem.keys > kKeys);
  const EdgeParams<Shape, Edge> edges{
      problem,
      Edge(context, problem, {Axis::Queries, kQueries, kKeys}),
      slots,
      context.scratch.take<RowStatistics<kQueries>>(slot_count),
      {needs_sums ? context.scratch.take<DqTile<Shape>>(slot_count) : nullptr,
       in_turn ? context.scratch.take<int>(slot_count) : nullptr},
      {context.scratch.take<uint4>(flag_words), flag_words}};
  const Variant variant(context, problem, {Axis::Keys, kKeys, kQueries, 0, in_turn});
  const Schedule schedule = over_keys(context, problem, variant, kWithDq,
                                      in_turn ? gpu::count_chained_heads(problem, pace) : 0);
  const TensorMaps maps{whole};

  gpu::launch(context, prepare_backward<T, Shape, Edge>, {slot_count, kEdgeThreads}, edges);
  launch_persistent<Kernel>(
      context, {maps.q(kQueries), maps.k(kKeys), maps.v(kKeys),
                maps.like_out(problem.d_out, kQueries), problem, variant, schedule,
                problem.group_size(), slots, edges.statistics, edges.dq, edges.far_tiles});
  split.merge();
  if constexpr (kWithDq) {
    if (!in_turn)
      gpu::launch(context, finish_dq<T, Shape, Edge>, {slot_count, kEdgeThreads}, edges);
  }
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

// One pass takes five products a tile, and two passes take seven. Past head dim 128 there are no
// registers for dQ in the first. A deterministic pass that cannot take turns needs two as well.
template <class Variant>
void backward_as(const gpu::Context& context, const AttentionBackward& problem) {
  with_types<Variant>(problem, [&](auto element, auto shapes) {
    using T = decltype(element);
    using OverKeys = typename decltype(shapes)::OverKeys;
    if constexpr (kHasSmallShapes<Variant> && OverKeys::kDim == 64) {
      using Small = typename SmallShapes<64, Variant::kBiased>::OverKeys;
      if (problem.keys <= Small::kKeys)
        return launch_over_keys<T, Small, Variant, true>(context, problem);
    }
    if constexpr (OverKeys::kDim == 128 && kIsSame<Variant, PlainVariant>) {
      using Short = ForShortRows<OverKeys>;
      if (problem.queries <= Short::kMostQueries)
        return launch_over_keys<T, Short, Variant, true>(context, problem);
    }
    if constexpr (OverKeys::kDim <= 128) {
      if (!problem.deterministic || can_take_turns<Variant>(problem))
        return launch_over_keys<T, OverKeys, Variant, true>(context, problem);
    }
    if constexpr (OverKeys::kDim > 128 || Variant::kGeneral) {
      launch_over_keys<T, OverKeys, Variant, false>(context, problem);
      launch_over_queries<T, typename decltype(shapes)::OverQueries, Variant>(context, problem);
    }
  });
}

}  // namespace ft::sm90
