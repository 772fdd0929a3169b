// With mods, each planned tile has a tile list: the list of the tiles on the other axis that its
// block mask, band and segments leave it to visit, and what each of those needs.
#pragma once

#include "gpu/attention/plan.h"

namespace ft::gpu {

// One entry of a tile list.
struct ListedTile {
  // The mask mod, the band or the lengths, and the segments may each hide some of the scores.
  enum Need : int32_t { Mask = 1, Bounds = 2, Segments = 4 };
  static constexpr int kNeedBits = 3;

  int32_t bits;

  FT_INLINE int32_t tile() const { return bits >> kNeedBits; }
  FT_INLINE bool needs(int32_t any_of) const { return bits & any_of; }
};

struct SparseTile : PlannedTile {
  const int32_t*
      listed_tiles;  // In order of position. With none, a tile 0 that needs everything is there.
  int32_t listed_count;

#if defined(__CUDACC__) || defined(__HIPCC__)
  FT_DEVICE Span steps(int) const { return {0, listed_count}; }
  FT_DEVICE ListedTile listed_at(int step) const { return {__ldg(listed_tiles + step)}; }
  FT_DEVICE int tile_at(int step) const { return listed_at(step).tile(); }
#endif
};

struct TileLists {
  const SparseTile* tiles;
  int32_t head_stride;  // 0 where all heads have the same.

  FT_INLINE const SparseTile& at(int32_t place, int32_t head) const {
    return tiles[int64_t(head) * head_stride + place];
  }
};

struct TileListOptions {
  // Of each sequence's tiles. Kernels take the longest first, to leave short ones for the end.
  enum Order { ByPosition, LongestFirst, LongestLast };

  Axis axis;
  int32_t length, other_length;  // Of a planned tile, and of those that it visits.
  int32_t group;                 // So many query heads share a job, and so a tile list.
  Order order;
};

// Plans the tiles too. Each head has as many tile lists as `bare_plan` counts.
TileLists list_tiles(const Context& context, const AttentionProblem& problem,
                     const TileListOptions& options);

}  // namespace ft::gpu
