// The decoding kernel: a block takes one tile of a key head's rows over one split of their keys.
#pragma once

#include "gpu/attention/decode/loading.cuh"
#include "gpu/attention/decode/rows.cuh"

namespace ft::portable::decoding {

template <class Shape>
union SharedMemory {
  struct {
    SharedTile<typename Shape::Mma, Shape::kRows, Shape::kDim> queries;
    typename TileRing<Shape>::Slot slots[Shape::kSlots];
  } tiles;
  typename WarpRows<Shape>::Exchange exchange;
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads)
    attend_split(const FT_GRID_CONSTANT AttentionForward p, Division division,
                 Partials<typename Shape::Mma> partials, Fault* fault) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<SharedMemory<Shape>*>(memory);

  const Task<Shape> task(p, division);
  // They arrive with the first keys. With none, nothing would wait for them.
  if (!task.keys.empty()) load_queries(shared.tiles.queries, p, task);
  TileRing<Shape> ring(shared.tiles.slots, p, task, fault);
  WarpRows<Shape> rows(p, task);

  const auto queries = shared.tiles.queries.view().from(Shape::first_warp_row(), 0);
  const int own_key = Shape::first_warp_key();
  for (int32_t key = task.keys.begin; key < task.keys.end; key += Shape::kKeys) {
    typename WarpRows<Shape>::Scores scores{};
    add_product<Shape::kDim>(scores, queries, ring.next().from(own_key, 0).transposed());
    rows.score(scores, key + own_key);
    rows.absorb(scores);
    add_product(rows.sums, scores, ring.next().from(own_key, 0));
  }

  rows.settle();
  if constexpr (Shape::kSharesKeys) {
    rows.merge_warps(shared.exchange);
    if (warp_index() < Shape::kWarps - 1) return;
  }
  division.splits > 1 ? rows.write_partials(partials, division.splits) : rows.write_results();
}

}  // namespace ft::portable::decoding
