// Where the backward pass gathers dQ, to which every tile of keys adds a part.
#pragma once

#include "gpu/attention/portable/tiles.cuh"
#include "gpu/attention/tile_lists.h"

namespace ft::portable {

// Float32 blocks, each stored value by value as the lanes hold it, so that a warp's atomic
// additions touch whole cache lines.
struct QuerySums {
  float* data;
  int64_t strips;  // Of kBlock queries, for each head.
  int dims;        // The padded head dim.

  // A spare strip for each sequence lets it begin a fresh one, wherever it lies in the tensors.
  static int64_t strips_for(const AttentionProblem& p) {
    return int64_t(p.batch) * p.queries / kBlock + p.sequences;
  }

  // This lane's first value in the strip that holds `query`.
  FT_DEVICE float* strip(const AttentionProblem& p, const Sequence& sequence, int head,
                         int query) const {
    const uint64_t first_row = int64_t(sequence.entry) * p.queries + sequence.first_query;
    const int64_t first_strip = head * strips + first_row / kBlock + sequence.index;
    return data + (first_strip + uint32_t(query) / kBlock) * (kBlock * dims) + lane_index();
  }

  // From there to its value (i, j) in the block that begins at `column`.
  template <class Mma>
  static FT_DEVICE int offset(int column, int i, int j) {
    return column * kBlock + (i * Mma::kLaneColumns + j) * gpu::kWarpSize;
  }
};

// For `deterministic`: the tiles of keys add to a tile of queries in order of position.
//
// Each walks its queries from last to first, and publishes how far it has come. Blocks number
// themselves as they start, so whatever one waits for is already running.
struct Turns {
  uint32_t* started;  // Null where any order will do. It and `progress` begin as 0.
  int32_t* progress;  // [heads, tiles of keys]

  FT_DEVICE uint32_t block_number() const { return started ? atomicAdd(started, 1u) : blockIdx.x; }

  // Waits for the nearest earlier tile that visits these queries. One thread does, so a barrier
  // must follow.
  template <int kQueries>
  FT_DEVICE void await(const gpu::TilePlan& plan, const gpu::PlannedTile&, int tile, int head,
                       int query_tile) const {
    if (threadIdx.x != 0) return;
    const Span queries{query_tile * kQueries, (query_tile + 1) * kQueries};
    const int first_key = plan.tiles[tile].sequence.band.keys_of(queries).begin;
    for (; tile > 0 && plan.tiles[tile].position > first_key; --tile) {
      if (!plan.tiles[tile - 1].visible.tiles(kQueries).contains(query_tile)) continue;
      return await_mark(plan, tile - 1, head, query_tile);
    }
  }

  // Tile lists have gaps, so there each tile waits for the one before, whose progress then speaks
  // for all the earlier ones. Each must end by awaiting and passing query tile 0.
  template <int>
  FT_DEVICE void await(const gpu::TilePlan& plan, const gpu::SparseTile& own, int tile, int head,
                       int query_tile) const {
    if (threadIdx.x == 0 && tile > 0 && own.position > 0)
      await_mark(plan, tile - 1, head, query_tile);
  }

  FT_DEVICE void await_mark(const gpu::TilePlan& plan, int tile, int head, int query_tile) const {
    const volatile int32_t& mark = progress[int64_t(head) * plan.count + tile];
    while (mark < INT32_MAX - query_tile) {
    }
    __threadfence();
  }

  FT_DEVICE void pass(const gpu::TilePlan& plan, int tile, int head, int query_tile) const {
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0)
      atomicExch(progress + int64_t(head) * plan.count + tile, INT32_MAX - query_tile);
  }
};

}  // namespace ft::portable
