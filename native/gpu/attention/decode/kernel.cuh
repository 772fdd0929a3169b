// The decoding kernel: a block takes one tile of a key head's rows over one split of their keys.
#pragma once

#include "common/score.h"
#include "gpu/attention/decode/combine.cuh"
#include "gpu/attention/decode/loading.cuh"
#include "gpu/attention/decode/merge.cuh"
#include "gpu/attention/decode/prefetch.cuh"
#include "gpu/attention/decode/shares.cuh"

namespace ft::portable::decoding {

template <class Shape>
struct Plan {
  int32_t row_tiles;
  Partials<typename Shape::Mma>
      partials;  // With one split it has no memory, and blocks write the results.
  LastBlocks last_blocks;
  bool evict_first;
  Fault* fault;
  typename Shape::Variant::Arguments arguments;
  // Whether no kernel that may still be running writes the lengths, offsets or block table.
  bool has_constant_places = false;
  bool is_one_wave = false;  // Whether all blocks run at once.
  Shares shares = {};
};

template <class Shape>
struct GeneratedParams {
  AttentionForward problem;
  Plan<Shape> plan;
};

template <class Shape>
union SharedMemory {
  struct {
    typename Shape::template Tile<Shape::kRows> queries;
    typename TileRing<Shape>::Memory ring;
  } tiles;
  Merger<Shape> merger;
  struct {
    int32_t panel;
    bool is_last;
    Combiner<typename Shape::Mma, Shape::kWarps> combiner;
  } ending;
};

template <class Shape>
FT_DEVICE void attend_task(const AttentionForward& p, const Plan<Shape>& plan,
                           const Task<Shape>& task) {
  extern __shared__ __align__(128) uint4 memory[];
  auto& shared = *reinterpret_cast<SharedMemory<Shape>*>(memory);

  TileRing<Shape> ring(shared.tiles.ring, p, task, plan.evict_first,
                       [&] { load_queries(shared.tiles.queries, p, task); });
  WarpRows<Shape> rows(p, task);
  if (threadIdx.x == 0) task.report_sequence(p, plan.fault);

  const auto queries = shared.tiles.queries.view().from(Shape::first_warp_row(), 0);
  const int own_key = Shape::first_warp_key();
  // A warp with no rows only helps to copy.
  const bool has_rows = Shape::kSharesKeys || task.has_rows_from(Shape::first_warp_row());
  ring.await_start();
  for (int32_t key = task.keys.begin; key < task.keys.end; key += task.count_keys()) {
    typename WarpRows<Shape>::Scores scores{};
    const auto keys = ring.template next<Half::Keys>().from(own_key, 0);
    if (has_rows) {
      add_product<Shape::kDim>(scores, queries, keys.transposed());
      rows.score(scores, task.keys_at({key, task.keys.end}).begin + task.place_in_tile(own_key));
      rows.absorb(scores);
    }
    const auto values = ring.template next<Half::Values>().from(own_key, 0);
    if (has_rows) add_product(rows.sums, scores, values);
  }

  ring.report_pages(plan.fault);
  rows.settle();
  if constexpr (!Shape::kSharesKeys) {
    plan.partials.splits > 1 ? rows.write_partials(plan.partials) : rows.write_results();
  } else {
    shared.merger.finish(p, task, rows, plan.partials);
    if (!Shape::Variant::kGenerated && plan.shares.count > 0 && task.splits.size() > 1)
      return merge_if_last(p, task, plan.partials, plan.shares.counters, shared.ending.is_last);
    if (plan.last_blocks.count == 0) return;
    __syncthreads();
    if (threadIdx.x == 0)
      shared.ending.panel = plan.last_blocks.template arrive<typename Shape::Counter>();
    __syncthreads();
    if (shared.ending.panel >= 0)
      shared.ending.combiner.finish(p, plan.partials, shared.ending.panel);
  }
}

template <class Shape>
FT_DEVICE void attend(const AttentionForward& p, const Plan<Shape>& plan) {
  attend_task(p, plan, Task<Shape>(p, plan.row_tiles, plan.partials.splits, plan.arguments));
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    attend_split(const FT_GRID_CONSTANT AttentionForward p,
                 const FT_GRID_CONSTANT Plan<Shape> plan) {
  gpu::admit_next_kernel();
  if (!plan.has_constant_places) gpu::await_last_kernel();
  const bool has_shares = Shape::kSharesKeys && plan.shares.count > 0;
  if (Shape::kSharesKeys && !plan.has_constant_places && plan.is_one_wave) {
    const int32_t count = has_shares ? plan.shares.count : p.sequences * plan.partials.splits;
    prefetch_first_keys<Shape>(p, count, plan.shares.head_bits);
  }
  ShareWalk<Shape> walk(p, plan.shares);
#pragma unroll 1
  for (bool is_first = true; has_shares ? walk.has_more() : is_first; is_first = false) {
    const Task<Shape> task = has_shares ? walk.next()
                                        : Task<Shape>(p, plan.row_tiles, plan.partials.splits,
                                                      plan.arguments, plan.is_one_wave);
    if (is_first && plan.has_constant_places) prefetch_own_keys(p, task);
    is_first ? gpu::await_last_kernel() : __syncthreads();
    attend_task(p, plan, task);
  }
}

}  // namespace ft::portable::decoding
